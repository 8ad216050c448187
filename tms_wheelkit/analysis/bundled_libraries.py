"""The libraries that a wheel holds though pip, the driver or another of its files provides them."""

import posixpath
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.bounds import offers, taken_from
from tms_wheelkit.analysis.requirements import NO_EXTRA, ResolvedRequirements, name_of
from tms_wheelkit.analysis.target import host_elves
from tms_wheelkit.analysis.torch_pins import Pin, oldest_pin
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.libraries import library_facts
from tms_wheelkit.index.model import Distribution
from tms_wheelkit.index.selection import choices
from tms_wheelkit.index.toolkit import lowest_version
from tms_wheelkit.loader.runtimes import belongs_to_the_machine, is_rdma_core, without_hash
from tms_wheelkit.loader.tree import File
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.wheel.inventory import Inventory, Member

GOMP = "libgomp.so.1"


def real_soname(file: File, elf: Elf) -> str:
    """The name that the library had before any tool mangled it."""
    name = elf.soname or file.name
    return catalogue.unmangle(name) or name


def bundled_drivers(wheel: WheelAnalysis) -> dict[File, str]:
    names = {file: real_soname(file, elf) for file, elf in wheel.own.items() if elf.kind == "library"}
    return {file: name for file, name in names.items() if catalogue.is_driver(name)}


def bundled_from_the_machine(wheel: WheelAnalysis) -> dict[File, str]:
    """Copies of rdma-core's and Jetson's libraries that can go, with the names that the machine has for them."""
    copies = {}
    for file, elf in wheel.own.items():
        name = without_hash(elf.soname or file.name)
        if elf.kind == "library" and belongs_to_the_machine(name) and not catalogue.is_driver(name):
            copies[file] = re.sub(r"(\.so\.\d+)\..*", r"\1", name) if is_rdma_core(name) else name
    # They work only with each other, so one that is opened by its path keeps all.
    is_opened = any(file.name != name and wheel.hints.file_naming(file.name) for file, name in copies.items())
    return {} if is_opened or catalogue.package_named(wheel.inventory.name) else copies


def replaceable_gomps(wheel: WheelAnalysis, resolved: ResolvedRequirements) -> list[File]:
    """Copies of libgomp that torch's can replace, whichever admitted torch is installed."""
    copies = [file for file, elf in wheel.own.items() if without_hash(elf.soname or "").startswith(GOMP)]
    shipped = [each for each, _ in resolved.shipping(GOMP, NO_EXTRA) if each.name == TORCH] if copies else []
    if not shipped or wheel.is_torch or any(wheel.hints.file_naming(file.name) for file in copies):
        return []
    lines = [*resolved.in_force(), *(line for each in resolved.base.installed for line in each.requires)]
    admitted = SpecifierSet(",".join(str(line.specifier) for line in lines if name_of(line) == TORCH))
    files = choices(wheel.index.listing(TORCH), admitted, wheel.platform, wheels_only=True)
    oldest = release_of(wheel, TORCH, min((file.version for file in files), default=shipped[0].version))
    names = {name for file in copies for name in names_of(wheel, file)}
    wanted = {each for name in names for each in _used(wheel, name, copies)}
    return (
        copies
        if all(each and _lacking(wheel, each, {GOMP: wanted}) == [] for each in (oldest, *shipped))
        else []
    )


def release_of(wheel: WheelAnalysis, name: str, version: Version) -> Distribution | None:
    """One version of a package, without what it requires. None if it cannot be looked up."""
    files = choices(wheel.index.listing(name), SpecifierSet(f"=={version}"), wheel.platform, wheels_only=True)
    with suppress(NotCached, UnusableFile):
        for file in files:
            libraries = frozenset(wheel.index.layout(file).libraries)
            return Distribution(
                name=file.name,
                version=file.version,
                filename=file.filename,
                requires=(),
                required_by=(),
                libraries=libraries,
            )
    return None


def _used(wheel: WheelAnalysis, name: str, without: Container[File]) -> set[str]:
    """The symbols and symbol versions that the wheel's other files take from its library of this name."""
    held = {each for file in wheel.own_by_name.get(name, ()) for each in offers(wheel.own[file])}
    users = (elf for file, elf in wheel.own.items() if file not in without and name in elf.needed)
    return {symbol for elf in users for symbol in taken_from(name, held, elf, ())}


