"""Find the libraries that a wheel bundles although pip, the driver or the machine provides them."""

import posixpath
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.bounds import defined_names, symbols_taken_from
from tms_wheelkit.analysis.requirements import NO_EXTRA, ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.torch_pins import TorchPin, oldest_pin
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.libraries import library_facts
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.index.selection import candidate_files
from tms_wheelkit.index.toolkit import lowest_version
from tms_wheelkit.loader.runtimes import is_rdma_core, must_match_machine, without_hash
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.wheel.inventory import Inventory, WheelMember

GOMP = "libgomp.so.1"


def real_soname(file: InstalledFile, elf: Elf) -> str:
    """Return the soname that a library had before a repair tool mangled it."""
    name = elf.soname or file.name
    return catalogue.unmangle(name) or name


def link_names(wheel: WheelAnalysis, file: InstalledFile) -> set[str]:
    """Return the names by which other files can link one of the wheel's libraries: its file name and soname."""
    return {file.name, wheel.own[file].soname or file.name}


def bundled_drivers(wheel: WheelAnalysis) -> dict[InstalledFile, str]:
    """Return the wheel's copies of NVIDIA's driver libraries, each with its real soname."""
    sonames = {file: real_soname(file, elf) for file, elf in wheel.own.items() if elf.kind == "library"}
    return {file: soname for file, soname in sonames.items() if catalogue.is_driver_library(soname)}


def bundled_machine_libraries(wheel: WheelAnalysis) -> dict[InstalledFile, str]:
    """Return the removable copies of rdma-core's and Jetson's libraries, each with its name on the machine."""
    copies = {}
    for file, elf in wheel.own.items():
        name = without_hash(elf.soname or file.name)
        if elf.kind == "library" and must_match_machine(name) and not catalogue.is_driver_library(name):
            if is_rdma_core(name):
                name = re.sub(r"(\.so\.\d+)\..*", r"\1", name)
            copies[file] = name
    # These libraries work only with each other, so if the Python code opens one by its path, all must stay.
    is_opened = any(file.name != name and wheel.hints.file_naming(file.name) for file, name in copies.items())
    if is_opened or catalogue.package_named(wheel.inventory.name):
        return {}
    return copies


def replaceable_gomps(wheel: WheelAnalysis, resolved: ResolvedRequirements) -> list[InstalledFile]:
    """Return the wheel's copies of libgomp, if the libgomp of every admitted torch version can replace them."""
    copies = [file for file, elf in wheel.own.items() if without_hash(elf.soname or "").startswith(GOMP)]
    if not copies:
        return []
    torches = [each for each, _ in resolved.providers_of(GOMP, NO_EXTRA) if each.name == TORCH]
    if not torches or wheel.is_torch or any(wheel.hints.file_naming(file.name) for file in copies):
        return []

    requirements = resolved.applicable()
    for distribution in resolved.base.installed:
        requirements += distribution.requires
    admitted = SpecifierSet(
        ",".join(str(each.specifier) for each in requirements if requirement_name(each) == TORCH)
    )
    oldest_version = _oldest_version(wheel, TORCH, admitted) or torches[0].version
    oldest_torch = look_up_release(wheel, TORCH, oldest_version)

    used: set[str] = set()
    for file in copies:
        for name in link_names(wheel, file):
            used |= _symbols_used_from(wheel, name, ignoring=copies)
    for torch in (oldest_torch, *torches):
        if not torch or _absent_from(wheel, torch, {GOMP: used}) != []:
            return []
    return copies


def _oldest_version(wheel: WheelAnalysis, name: str, specifier: SpecifierSet) -> Version | None:
    """Return the oldest version of a package within `specifier` that has a wheel for the platform."""
    files = candidate_files(wheel.index.listing(name), specifier, wheel.platform, wheels_only=True)
    return min((file.version for file in files), default=None)


def look_up_release(wheel: WheelAnalysis, name: str, version: Version) -> ResolvedPackage | None:
    """Look up one version of a package, without its requirements. Return None if it cannot be looked up."""
    files = candidate_files(
        wheel.index.listing(name), SpecifierSet(f"=={version}"), wheel.platform, wheels_only=True
    )
    with suppress(NotCached, UnusableFile):
        for file in files:
            libraries = frozenset(wheel.index.layout(file).libraries)
            return ResolvedPackage(
                name=file.name,
                version=file.version,
                filename=file.filename,
                requires=(),
                required_by=(),
                libraries=libraries,
            )
    return None


def _symbols_used_from(wheel: WheelAnalysis, name: str, *, ignoring: Container[InstalledFile]) -> set[str]:
    """Return the symbols and symbol versions that the wheel's files take from its bundled library `name`."""
    defined: set[str] = set()
    for file in wheel.own_by_name.get(name, ()):
        defined |= defined_names(wheel.own[file])
    used: set[str] = set()
    for file, elf in wheel.own.items():
        if file not in ignoring and name in elf.needed:
            used.update(symbols_taken_from(name, defined, elf, own_exports=()))
    return used


