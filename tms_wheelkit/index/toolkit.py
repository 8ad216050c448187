"""Which version of each component belongs to a CUDA release. The `cuda-toolkit` package's extras say."""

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

# nvJitLink's pin is a lower bound, since any later one of the same major works.
_PIN = re.compile(r"([\w.-]+)[^;]*?[=>]=(\d\w*(?:\.\w+)*)")
_OLDEST_MAJOR = 11  # below it lie only placeholders


class ToolkitRelease(NamedTuple):
    version: Version
    pins: Mapping[str, Version]  # the components that the index has for the architecture
    named: Mapping[NormalizedName, Version]  # all of its components


def toolkit_release(index: Index, cuda: CudaVersion, arch: Arch) -> ToolkitRelease:
    """The release named, or else the minor's newest of which no component is yanked or missing."""
    releases = _releases(index)
    fitting = [version for version in _of_minor(releases, cuda) if cuda.patch in (None, version.micro)]
    found: list[tuple[int, ToolkitRelease]] = []
    for version in reversed(fitting):
        named = read_pins(index.metadata(releases[version]).requires)
        pins, flaws = _available(index, named, arch)
        if any(name.startswith("nvidia-cuda-runtime") for name in pins):
            found.append((flaws, ToolkitRelease(version, pins, named)))
            if not flaws:
                break
    if found:
        return min(found, key=lambda pair: pair[0])[1]
    raise _unknown(cuda, arch, releases, exists=bool(fitting))


def lowest_version(index: Index, package: str, cuda: CudaVersion) -> Version | None:
    """The component's version in the first release of the toolkit's minor that has it."""
    # History does not change, so the catalogue's word is as good as the index's, which may lack the package.
    if known := _of_minor(map(Version, catalogue.table("toolkit")), cuda):
        requirements = (toolkit_requirements(str(version)) for version in known)
    else:
        releases = _releases(index)
        requirements = (index.metadata(releases[version]).requires for version in _of_minor(releases, cuda))
    return next(
        filter(None, (read_pins(each).get(canonicalize_name(package)) for each in requirements)), None
    )


def _of_minor(versions: Iterable[Version], cuda: CudaVersion) -> list[Version]:
    """Oldest first. Pre-releases count only while there is nothing else."""
    fitting = sorted(version for version in versions if version.release[:2] == cuda.release)
    return [version for version in fitting if not version.is_prerelease] or fitting


def read_pins(requires: Iterable[str]) -> dict[NormalizedName, Version]:
    """Markers are passed over: older releases name no architecture in them, so the files have to tell."""
    return {canonicalize_name(pin[1]): Version(pin[2]) for line in requires if (pin := _PIN.match(line))}


def _releases(index: Index) -> dict[Version, IndexFile]:
    """Newest first."""
    listing = index.listing(TOOLKIT)
    return {
        version: file
        for version in listing.versions
        for file in listing.files(version)
        if file.is_wheel and not file.yanked and version.major >= _OLDEST_MAJOR
    }


def _available(
    index: Index, pins: Mapping[NormalizedName, Version], arch: Arch
) -> tuple[dict[str, Version], int]:
    """The pins that have a wheel, and how many are yanked or lack one that other versions have."""
    for name in pins:
        if not index.is_cached(name):
            index.look_ahead(partial(index.listing, name))
    platform = Platform(arch, PythonVersion.running())
    available: dict[str, Version] = {}
    flaws = 0
    for name, pin in pins.items():
        best = partial(selection.choices, index.listing(name), platform=platform, wheels_only=True)
        if file := next(best(SpecifierSet(f"=={pin}")), None):
            available[name] = file.version
            flaws += file.yanked
        else:
            flaws += any(arch in other.filename for other in best(SpecifierSet()))
    return available, flaws


def _unknown(cuda: CudaVersion, arch: Arch, releases: Iterable[Version], *, exists: bool) -> SettingsError:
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
    known = patches or [f"{v.major}.{v.minor}" for v in versions if v.release[:2] >= OLDEST_BUILDABLE.release]
    return SettingsError(f"unknown CUDA version {cuda}", fix=f"use one of {', '.join(dict.fromkeys(known))}")