def _lacking(wheel: WheelAnalysis, provider: Distribution, used: Mapping[str, set[str]]) -> list[str] | None:
    """The libraries and symbols that a package does not have. None if that is not known."""
    paths = {posixpath.basename(path): path for path in sorted(provider.libraries)}
    lacking, is_known = [soname for soname in used if soname not in paths], True
    for soname, symbols in used.items():
        if symbols and soname in paths:
            elf = library_facts(wheel.index, provider, paths[soname], symbols=True)
            lacking += sorted(symbols - offers(elf)) if elf else []
            is_known &= elf is not None
    return lacking if lacking or is_known else None


@dataclass
class BundledPackage:
    """The wheel's copies of the libraries of one of NVIDIA's packages, and whether they have to stay.

    They stay or go together, since parts of two versions do not work with each other.
    """

    wheel: WheelAnalysis
    package: catalogue.Package
    copies: dict[File, str]  # with their real sonames
    users: dict[File, Elf]  # the wheel's files that are no such copies
    resolved: ResolvedRequirements

    @property
    def stays(self) -> bool:
        return self.is_beyond_pip or bool(self.conflict or self.opener)

    @cached_property
    def conflict(self) -> str | None:
        """Why pip's package would not install, or not work, beside what the wheel installs with today."""
        wheel, package = self.wheel, self.package
        if wheel.is_torch or all(map(wheel.is_excluded, self.copies.values())):
            return None
        brought = [each for each in self.resolved.base.installed if catalogue.package_named(each.name)]
        for each in brought:
            installed = catalogue.packages()[each.name]
            if installed == package and (trouble := self._trouble_with(each.version)):
                return f"the wheel's requirements install {package.name} {each.version}, which {trouble}"
            is_rival = installed != package and installed.component == package.component and each.required_by
            if is_rival and set(installed.folders) & set(package.folders):
                return f"{package.name} would overwrite the files of {each.name}, which {each.required_by[0]} brings"
        pin = oldest_pin(package.name)
        if not pin or not (reason := self._against_torch(pin)):
            return None
        if any(each.name == package.name for each in brought):
            pinned = [*self.resolved.in_force(), Requirement(f"{package.name}=={pin.version}")]
            if wheel.resolve(pinned, ()).unmet:
                return None  # it never installed beside that torch
        return reason

    def _against_torch(self, pin: Pin) -> str | None:
        if tied := next((name for name in self._used if name.startswith("libnvrtc-builtins")), None):
            return f"the wheel links {tied}, which only one minor release has, and each torch pins its own"
        trouble = self._trouble_with(pin.version)
        return trouble and f"torch {pin.torch} pins {self.package.name} {pin.version}, which {trouble}"

    def _trouble_with(self, version: Version) -> str | None:
        names = list(self._used or self.copies.values())
        absent = [name for name in names if not self.package.version_range(name).contains(version, True)]
        if absent and (self._used or absent == names):
            return f"has no {absent[0]}"
        if self.version and self.version.release <= version.release[:2]:
            return None
        lacking = self._lacking_in(version)
        if lacking is None and self.version:
            hint = " (its symbols could not be read)" if self._used else ""
            return f"is older than the bundled {self.version}{hint}"
        return f"lacks {lacking[0]}" if lacking else None

    def _lacking_in(self, version: Version) -> list[str] | None:
        """None if it cannot be read, or if the wheel only opens the library and so names no symbol."""
        if not any(self._used.values()):
            return [] if self._used else None
        with suppress(NetworkError):
            provider = release_of(self.wheel, self.package.name, version)
            return _lacking(self.wheel, provider, self._used) if provider else None
        return None

    @cached_property
    def _used(self) -> dict[str, set[str]]:
        """By soname, for those that the wheel's own code links: the symbols that any other file takes."""
        needed = {posixpath.basename(name) for elf in self.users.values() for name in elf.needed}
        used: dict[str, set[str]] = {}
        for copy, soname in self.copies.items():
            for name in names_of(self.wheel, copy) & needed:
                used.setdefault(soname, set()).update(_used(self.wheel, name, self.copies))
        return used

    @cached_property
    def version(self) -> Version | None:
        """The minor release of the copies, as their file names or else --cuda tell it."""
        for copy, soname in self.copies.items():
            named = re.search(r"\.so\.(\d+\.\d+)\.\d", copy.name)
            if named and self.package.version_range(soname).contains(f"{named[1]}.9999"):
                return Version(named[1])
        told = [cuda for cuda in self.wheel.options.cuda if cuda.major == self.package.cuda_major]
        if told and self.package.in_toolkit:
            first = lowest_version(
                self.wheel.index, self.package.name, min(told, key=lambda cuda: cuda.release)
            )
            return first and Version(f"{first.major}.{first.minor}")
        return None

    @property
    def floor(self) -> Version | None:
        """The copies' own version, where the symbols that should set the lower bound cannot be compared."""
        if not self.version:
            return None
        versions = self.package.version_range(next(iter(self._used or self.copies.values())))
        files = choices(
            self.wheel.index.listing(self.package.name), versions, self.wheel.platform, wheels_only=True
        )
        oldest = min((file.version for file in files), default=None)
        return None if oldest and self._lacking_in(oldest) is not None else self.version

    @cached_property
    def opener(self) -> str | None:
        """Code that asks for a copy by a name or path that no search path can lead to pip's."""
        hints = self.wheel.hints
        for copy, soname in self.copies.items():
            for file, elf in self.users.items():
                if copy.name in elf.dlopen_names and soname not in elf.dlopen_names:
                    return file.label
            # Python that also looks into pip's `nvidia` directory names the library in order to find it there.
            naming = hints.file_naming(copy.name)
            if naming and not (copy.name == soname and hints.file_searching_nvidia):
                return naming
        return None

    @cached_property
    def is_beyond_pip(self) -> bool:
        """NVIDIA published some versions for one architecture only, such as cuDNN 8."""
        sonames, package = list(self._used or self.copies.values()), self.package
        arches = {arch for arch in package.arches for soname in sonames if package.known_facts(soname, arch)}
        if arches:
            return self.wheel.platform.arch not in arches
        # Only for libraries that the catalogue has not read, so that verify seldom needs the index for this.
        return all(
            self.wheel.is_offered(package.name, package.version_range(each)) is False for each in sonames
        )


