"""Which of NVIDIA's packages a wheel needs, and in which versions."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.cuda.catalogue import Package
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.providers.toolkit import lowest_version
from tms_wheelkit.repair.draft import Draft
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.checks.bundling import packages_with
from tms_wheelkit.verify.checks.dependencies import supplied_majors
from tms_wheelkit.verify.subject import Subject, cuda_majors
from tms_wheelkit.verify.supply import Supply

_VERSIONED_RUNTIME = re.compile(r"lib(?:cudart|nvrtc|nvJitLink)\b.*\.so\.(1[2-9])\.(\d+)")


class Need(NamedTuple):
    soname: str
    package: Package


def nvidia_needs(draft: Draft, supply: Supply) -> list[Need]:
    """What its files link, and what was unbundled: that may be opened at run time."""
    users = {name: [each.elf.needed for each in libraries] for name, libraries in draft.outside_needs.items()}
    users |= {name: [()] for name in draft.unbundled - users.keys() if not draft.subject.is_excluded(name)}
    needs = (
        Need(soname, package)
        for soname in sorted(users)
        for linked in users[soname]
        if (package := package_for(draft, supply, soname, linked))
    )
    return sorted(dict.fromkeys(needs), key=lambda need: (need.package.cuda_major or 0, need.package.name))


def package_for(draft: Draft, supply: Supply, soname: str, linked_beside: Iterable[str]) -> Package | None:
    """Some sonames, such as libcurand.so.10, are the same in every CUDA; their neighbours then tell."""
    subject = draft.subject
    candidates = packages_with(subject, soname)
    if len(candidates) < 2:
        return next(iter(candidates), None)
    for majors in (
        cuda_majors(linked_beside),
        subject.majors,
        {cuda.major for cuda in subject.settings.cuda},
        supplied_majors(supply.providers).keys(),
        subject.likely_majors,
    ):
        if fitting := [package for package in candidates if package.cuda_major in majors]:
            return fitting[0]
    choices = some(str(package.cuda_major) for package in reversed(candidates))
    raise SettingsError(
        f"{subject.inventory.path.name} needs {soname}, a name that CUDA {choices} share",
        fix="say which it was built with, as in --cuda 13.0",
    )


def version_range(draft: Draft, package: Package, sonames: Sequence[str]) -> SpecifierSet:
    """From the first release of the toolkit minor that was built with, so that it installs beside torch's pins."""
    subject = draft.subject
    clauses = [
        clause for soname in sonames or package.sonames[:1] for clause in package.version_range(soname)
    ]
    floors = [Version(clause.version) for clause in clauses if clause.operator == ">="]
    caps = [Version(clause.version) for clause in clauses if clause.operator == "<"]
    built_with = [cuda for cuda in _toolkits(subject) if cuda.major == package.cuda_major]
    if built_with and package.in_toolkit:
        cuda = min(built_with, key=lambda cuda: cuda.release)
        floors += filter(None, [lowest_version(subject.index, package.name, cuda)])
    if not floors:
        return SpecifierSet(",".join(map(str, clauses)))
    floor = max(floors)
    # Where a package is numbered as the toolkit is, 13.0 says the same as 13.0.48.
    lowest = (
        f"{floor.major}.{floor.minor}"
        if floor.major == package.cuda_major and _follows_toolkit(package)
        else floor
    )
    return SpecifierSet(f">={lowest}" + (f",<{min(caps)}" if caps else ""))


def _toolkits(subject: Subject) -> list[CudaVersion]:
    """Those that the user names, or else those that a bundled runtime has in its file name."""
    names = (_VERSIONED_RUNTIME.match(file.name) for file in subject.own)
    return list(subject.settings.cuda) or [CudaVersion(int(name[1]), int(name[2])) for name in names if name]


def _follows_toolkit(package: Package) -> bool:
    return package.component.startswith(("cuda-", "nvjitlink", "nvfatbin", "nvvm", "nvtx"))