def _absent_from(
    wheel: WheelAnalysis, provider: ResolvedPackage, used: Mapping[str, set[str]]
) -> list[str] | None:
    """Return the libraries and symbols of `used` that a package lacks, or None if that is not known."""
    paths = {posixpath.basename(path): path for path in sorted(provider.libraries)}
    absent = [soname for soname in used if soname not in paths]
    has_unread_library = False
    for soname, symbols in used.items():
        if not symbols or soname not in paths:
            continue
        elf = library_facts(wheel.index, provider, paths[soname], symbols=True)
        if elf:
            absent += sorted(symbols - defined_names(elf))
        else:
            has_unread_library = True
    if has_unread_library and not absent:
        return None
    return absent


@dataclass
class BundledPackage:
    """The wheel's copies of the libraries of one NVIDIA package, and whether they have to stay bundled.

    They stay or go together, since parts of two versions do not work with each other.
    """

    wheel: WheelAnalysis
    package: catalogue.NvidiaPackage
    copies: dict[InstalledFile, str]  # each with its real soname
    users: dict[InstalledFile, Elf]  # the wheel's files that are not copies of NVIDIA's libraries
    resolved: ResolvedRequirements

    @property
    def must_stay(self) -> bool:
        """Whether the copies must stay in the wheel."""
        return self.is_unavailable_from_pip or bool(self.conflict or self.opener)

    @cached_property
    def conflict(self) -> str | None:
        """The reason why pip's package would not install or work beside the wheel's current requirements, if any."""
        if self.wheel.is_torch or all(map(self.wheel.is_excluded, self.copies.values())):
            return None
        reason = self._conflict_with_requirements()
        if reason:
            return reason
        pin = oldest_pin(self.package.name)
        if not pin:
            return None
        reason = self._conflict_with_torch(pin)
        if reason and self.resolved.always_installs(self.package.name):
            pinned = [*self.resolved.applicable(), Requirement(f"{self.package.name}=={pin.version}")]
            if self.wheel.resolve(pinned, ()).unmet:
                return None  # the wheel could never be installed beside that torch anyway
        return reason

    def _conflict_with_requirements(self) -> str | None:
        """Return why an NVIDIA package that the requirements install rules out unbundling, or None."""
        package = self.package
        for distribution in self.resolved.base.installed:
            if not catalogue.package_named(distribution.name):
                continue
            installed = catalogue.packages()[distribution.name]
            if installed == package:
                problem = self._problem_with(distribution.version)
                if problem:
                    return f"the wheel's requirements install {package.name} {distribution.version}, which {problem}"
            elif installed.component == package.component and distribution.required_by:
                requirer = distribution.required_by[0]
                if set(installed.folders) & set(package.folders):
                    return f"{package.name} would overwrite the files of {distribution.name}, which {requirer} brings"
        return None

    def _conflict_with_torch(self, pin: TorchPin) -> str | None:
        """Return why the version that torch pins cannot replace the copies, or None if it can."""
        for soname in self._used_symbols:
            if soname.startswith("libnvrtc-builtins"):
                return (
                    f"the wheel links {soname}, which only one minor release has, and each torch pins its own"
                )
        problem = self._problem_with(pin.version)
        if problem:
            return f"torch {pin.torch} pins {self.package.name} {pin.version}, which {problem}"
        return None

    def _problem_with(self, version: Version) -> str | None:
        """Return why a version of the package cannot replace the copies, as in "lacks x", or None if it can."""
        sonames = self._sonames
        absent = [name for name in sonames if not self.package.version_range(name).contains(version, True)]
        if absent and (self._used_symbols or absent == sonames):
            return f"has no {absent[0]}"
        if self.version and self.version.release <= version.release[:2]:
            return None
        lacking = self._absent_from_version(version)
        if lacking is None and self.version:
            hint = " (its symbols could not be read)" if self._used_symbols else ""
            return f"is older than the bundled {self.version}{hint}"
        return f"lacks {lacking[0]}" if lacking else None

    def _absent_from_version(self, version: Version) -> list[str] | None:
        """Return the used libraries and symbols that a version of the package lacks.

        Return None if the version cannot be read, or if the wheel only opens the libraries and so names no symbol.
        """
        if not self._used_symbols:
            return None
        if not any(self._used_symbols.values()):
            return []
        with suppress(NetworkError):
            provider = look_up_release(self.wheel, self.package.name, version)
            if provider:
                return _absent_from(self.wheel, provider, self._used_symbols)
        return None

    @cached_property
    def _used_symbols(self) -> dict[str, set[str]]:
        """For each copy that the wheel's own code links, by soname: the symbols that other files take from it."""
        linked = {posixpath.basename(name) for elf in self.users.values() for name in elf.needed}
        used: dict[str, set[str]] = {}
        for copy, soname in self.copies.items():
            for name in link_names(self.wheel, copy) & linked:
                symbols = _symbols_used_from(self.wheel, name, ignoring=self.copies)
                used.setdefault(soname, set()).update(symbols)
        return used

    @property
    def _sonames(self) -> list[str]:
        """The sonames of the copies that the wheel links or, if it links none, of all the copies."""
        return list(self._used_symbols or self.copies.values())

    @cached_property
    def version(self) -> Version | None:
        """The minor release of the copies, taken from their file names or else from --cuda."""
        for copy, soname in self.copies.items():
            match = re.search(r"\.so\.(\d+\.\d+)\.\d", copy.name)
            if match and self.package.version_range(soname).contains(f"{match[1]}.9999"):
                return Version(match[1])
        cudas = [cuda for cuda in self.wheel.options.cuda if cuda.major == self.package.cuda_major]
        if cudas and self.package.in_toolkit:
            oldest_cuda = min(cudas, key=lambda cuda: cuda.release)
            lowest = lowest_version(self.wheel.index, self.package.name, oldest_cuda)
            if lowest:
                return Version(f"{lowest.major}.{lowest.minor}")
        return None

    @property
    def fallback_lower_bound(self) -> Version | None:
        """The copies' version, to use as a lower bound. None if the bound can be found by comparing symbols."""
        if not self.version:
            return None
        oldest = _oldest_version(self.wheel, self.package.name, self.package.version_range(self._sonames[0]))
        if oldest and self._absent_from_version(oldest) is not None:
            return None
        return self.version

    @cached_property
    def opener(self) -> str | None:
        """A file that opens a copy by a name or path which no search path can redirect to pip's package."""
        hints = self.wheel.hints
        for copy, soname in self.copies.items():
            for file, elf in self.users.items():
                if copy.name in elf.dlopen_names and soname not in elf.dlopen_names:
                    return file.label
            # Python that also searches pip's `nvidia` directory names the library in order to find it there.
            python_file = hints.file_naming(copy.name)
            if python_file and not (copy.name == soname and hints.file_searching_nvidia):
                return python_file
        return None

    @cached_property
    def is_unavailable_from_pip(self) -> bool:
        """Whether pip lacks these libraries for the wheel's architecture, as it does cuDNN 8 for aarch64."""
        package = self.package
        arches = set()
        for arch in package.arches:
            if any(package.library_facts(soname, arch) for soname in self._sonames):
                arches.add(arch)
        if arches:
            return self.wheel.platform.arch not in arches
        # Ask the index only about libraries that the catalogue has not read, so that verify seldom needs it.
        offered = (
            self.wheel.index_has_wheel(package.name, package.version_range(each)) for each in self._sonames
        )
        return all(answer is False for answer in offered)


