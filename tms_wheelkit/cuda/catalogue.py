"""NVIDIA's pip packages: which ships what, and where. `scripts/catalogue` reads that from their wheels."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.platforms import Arch

DATA = Path(__file__).parent.parent / "data" / "catalogue"
_DRIVER = re.compile(
    r"lib(?:cuda|cudadebugger|nvidia-(?!container)[\w-]+|nvcuvid|nvoptix|nvcuextend|nvrm_\w+|vdpau_nvidia"
    r"|(?:GLX|EGL|GLESv2|GLESv1_CM)_nvidia)\.so[.\d]*"
)
# The one library whose name changes with each minor.
_BUILTINS = re.compile(r"(libnvrtc-builtins(?:\.alt)?\.so)\.(\d+)\.(\d+)")
# pip has these names for CUDA 13 only, but binaries built with earlier toolkits need them too.
_IN_OLDER_TOOLKITS_TOO = ("libnvvm.so.4", "libcudla.so.1")
JIT_LINKER = "libnvJitLink.so"
# Repair tools put a hash after the stem: with a dash, or as torch's scripts do, with a dot.
_LIBRARY_NAME = re.compile(r"(.+?)(?:[-.][0-9a-f]{8,16})*(\.alt)?\.so((?:\.\d+)*)")


@dataclass(frozen=True, kw_only=True)
class Package:
    """One of NVIDIA's packages for pip."""

    name: NormalizedName
    component: str  # its name without nvidia- and -cu12, so the same for each CUDA major
    cuda_major: int | None  # None for libraries that run on the CPU
    in_toolkit: bool
    arches: tuple[Arch, ...]
    folders: tuple[str, ...]  # from site-packages: every one that any version uses, the newest's first
    link_names: tuple[str, ...] = field(repr=False)
    ranges: Mapping[str, str] = field(repr=False, compare=False)

    @property
    def sonames(self) -> tuple[str, ...]:
        return tuple(self.ranges)

    def version_range(self, soname: str) -> SpecifierSet:
        """The versions that ship the library, capped at the next major."""
        if soname not in self.ranges and (builtins := _BUILTINS.fullmatch(soname)):
            return SpecifierSet(f">={builtins[2]}.{builtins[3]},<{builtins[2]}.{int(builtins[3]) + 1}")
        return SpecifierSet(self.ranges[soname])

    def facts(self, soname: str, arch: Arch, version: Version | None = None) -> Elf:
        """As `known_facts`, but a library that was never read needs nothing."""
        return self.known_facts(soname, arch, version) or Elf(machine=arch, kind="library", soname=soname)

    def known_facts(self, soname: str, arch: Arch, version: Version | None = None) -> Elf | None:
        """Those of the version, or of the nearest that was read; with none named, of the oldest."""
        variants = table("libraries").get(self.name, {}).get(soname, ())
        read = {Version(text): variant for variant in variants for text in variant.get(arch, "").split()}
        if not read:
            return None
        variant = read[_nearest(version, sorted(read)) if version else min(read)]
        opened = variant.get("opens", "").split()
        if version:
            opened = [_BUILTINS.sub(rf"\1.{version.major}.{version.minor}", name) for name in opened]
        return Elf(
            machine=arch,
            kind="library",
            soname=variant.get("soname", soname),
            needed=tuple(variant["needed"].split()),
            rpath=tuple(variant["rpath"].split(":")) if "rpath" in variant else None,
            runpath=tuple(variant["runpath"].split(":")) if "runpath" in variant else None,
            versions=frozenset(variant.get("defines", "").split()),
            dlopen_names=frozenset(opened),
        )


def _nearest(version: Version, read: list[Version]) -> Version:
    siblings = [other for other in read if other.release[:2] == version.release[:2]] or read
    return max((other for other in siblings if other <= version), default=siblings[0])


@cache
def table(name: str) -> dict[str, Any]:
    """One data file. Most runs need only `packages`."""
    content: dict[str, Any] = json.loads((DATA / f"{name}.json").read_bytes())
    return content


@cache
def packages() -> dict[NormalizedName, Package]:
    """All of them, those of the newest CUDA major first."""
    found = (
        Package(
            name=NormalizedName(name),
            component=re.sub(r"^nvidia-|-cu\d\d$", "", name),
            cuda_major=entry["cuda"],
            in_toolkit=entry["in_toolkit"],
            arches=tuple(entry["arches"].split()),
            folders=tuple(entry["folders"].split()),
            link_names=tuple(entry["link_names"].split()),
            ranges=entry["sonames"],
        )
        for name, entry in table("packages").items()
    )
    return {package.name: package for package in sorted(found, key=lambda each: -(each.cuda_major or 0))}