def bundled_packages(
    wheel: WheelAnalysis, resolved: ResolvedRequirements | None = None
) -> list[BundledPackage]:
    """`resolved` replaces the wheel's own requirements."""
    if catalogue.package_named(wheel.inventory.name):
        return []
    copies: dict[catalogue.Package, dict[File, str]] = {}
    users: dict[File, Elf] = {}
    for file, elf in wheel.own.items():
        soname = real_soname(file, elf)
        if elf.kind == "library" and (packages := packages_with(wheel, soname)):
            copies.setdefault(packages[0], {})[file] = soname
        else:
            users[file] = elf
    return [
        BundledPackage(wheel, package, files, users, resolved or wheel.resolved)
        for package, files in copies.items()
    ]


def names_of(wheel: WheelAnalysis, file: File) -> set[str]:
    """Those by which other files may link one of the wheel's."""
    return {file.name, wheel.own[file].soname or file.name}


def packages_with(wheel: WheelAnalysis, soname: str) -> list[catalogue.Package]:
    """The packages that ship a library for the platform; those of the wheel's CUDA majors come first."""
    packages = (
        package for package in catalogue.packages_for(soname) if wheel.platform.arch in package.arches
    )
    return sorted(
        packages,
        key=lambda package: (package.cuda_major not in wheel.likely_majors, -(package.cuda_major or 0)),
    )


def identical_libraries(inventory: Inventory) -> list[list[Member]]:
    by_content: dict[bytes, list[Member]] = {}
    for member, elf in host_elves(inventory):
        if elf.kind == "library":
            by_content.setdefault(member.sha256, []).append(member)
    return [copies for copies in by_content.values() if len(copies) > 1]
