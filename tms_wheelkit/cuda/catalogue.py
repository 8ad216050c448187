"""The catalogue of NVIDIA's pip packages: which package ships which library and header, and where.

`scripts/catalogue` generates the data from the packages' wheels.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from tms_wheelkit import files
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.platforms import Arch

DATA = files.DATA / "catalogue"
_DRIVER = re.compile(
    r"lib(?:cuda|cudadebugger|nvidia-(?!container)[\w-]+|nvcuvid|nvoptix|nvcuextend|nvrm_\w+|vdpau_nvidia"
    r"|(?:GLX|EGL|GLESv2|GLESv1_CM)_nvidia)\.so[.\d]*"
)
# The only library whose name changes with each minor release.
_BUILTINS = re.compile(r"(libnvrtc-builtins(?:\.alt)?\.so)\.(\d+)\.(\d+)")
# pip has these names for CUDA 13 only, but binaries built with earlier toolkits need them too.
_IN_OLDER_TOOLKITS_TOO = ("libnvvm.so.4", "libcudla.so.1")
JIT_LINKER = "libnvJitLink.so"
# Repair tools put a hash after the stem: with a dash, or as torch's scripts do, with a dot.
_LIBRARY_NAME = re.compile(r"(.+?)(?:[-.][0-9a-f]{8,16})*(\.alt)?\.so((?:\.\d+)*)")


@dataclass(frozen=True, kw_only=True)
class NvidiaPackage:
    """One of NVIDIA's packages for pip."""

    name: NormalizedName
    component: str  # its name without nvidia- and -cu12, so the same for each CUDA major
    cuda_major: int | None  # None for libraries that run on the CPU
    in_toolkit: bool
    arches: tuple[Arch, ...]
    folders: tuple[str, ...]  # the library folders of all its versions, below site-packages, newest first
    link_names: tuple[str, ...] = field(repr=False)  # what may follow -l
    ranges: Mapping[str, str] = field(repr=False, compare=False)  # by soname, the versions that ship it

    @property
    def sonames(self) -> tuple[str, ...]:
        """The names of the libraries that any version of the package ships."""
        return tuple(self.ranges)

    def version_range(self, soname: str) -> SpecifierSet:
        """Return the versions of the package that ship a library, capped at the next major."""
        builtins = _BUILTINS.fullmatch(soname)
        if builtins and soname not in self.ranges:
            major, minor = builtins[2], builtins[3]
            return SpecifierSet(f">={major}.{minor},<{major}.{int(minor) + 1}")
        return SpecifierSet(self.ranges[soname])

    def library_facts(self, soname: str, arch: Arch, version: Version | None = None) -> Elf | None:
        """Return the ELF facts of one of the package's libraries, or None if the catalogue has none.

        They are those of `version`, or of the nearest version in the catalogue. The default is the oldest.
        """
        variants = self._variants(soname, arch)
        if not variants:
            return None
        chosen = _nearest_version(version, sorted(variants)) if version else min(variants)
        variant = variants[chosen]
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

    def is_newer_than_catalogue(self, soname: str, arch: Arch, version: Version) -> bool:
        """Return whether the catalogue has facts for a library, but only from before this version."""
        return version > max(self._variants(soname, arch), default=version)

    def _variants(self, soname: str, arch: Arch) -> dict[Version, dict[str, str]]:
        """Return the catalogue's record of a library for each version that was read."""
        variants = {}
        for variant in read_table("libraries").get(self.name, {}).get(soname, ()):
            for text in variant.get(arch, "").split():
                variants[Version(text)] = variant
        return variants


def _nearest_version(version: Version, known: list[Version]) -> Version:
    """Return the newest of the sorted `known` that is not above `version`, or else the oldest.

    If any of them has the same minor release as `version`, only those count.
    """
    same_minor = [other for other in known if other.release[:2] == version.release[:2]]
    candidates = same_minor or known
    return max((other for other in candidates if other <= version), default=candidates[0])


@cache
def read_table(name: str) -> dict[str, Any]:
    """Return the parsed content of one of the catalogue's JSON files. Most runs need only `packages`."""
    content: dict[str, Any] = json.loads((DATA / f"{name}.json").read_bytes())
    return content


@cache
def packages() -> dict[NormalizedName, NvidiaPackage]:
    """Return all the packages by name, with those of the newest CUDA major first."""
    found = (
        NvidiaPackage(
            name=NormalizedName(name),
            component=re.sub(r"^nvidia-|-cu\d\d$", "", name),
            cuda_major=entry["cuda"],
            in_toolkit=entry["in_toolkit"],
            arches=tuple(entry["arches"].split()),
            folders=tuple(entry["folders"].split()),
            link_names=tuple(entry["link_names"].split()),
            ranges=entry["sonames"],
        )
        for name, entry in read_table("packages").items()
    )
    newest_first = sorted(found, key=lambda package: package.cuda_major or 0, reverse=True)
    return {package.name: package for package in newest_first}