@cache
def _by_soname() -> dict[str, tuple[Package, ...]]:
    found: dict[str, tuple[Package, ...]] = {}
    for package in packages().values():
        for soname in package.sonames:
            found[soname] = (*found.get(soname, ()), package)
    return found


@cache
def _stems() -> frozenset[str]:
    return frozenset(soname.partition(".so")[0] for soname in _by_soname())


def recorded_exports(soname: str, wheel_sha256: str | None) -> list[str]:
    """Return the exports of a library in exactly this wheel, or an empty list if the catalogue lacks them."""
    for group in table("exports").get(soname, ()):
        if wheel_sha256 in group["wheels"]:
            return list(group["exports"].split())
    return []


def package_named(name: str) -> Package | None:
    return packages().get(canonicalize_name(name))


def packages_for(soname: str) -> tuple[Package, ...]:
    """One for each CUDA major that ships a file of this name, the newest first."""
    if builtins := _BUILTINS.fullmatch(soname):
        shippers = (package for package in packages().values() if package.component == "cuda-nvrtc")
        return tuple(package for package in shippers if package.cuda_major == int(builtins[2]))
    return _by_soname().get(soname, ())


def cuda_major_of(soname: str) -> int | None:
    """None if the name does not tell: several majors ship it, or none does."""
    if soname in _IN_OLDER_TOOLKITS_TOO:
        return None
    majors = {package.cuda_major for package in packages_for(soname)}
    return majors.pop() if len(majors) == 1 else None


def is_driver(soname: str) -> bool:
    """Whether it comes with the GPU's driver, and so may be neither bundled nor required."""
    return _DRIVER.fullmatch(soname) is not None


def is_nvidia(soname: str) -> bool:
    """Whether it names a library of these packages, at any version or none. False for the driver's."""
    return re.fullmatch(r".+\.so[.\d]*", soname) is not None and soname.partition(".so")[0] in _stems()


def real_name(placeholder_name: str) -> str | None:
    """The package that is meant by a name under which NVIDIA publishes only a placeholder."""
    name = canonicalize_name(placeholder_name)
    parts = re.fullmatch(r"(.+?)(?:-cu(\d\d)\d?)?", name)
    if name in packages() or not parts or not parts[2]:
        return None
    meant = (packages().get(NormalizedName(other)) for other in (f"{parts[1]}-cu{parts[2]}", parts[1]))
    return next((package.name for package in meant if package and package.cuda_major == int(parts[2])), None)


def unmangle(file_name: str) -> str | None:
    """The soname of a bundled copy of one of these libraries or the driver's, whatever hash or full version
    its name has. None for other libraries, and for versions that no package ships.
    """
    match = _LIBRARY_NAME.fullmatch(file_name)
    if not match:
        return None
    stem, numbers = f"{match[1]}{match[2] or ''}.so", match[3].split(".")[1:]
    if is_driver(stem):
        return f"{stem}.1"
    # CUDA 11 kept .11.0 and .11.2 as sonames through all its later minors.
    names = [".".join([stem, *numbers[:count]]) for count in range(1, len(numbers) + 1)] or [stem]
    names += [f"{stem}.11.{minor}" for minor in (2, 0) if numbers[:1] == ["11"] and len(numbers) > 2]
    return next((name for name in names if packages_for(name)), None)


def packages_for_header(header: str, cuda_major: int) -> tuple[Package, ...]:
    """Those that hold what `#include <header>` names."""
    headers = table("headers")
    folders = [header[: slash.end()] for slash in re.finditer("/", header)]
    return tuple(
        package
        for package in _of_major(cuda_major)
        if not {header, *folders}.isdisjoint(headers.get(package.name, "").split())
    )


def packages_for_link_name(link_name: str, cuda_major: int) -> tuple[Package, ...]:
    """Those that hold what `-l<link_name>` names, shared or static."""
    return tuple(package for package in _of_major(cuda_major) if link_name in package.link_names)


def _of_major(cuda_major: int) -> list[Package]:
    return [package for package in packages().values() if package.cuda_major in (cuda_major, None)]
