"""Work out which of NVIDIA's packages a wheel needs, and which versions of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.bundled_libraries import nvidia_packages_with
from tms_wheelkit.analysis.requirements import NO_EXTRA, ResolvedRequirements, installed_cuda_majors
from tms_wheelkit.analysis.wheel_files import cuda_majors
from tms_wheelkit.cuda.catalogue import NvidiaPackage
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.toolkit import lowest_version
from tms_wheelkit.repair.draft import Draft
from tms_wheelkit.report.text import join_names


class NvidiaLibrary(NamedTuple):
    """A library that the wheel needs, and the NVIDIA package that provides it."""

    soname: str
    package: NvidiaPackage


def direct_nvidia_libraries(draft: Draft, resolved: ResolvedRequirements) -> list[NvidiaLibrary]:
    """Return NVIDIA's libraries that the wheel links, and one library of each package that was unbundled.

    An unbundled package is needed even if nothing links it, because its libraries may be opened at run time.
    """
    needed = []
    for soname, users in sorted(draft.external_libraries.items()):
        for user in users:
            if package := package_providing(draft, resolved, soname, linked_with=user.elf.needed):
                needed.append(NvidiaLibrary(soname, package))

    # Take only one library of each unbundled package: helpers such as nvrtc's builtins change their name with
    # each minor, and would tie the wheel to that minor.
    unbundled = _with_packages(draft, resolved, draft.unbundled)
    for library in sorted(unbundled, key=_most_widely_shipped_first):
        if all(library.package != other.package for other in needed):
            needed.append(library)
    return sorted(
        dict.fromkeys(needed), key=lambda library: (library.package.cuda_major or 0, library.package.name)
    )


def indirect_nvidia_libraries(draft: Draft, resolved: ResolvedRequirements) -> list[NvidiaLibrary]:
    """Return NVIDIA's libraries that the wheel's dependencies link, but forget to require."""
    if resolved.unread:
        return []  # a dependency that could not be read may provide them
    sonames = unprovided_libraries(draft, resolved) - draft.external_libraries.keys() - draft.unbundled
    return _with_packages(draft, resolved, sonames)


def _with_packages(
    draft: Draft, resolved: ResolvedRequirements, sonames: Iterable[str]
) -> list[NvidiaLibrary]:
    """Pair each soname with the NVIDIA package that provides it, and drop the sonames that have none."""
    libraries = []
    for soname in sorted(sonames):
        if package := package_providing(draft, resolved, soname):
            libraries.append(NvidiaLibrary(soname, package))
    return libraries


def _most_widely_shipped_first(library: NvidiaLibrary) -> tuple[int, Version]:
    """Return a sort key that is lowest for the library that is in the most versions of its package.

    An upper bound such as `<14` sorts before `<13.1`, and after that an earlier lower bound sorts first.
    """
    lower, upper = _bounds_of(library.package.version_range(library.soname))
    return len(upper.release), lower


def unprovided_libraries(draft: Draft, resolved: ResolvedRequirements) -> set[str]:
    """Return the libraries that the wheel needs, directly or through its dependencies, but that nothing provides."""
    wheel = draft.wheel
    names = list(dict.fromkeys([*draft.external_libraries, *sorted(draft.unbundled)]))
    for name in names:  # the list grows during the loop
        for distribution, path in resolved.providers_of(name, NO_EXTRA):
            if elf := wheel.library(distribution, path):
                names += [needed for needed in elf.needed if needed not in names]
    not_in_wheel = set(names) - draft.file_names
    return {name for name in not_in_wheel if not resolved.providers_of(name) and not wheel.is_system(name)}


def package_providing(
    draft: Draft, resolved: ResolvedRequirements, soname: str, linked_with: Iterable[str] = ()
) -> NvidiaPackage | None:
    """Return the NVIDIA package that provides a library for the wheel's CUDA, or None if no package has it.

    Some sonames, such as libcurand.so.10, are the same in every CUDA. The other libraries that the same file
    links, `linked_with`, are then the best evidence of the CUDA major. Raise SettingsError if there is no evidence.
    """
    wheel = draft.wheel
    candidates = nvidia_packages_with(wheel, soname)
    if not candidates:
        return None
    if len(candidates) == 1:
        return candidates[0]
    evidence_best_first = (
        cuda_majors(linked_with),
        wheel.majors,
        {cuda.major for cuda in wheel.options.cuda},
        installed_cuda_majors(resolved.distributions).keys(),
        wheel.likely_cuda_majors,
    )
    for majors in evidence_best_first:
        for package in candidates:
            if package.cuda_major in majors:
                return package
    shared = join_names(str(package.cuda_major) for package in reversed(candidates))
    raise SettingsError(
        f"{wheel.inventory.path.name} needs {soname}, a name that CUDA {shared} share",
        fix="say which it was built with, as in --cuda 13.0",
    )


def version_range(draft: Draft, package: NvidiaPackage, sonames: Sequence[str] = ()) -> SpecifierSet:
    """Return the versions of an NVIDIA package that the wheel should require, to get these libraries.

    With --cuda, the range starts at the first release of that CUDA minor, so that it fits beside torch's pins.
    That does not apply to a package that was bundled, since the wheel worked beside any CUDA. Its lower bound is
    raised later, and only as far as the symbols in use need.
    """
    wheel = draft.wheel
    bounds = _bounds_of_versions_with(package, sonames)
    if not bounds:
        return SpecifierSet()
    lower, upper = bounds
    built_with = [cuda for cuda in wheel.options.cuda if cuda.major == package.cuda_major]
    if package.name in draft.lower_bounds:
        lower = max(lower, draft.lower_bounds[package.name] or lower)
    elif built_with and package.in_toolkit:
        oldest_cuda = min(built_with, key=lambda cuda: cuda.release)
        first = lowest_version(wheel.index, package.name, oldest_cuda)
        if first and lower < first < upper:
            lower = first
    # For a package that is numbered like CUDA itself, >=13.0 means the same as >=13.0.48.
    if lower.major == package.cuda_major and _is_numbered_like_cuda(package):
        lower = Version(f"{lower.major}.{lower.minor}")
    return SpecifierSet(f">={lower},<{upper}")


def _bounds_of_versions_with(
    package: NvidiaPackage, sonames: Sequence[str]
) -> tuple[Version, Version] | None:
    """Return the lower and upper bound of a package's versions that have these libraries, or None if unknown.

    If `sonames` is empty, the bounds cover the versions that have any library.
    """
    ranges = [_bounds_of(package.version_range(soname)) for soname in sonames or package.sonames]
    if not ranges:
        major = package.cuda_major
        if major and _is_numbered_like_cuda(package):
            return Version(f"{major}.0"), Version(f"{major + 1}")
        return None
    lowers, uppers = zip(*ranges, strict=True)
    if not sonames:
        return min(lowers), max(uppers)
    # If no version has all the libraries, as with cuDNN 8 and 9, take the range of the newest.
    lower = max(lowers)
    return lower, min(upper for upper in uppers if upper > lower)


def _bounds_of(versions: SpecifierSet) -> tuple[Version, Version]:
    """Return the two versions in a specifier of the form `>=lower,<upper`."""
    by_operator = {clause.operator: Version(clause.version) for clause in versions}
    return by_operator[">="], by_operator["<"]


def _is_numbered_like_cuda(package: NvidiaPackage) -> bool:
    """Return whether a package's major and minor version are those of the CUDA release that it belongs to."""
    return package.component.startswith(("cuda-", "nvjitlink", "nvfatbin", "nvvm", "nvtx"))