@cache
def _packages_by_soname() -> dict[str, tuple[NvidiaPackage, ...]]:
    """Return, for each library name, the packages that ship it."""
    found: dict[str, tuple[NvidiaPackage, ...]] = {}
    for package in packages().values():
        for soname in package.sonames:
            found[soname] = (*found.get(soname, ()), package)
    return found


@cache
def _library_stems() -> frozenset[str]:
    """Return the names of all the packages' libraries, without `.so` and the version."""
    return frozenset(soname.partition(".so")[0] for soname in _packages_by_soname())


def recorded_exports(soname: str, wheel_sha256: str | None) -> list[str]:
    """Return the exports of a library in exactly this wheel, or an empty list if the catalogue lacks them."""
    for group in read_table("exports").get(soname, ()):
        if wheel_sha256 in group["wheels"]:
            return list(group["exports"].split())
    return []


def package_named(name: str) -> NvidiaPackage | None:
    """Return NVIDIA's package with this name, in any spelling, or None if the catalogue has none."""
    return packages().get(canonicalize_name(name))


def packages_for_library(soname: str) -> tuple[NvidiaPackage, ...]:
    """Return the packages that ship a library: one for each CUDA major that has it, with the newest first."""
    builtins = _BUILTINS.fullmatch(soname)
    if builtins:
        nvrtc_packages = (package for package in packages().values() if package.component == "cuda-nvrtc")
        return tuple(package for package in nvrtc_packages if package.cuda_major == int(builtins[2]))
    return _packages_by_soname().get(soname, ())


def cuda_major_of(soname: str) -> int | None:
    """Return the CUDA major that a library belongs to, or None if several majors ship it, or none does."""
    if soname in _IN_OLDER_TOOLKITS_TOO:
        return None
    majors = {package.cuda_major for package in packages_for_library(soname)}
    return majors.pop() if len(majors) == 1 else None


def is_driver_library(soname: str) -> bool:
    """Return whether a library comes with the GPU's driver, so that it may be neither bundled nor required."""
    return _DRIVER.fullmatch(soname) is not None


def is_nvidia_library(soname: str) -> bool:
    """Return whether this names a library of NVIDIA's pip packages, with any version or none.

    The driver's libraries do not count.
    """
    return (
        re.fullmatch(r".+\.so[.\d]*", soname) is not None and soname.partition(".so")[0] in _library_stems()
    )


def package_behind_placeholder(placeholder_name: str) -> str | None:
    """Return the real package for a name under which NVIDIA publishes only a placeholder, or None.

    For example, nvidia-cublas-cu13 stands for nvidia-cublas.
    """
    name = canonicalize_name(placeholder_name)
    match = re.fullmatch(r"(.+?)-cu(\d\d)\d?", name)
    if not match or name in packages():
        return None
    stem, major = match.groups()
    for candidate in (f"{stem}-cu{major}", stem):
        package = packages().get(NormalizedName(candidate))
        if package and package.cuda_major == int(major):
            return package.name
    return None


def unmangle(file_name: str) -> str | None:
    """Return the original soname of a bundled copy of one of NVIDIA's libraries, or of the driver's.

    The file name may have a hash or a full version. Return None for other libraries, and for versions that no
    package ships.
    """
    match = _LIBRARY_NAME.fullmatch(file_name)
    if not match:
        return None
    stem = f"{match[1]}{match[2] or ''}.so"
    numbers = match[3].split(".")[1:]
    if is_driver_library(stem):
        return f"{stem}.1"
    # For libx.so.1.2.3, try libx.so.1, then libx.so.1.2, then the whole name.
    names = [".".join([stem, *numbers[:count]]) for count in range(1, len(numbers) + 1)]
    if not numbers:
        names.append(stem)
    elif numbers[0] == "11" and len(numbers) > 2:
        # CUDA 11 kept .11.0 and .11.2 as sonames through all its later minors.
        names += [f"{stem}.11.2", f"{stem}.11.0"]
    return next((name for name in names if packages_for_library(name)), None)


def packages_for_header(header: str, cuda_major: int) -> tuple[NvidiaPackage, ...]:
    """Return the packages for this CUDA major that provide `#include <header>`."""
    headers = read_table("headers")
    # The catalogue lists single headers, and also whole folders such as "cub/".
    folders = [header[: slash.end()] for slash in re.finditer("/", header)]
    wanted = {header, *folders}
    return tuple(
        package
        for package in _packages_for_major(cuda_major)
        if wanted.intersection(headers.get(package.name, "").split())
    )


def packages_for_link_name(link_name: str, cuda_major: int) -> tuple[NvidiaPackage, ...]:
    """Return the packages for this CUDA major that provide `-l<link_name>`, shared or static."""
    return tuple(package for package in _packages_for_major(cuda_major) if link_name in package.link_names)


def _packages_for_major(cuda_major: int) -> list[NvidiaPackage]:
    """Return the packages for this CUDA major, and those that do not depend on CUDA."""
    return [package for package in packages().values() if package.cuda_major in (cuda_major, None)]
