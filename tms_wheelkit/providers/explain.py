"""Why a requirement has no provider, as a clause for the user."""

from collections.abc import Iterable

from packaging.requirements import Requirement

from tms_wheelkit.platforms import ARCHES, promised_glibc
from tms_wheelkit.providers import selection
from tms_wheelkit.providers.candidates import Candidates
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.model import Platform


def plain(requirement: Requirement) -> str:
    """Without its marker, which is already judged, or its URL, which may hold a password."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def why_nothing_fits(candidates: Candidates, requirement: Requirement) -> str:
    listing = candidates.index.listing(requirement.name)
    if not listing.versions:
        return "the index has no such project"
    versions = list(requirement.specifier.filter(listing.versions, prereleases=True))
    if not versions:
        oldest, newest = listing.versions[-1], listing.versions[0]
        span = f"only {newest}" if oldest == newest else f"{oldest} to {newest}"
        return f"no version fits; the index has {span}"
    files = [file for version in versions for file in listing.files(version)]
    if not selection.is_pinned(requirement.specifier):
        files = [file for file in files if not file.yanked]
    if not files:
        return "every version that fits is yanked"
    return why_no_wheel(candidates, files)


def why_no_wheel(candidates: Candidates, files: Iterable[IndexFile]) -> str:
    """Names the first of processor, Python and glibc that rules out all the files."""
    platform = candidates.platform
    files = list(files)
    wheels = [file for file in files if file.is_wheel]
    any_glibc = Platform(platform.arch, platform.python)
    tags = [(file, tag) for file in wheels for tag in file.tags]
    native = [(file, tag) for file, tag in tags if selection.system_rank(tag.platform, any_glibc) is not None]
    if wheels and not native:
        return f"its wheels are for {_systems(tag.platform for _, tag in tags)} only"
    accepted = selection.python_tags(platform.python)
    importable = [(file, tag) for file, tag in native if (tag.interpreter, tag.abi) in accepted]
    if wheels and not importable:
        return f"it has no {platform.arch} wheel for Python {platform.python}"
    demands = [candidates.requires_python(file) for file in [file for file, _ in importable] or files]
    if not any(selection.admits_python(demand, platform.python) for demand in demands):
        return f"it requires Python {demands[-1]}, not {platform.python}"
    needed = [glibc for _, tag in importable if (glibc := promised_glibc([tag.platform]))]
    if platform.glibc and needed and min(needed) > platform.glibc:
        return "its wheels need glibc {}.{}, not {}.{}".format(*min(needed), *platform.glibc)
    return "it has no wheel that fits" if wheels else "it has no wheel"


def _systems(platform_tags: Iterable[str]) -> str:
    def name(tag: str) -> str:
        for prefix, system in (("win", "Windows"), ("macos", "macOS"), ("musl", "musl")):
            if tag.startswith(prefix):
                return system
        return next((arch for arch in ARCHES if tag.endswith(arch)), tag)

    names = set(map(name, platform_tags))
    return " and ".join(sorted(names & set(ARCHES) or names))
