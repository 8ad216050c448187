"""Find the version of each component in a CUDA release, from the requirements of the `cuda-toolkit` package."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import OLDEST_BUILDABLE, CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index import selection
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import TOOLKIT, toolkit_requirements
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.platforms import Arch, PythonVersion

# Matches `>=` as well as `==`, because nvJitLink has a lower bound: any later version of its major works.
_PIN = re.compile(r"([\w.-]+)[^;]*?[=>]=(\d\w*(?:\.\w+)*)")
_OLDEST_MAJOR = 11  # older versions of `cuda-toolkit` are placeholders


class ToolkitRelease(NamedTuple):
    """One CUDA release, and the versions of its components."""

    version: Version
    pins: Mapping[str, Version]  # the components that the index has for the architecture
    all_pins: Mapping[NormalizedName, Version]  # all of the release's components


def toolkit_release(index: Index, cuda: CudaVersion, arch: Arch) -> ToolkitRelease:
    """Return the CUDA release to use for a CUDA version and an architecture.

    If `cuda` has no patch number, take the newest of its releases with the fewest yanked or missing components.
    """
    wheels = _toolkit_wheels(index)
    versions = [
        version for version in _versions_of_minor(wheels, cuda) if cuda.patch in (None, version.micro)
    ]
    usable: list[tuple[int, ToolkitRelease]] = []
    for version in reversed(versions):
        named = read_pins(index.metadata(wheels[version]).requires)
        pins, flaws = _available_components(index, named, arch)
        if any(name.startswith("nvidia-cuda-runtime") for name in pins):
            usable.append((flaws, ToolkitRelease(version, pins, named)))
            if not flaws:
                break
    if not usable:
        raise _no_release_error(cuda, arch, wheels, exists=bool(versions))
    _, release = min(usable, key=lambda pair: pair[0])
    return release


def lowest_version(index: Index, package: str, cuda: CudaVersion) -> Version | None:
    """Return a component's version in the first release of a CUDA minor that includes the component."""
    # Prefer the catalogue: past releases do not change, and the index may not have `cuda-toolkit`.
    if in_catalogue := _versions_of_minor(map(Version, catalogue.read_table("toolkit")), cuda):
        requires_by_release = (toolkit_requirements(str(version)) for version in in_catalogue)
    else:
        wheels = _toolkit_wheels(index)
        versions = _versions_of_minor(wheels, cuda)
        requires_by_release = (index.metadata(wheels[version]).requires for version in versions)
    for requires in requires_by_release:
        if pin := read_pins(requires).get(canonicalize_name(package)):
            return pin
    return None


def _versions_of_minor(versions: Iterable[Version], cuda: CudaVersion) -> list[Version]:
    """Return the versions in a CUDA minor, oldest first. Pre-releases count only if there is no final release."""
    matching = sorted(version for version in versions if version.release[:2] == cuda.release)
    final = [version for version in matching if not version.is_prerelease]
    return final or matching


def read_pins(requires: Iterable[str]) -> dict[NormalizedName, Version]:
    """Return the version that each of these requirements pins its package to.

    Markers are ignored. Older releases name no architecture in them, so only the index's files can show that.
    """
    pins = {}
    for line in requires:
        if match := _PIN.match(line):
            pins[canonicalize_name(match[1])] = Version(match[2])
    return pins


def _toolkit_wheels(index: Index) -> dict[Version, IndexFile]:
    """Return a wheel of each usable version of `cuda-toolkit`, newest first."""
    listing = index.listing(TOOLKIT)
    wheels = {}
    for version in listing.versions:
        for file in listing.files(version):
            if file.is_wheel and not file.yanked and version.major >= _OLDEST_MAJOR:
                wheels[version] = file
    return wheels


def _available_components(
    index: Index, pins: Mapping[NormalizedName, Version], arch: Arch
) -> tuple[dict[str, Version], int]:
    """Return the pinned components that have a wheel for the architecture, and the number of flaws.

    A component is a flaw if its wheel is yanked, or if it has no wheel although its other versions do.
    """
    for name in pins:
        if not index.is_cached(name):
            index.prefetch(partial(index.listing, name))
    platform = Platform(arch, PythonVersion.running())
    available: dict[str, Version] = {}
    flaws = 0
    for name, pin in pins.items():
        listing = index.listing(name)
        wheel = next(
            selection.candidate_files(listing, SpecifierSet(f"=={pin}"), platform, wheels_only=True), None
        )
        if wheel:
            available[name] = wheel.version
            is_flaw = wheel.yanked
        else:
            other_versions = selection.candidate_files(listing, SpecifierSet(), platform, wheels_only=True)
            is_flaw = any(arch in other.filename for other in other_versions)
        if is_flaw:
            flaws += 1
    return available, flaws


def _no_release_error(
    cuda: CudaVersion, arch: Arch, releases: Iterable[Version], *, exists: bool
) -> SettingsError:
    """Return the error for a CUDA version that cannot be used. `exists` says whether the index lists it at all."""
    versions = sorted(releases)
    if not versions:
        return SettingsError(
            f"the index has no {TOOLKIT} package, which names CUDA's parts",
            fix="add an index that has NVIDIA's packages with --extra-index-url",
        )
    if exists:
        return SettingsError(
            f"the index has no CUDA {cuda} packages for {arch}", fix="choose a later --cuda, or another index"
        )
    patches = [f"{v.major}.{v.minor}.{v.micro}" for v in versions if v.release[:2] == cuda.release]
    minors = [f"{v.major}.{v.minor}" for v in versions if v.release[:2] >= OLDEST_BUILDABLE.release]
    suggestions = dict.fromkeys(patches or minors)
    return SettingsError(f"unknown CUDA version {cuda}", fix=f"use one of {', '.join(suggestions)}")