def bundled_packages(
    wheel: WheelAnalysis, resolved: ResolvedRequirements | None = None
) -> list[BundledPackage]:
    """Return the NVIDIA packages whose libraries the wheel bundles. `resolved` replaces the wheel's requirements."""
    if catalogue.package_named(wheel.inventory.name):
        return []
    copies: dict[catalogue.NvidiaPackage, dict[InstalledFile, str]] = {}
    users: dict[InstalledFile, Elf] = {}
    for file, elf in wheel.own.items():
        soname = real_soname(file, elf)
        packages = nvidia_packages_with(wheel, soname) if elf.kind == "library" else []
        if packages:
            copies.setdefault(packages[0], {})[file] = soname
        else:
            users[file] = elf
    return [
        BundledPackage(wheel, package, copies=files, users=users, resolved=resolved or wheel.resolved)
        for package, files in copies.items()
    ]


def nvidia_packages_with(wheel: WheelAnalysis, soname: str) -> list[catalogue.NvidiaPackage]:
    """Return the NVIDIA packages that ship a library for the platform: the wheel's CUDA majors first, then newest."""
    packages = [each for each in catalogue.packages_for_library(soname) if wheel.platform.arch in each.arches]
    packages.sort(key=lambda each: (each.cuda_major not in wheel.likely_cuda_majors, -(each.cuda_major or 0)))
    return packages


def identical_libraries(inventory: Inventory) -> list[list[WheelMember]]:
    """Return the groups of libraries in a wheel that have the same contents."""
    by_content: dict[bytes, list[WheelMember]] = {}
    for member, elf in host_binaries(inventory):
        if elf.kind == "library":
            by_content.setdefault(member.sha256, []).append(member)
    return [copies for copies in by_content.values() if len(copies) > 1]
