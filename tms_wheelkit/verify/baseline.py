"""Compare a release with the one before (--baseline), and report what it has lost, raised and gained."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit.analysis.cuda_use import (
    admitted_torches,
    binaries_use_cuda,
    is_cuda_library,
    python_uses_cuda,
)
from tms_wheelkit.analysis.device_code import device_libraries
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import (
    format_requirement,
    is_cuda_requirement,
    requirement_name,
)
from tms_wheelkit.analysis.target import admitted_pythons, arch_of, host_binaries, platform_tags, python_of
from tms_wheelkit.analysis.wheel_files import linked_cuda_majors
from tms_wheelkit.cuda.coverage import toolkit_of_isa
from tms_wheelkit.cuda.gpus import current_sm_number, describe_gpu, known_gpus
from tms_wheelkit.cuda.torch import TORCH, allows_torch_version, minor_in_label, torch_abi
from tms_wheelkit.cuda.versions import LOWEST_DRIVER
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import is_pinned, marker_applies
from tms_wheelkit.platforms import ARCHES, Arch, Glibc, PythonVersion, known_pythons, promised_glibc
from tms_wheelkit.report.model import Difference, Finding, Report, Severity, Skipped
from tms_wheelkit.report.text import human_size, join_names
from tms_wheelkit.settings.keys import Settings, only_flags
from tms_wheelkit.verify.findings import dotted, finding
from tms_wheelkit.verify.inputs import parse_as_requirement, wheels_in
from tms_wheelkit.verify.published import (
    announce_download,
    describe_filter,
    find_release,
    passes_filter,
    read_published,
)
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel

_CHECK = "release-regression"
# A wheel's growth gets a warning when it exceeds both of these.
_GROWTH_FACTOR = 1.2
_GROWTH_BYTES = 1 << 20
_LARGE_REQUIREMENT = 50 << 20
_FILES_SHOWN = 5
_RUNNABLE = ("native", "jit")
# The parts of a file's name that change from one release or Python to the next.
_VARYING_PARTS = re.compile(
    r"(?<=\.cpython-)3\d+t?|(?<=[.-])[0-9a-f]{8}(?=[.-])|(?<=\.so\.)[\d.]+$|(?<=-)[^-/]+(?=\.d\w+(-info)?/)"
)
_IF_MEANT = f"if that is meant, say so in the release notes and pass --ignore {_CHECK}:"
ComparisonResult = Finding | Difference


class _GpuSupport(NamedTuple):
    """How a wheel supports one GPU."""

    kind: str
    driver: tuple[int, ...]  # the CUDA release that a driver needs for the PTX; empty if no PTX is used


_NO_DEVICE_CODE = _GpuSupport("no device code", ())


@dataclass(frozen=True, kw_only=True)
class ComparedWheel:
    """The facts about a wheel that are compared between releases."""

    label: str
    name: str
    version: Version
    arches: tuple[Arch, ...]
    pythons: tuple[PythonVersion, ...]
    glibc: Glibc | None
    holds_cuda: bool
    python_uses_cuda: bool
    # The specifier of the admitted releases: empty for all, None if the wheel needs no torch.
    torch: str | None
    majors: frozenset[int]  # of CUDA
    gpus: Mapping[int, _GpuSupport]
    size: int
    file_sizes: Mapping[str, int]  # compressed, by name with * for the parts that vary
    requires: tuple[Requirement, ...]
    python: PythonVersion  # the one for which markers are evaluated
    extras: frozenset[str]
    requires_python: str | None

    @classmethod
    def of(cls, inventory: Inventory, label: str) -> "ComparedWheel":
        """Collect the facts from a wheel's inventory."""
        arch = arch_of(inventory)
        arches: tuple[Arch, ...] = ()
        if arch:
            arches = (arch,)
        elif platform_tags(inventory) == ["any"]:
            arches = ARCHES

        file_sizes: dict[str, int] = {}
        for member in inventory.members:
            name = _VARYING_PARTS.sub("*", member.name)
            file_sizes[name] = file_sizes.get(name, 0) + member.compressed_size

        platform = Platform(arch or "x86_64", python_of(inventory))
        in_force = [each for each in inventory.metadata.requires if marker_applies(each, platform)]
        abi = None if inventory.name == TORCH else torch_abi(elf for _, elf in host_binaries(inventory))
        hints = PythonHints(inventory)
        return cls(
            label=label,
            name=inventory.name,
            version=inventory.version,
            arches=arches,
            pythons=tuple(admitted_pythons(inventory)),
            glibc=promised_glibc(platform_tags(inventory)),
            holds_cuda=binaries_use_cuda(inventory),
            python_uses_cuda=python_uses_cuda(hints) or any(map(is_cuda_library, hints.library_names)),
            torch=admitted_torches(inventory.version, in_force, abi),
            majors=frozenset(linked_cuda_majors(inventory)),
            gpus=_gpu_support(inventory),
            size=inventory.size,
            file_sizes=file_sizes,
            requires=inventory.metadata.requires,
            python=platform.python,
            extras=frozenset(map(canonicalize_name, inventory.metadata.extras)),
            requires_python=inventory.metadata.requires_python,
        )

    @property
    def public_version(self) -> Version:
        """The version without its local label."""
        return Version(self.version.public)

    @property
    def oldest_driver(self) -> tuple[int] | None:
        """The oldest branch of NVIDIA's driver that the wheel's CUDA runs on, if that is known."""
        major = min(self.majors, default=0)
        return (LOWEST_DRIVER[major],) if major in LOWEST_DRIVER else None

    def admits_torch(self, minor: str) -> bool:
        """Return whether the wheel admits some release of a torch minor version, even a nightly or local one."""
        is_pinned_to_it = re.search(rf"=={re.escape(minor)}\b", self.torch or "")
        return bool(is_pinned_to_it) or allows_torch_version(
            [Requirement(f"{TORCH}{self.torch or ''}")], minor
        )

    def requirements_on(self, platform: Platform) -> dict[str, Requirement]:
        """Return the requirements that apply on a platform, by name and without their markers."""
        in_force = [each for each in self.requires if marker_applies(each, platform)]
        return {requirement_name(each): Requirement(str(each).partition(";")[0]) for each in in_force}


def _gpu_support(inventory: Inventory) -> dict[int, _GpuSupport]:
    """Return a wheel's support for each known GPU, or nothing if it has no device code."""
    libraries = device_libraries(inventory)
    if not libraries:
        return {}
    support = {}
    for sm in known_gpus():
        coverage = libraries.coverage(sm)
        driver = toolkit_of_isa(coverage.ptx_isa).release if coverage.ptx_isa else ()
        support[sm] = _GpuSupport(coverage.support, driver)
    return support


def compare_with_baseline(new: Sequence[ComparedWheel], settings: Settings, index: Index) -> Report:
    """Compare each project's new wheels with its wheels in --baseline, and report differences and regressions."""
    old: list[ComparedWheel] = []
    for argument in settings.baseline:
        old += _read_baseline(argument, new, settings, index)
    names = dict.fromkeys(wheel.name for wheel in new)
    target = describe_filter(settings)
    # With --arch or --python, this may be the first release for that target.
    if not target and not any(wheel.name in names for wheel in old):
        raise InputError(
            f"--baseline has no wheel of {join_names(names)}", fix="name the project's previous release"
        )

    results: list[ComparisonResult] = []
    skipped = []
    for name in names:
        old_wheels = [wheel for wheel in old if wheel.name == name]
        new_wheels = [wheel for wheel in new if wheel.name == name]
        if old_wheels:
            previous = _previous_release(old_wheels, new_wheels)
            results += _ReleaseComparison(previous, new_wheels, settings, index).compare()
        else:
            reason = f"--baseline has no wheel of {name}"
            if target:
                reason += f" for {target}"
            skipped.append(Skipped(check=_CHECK, reason=reason))
    results = list(dict.fromkeys(results))
    return Report(
        command="verify",
        findings=tuple(each for each in results if isinstance(each, Finding)),
        differences=tuple(each for each in results if isinstance(each, Difference)),
        skipped=tuple(skipped),
    )


def _previous_release(old: Sequence[ComparedWheel], new: Sequence[ComparedWheel]) -> list[ComparedWheel]:
    """Return the old wheels of the last version before the new one or, if none is older, of the newest version.

    The baseline may be a directory of many releases, which can include the new one.
    """
    new_version = min(wheel.public_version for wheel in new)
    versions = [wheel.public_version for wheel in old]
    earlier = [version for version in versions if version < new_version]
    previous = max(earlier or versions)
    return [wheel for wheel in old if wheel.public_version == previous]


def _read_baseline(
    argument: str, new: Sequence[ComparedWheel], settings: Settings, index: Index
) -> Iterator[ComparedWheel]:
    """Read the wheels that one --baseline argument names. A range means the last release before the new one."""
    requirement = parse_as_requirement(argument, settings)
    if not requirement:
        for path in wheels_in(Path(argument)):
            if passes_filter(path.name, settings):
                yield ComparedWheel.of(read_wheel(path, jobs=settings.jobs, hash_file=False), str(path))
        return

    new_versions = [wheel.version for wheel in new if wheel.name == requirement_name(requirement)]
    if new_versions and not is_pinned(requirement.specifier):
        # The new release may be published already. `<` will not do, since <2.0.post1 would also rule out 2.0.
        version = min(new_versions).public
        requirement.specifier &= f"<={version},!={version}"
    try:
        release = find_release(requirement, Settings(), index)
    except InputError as error:
        raise InputError(
            f"--baseline: {error.message}", fix=f"{error.fix}; for a first release, leave --baseline out"
        ) from None
    files = [file for file in release.glibc_wheels if passes_filter(file.filename, settings)]
    announce_download(files, index, "of the baseline")
    for file in files:
        yield ComparedWheel.of(read_published(file, index, settings.jobs), file.filename)


def _torch_minors(wheels: Sequence[ComparedWheel]) -> set[str]:
    """Return the torch minor versions to compare: from one before the wheels' lowest bound, up to their highest."""
    specifiers = " ".join(wheel.torch or "" for wheel in wheels)
    minors_by_major: dict[str, list[int]] = {}
    for major, minor in re.findall(r"[<=>](\d{1,2})\.(\d{1,2})", specifiers):
        minors_by_major.setdefault(major, []).append(int(minor))
    versions: set[str] = set()
    for major, minors in minors_by_major.items():
        first = max(min(minors) - 1, 0)
        versions.update(f"{major}.{minor}" for minor in range(first, max(minors) + 1))
    return versions


def _successors(old: ComparedWheel, new: Sequence[ComparedWheel]) -> list[ComparedWheel]:
    """Return the new wheels that an old wheel's users get now: for its Python, closest in CUDA and local version."""
    candidates = [wheel for wheel in new if set(wheel.pythons) & set(old.pythons)]
    likeness = {
        wheel.label: (wheel.majors == old.majors, wheel.version.local == old.version.local)
        for wheel in candidates
    }
    return [wheel for wheel in candidates if likeness[wheel.label] == max(likeness.values())]


def _has_lost_cuda(old: ComparedWheel, new: ComparedWheel) -> bool:
    """Return whether an old wheel without device code used CUDA, and the new wheel no longer does."""
    if old.gpus or new.holds_cuda:
        return False
    if old.holds_cuda:
        # Python code makes up for the binaries only if it is new.
        return old.python_uses_cuda or not new.python_uses_cuda
    return old.python_uses_cuda and not new.python_uses_cuda


class _ReleaseComparison:
    """Compares two releases of one project."""

    def __init__(
        self, old: Sequence[ComparedWheel], new: Sequence[ComparedWheel], settings: Settings, index: Index
    ) -> None:
        self._old = old
        self._new = new
        self._index = index
        self._flags = only_flags(settings)
        self._options = WheelOptions.of(settings)
        self._baseline = f"{old[0].name} {old[0].version.public}"

    def compare(self) -> Iterator[ComparisonResult]:
        """Yield every difference between the releases, and a finding for each regression."""
        for arch in self._flags.arch or ARCHES:
            old = [wheel for wheel in self._old if arch in wheel.arches]
            new = [wheel for wheel in self._new if arch in wheel.arches]
            if old and new:
                yield from self._compare_pythons(arch, old, new)
                yield from self._compare_torches(arch, old, new)
                yield from self._compare_wheels(arch, old, new)
            elif old or new:
                yield self._difference(arch, "wheels", str(len(old)), str(len(new)))
            if old and not new:
                message = f"{self._baseline} has {arch} wheels, and this release has none"
                yield self._regression("error", arch, message)

    def _difference(self, target: str, what: str, before: str, after: str) -> Difference:
        """Create a row for the table of differences."""
        return Difference(baseline=self._baseline, target=target, what=what, before=before, after=after)

    def _regression(
        self, severity: Severity, subject: str, message: str, wheel: ComparedWheel | None = None
    ) -> Finding:
        """Create the finding for a regression, whose fix says how to accept it."""
        found = finding(severity, _CHECK, None, message, subject=subject, fix=_IF_MEANT + subject)
        return replace(found, wheel=wheel.label if wheel else None)

    def _pythons_of(self, wheels: Sequence[ComparedWheel]) -> list[PythonVersion]:
        """Return the Pythons that these wheels are for, limited to those of --python if it was given."""
        pythons = {python for wheel in wheels for python in wheel.pythons}
        if self._flags.python:
            pythons &= set(self._flags.python)
        return sorted(pythons)

    def _compare_pythons(
        self, arch: Arch, old: Sequence[ComparedWheel], new: Sequence[ComparedWheel]
    ) -> Iterator[ComparisonResult]:
        """Compare the Python versions that the releases have wheels for."""
        before = self._pythons_of(old)
        after = self._pythons_of(new)
        if before != after:
            yield self._difference(arch, "Python", ", ".join(map(str, before)), ", ".join(map(str, after)))
        for python in before:
            if python not in after:
                severity: Severity = "error" if python in known_pythons() else "warning"
                message = (
                    f"{self._baseline} has an {arch} wheel for Python {python}, and this release has none"
                )
                yield self._regression(severity, str(python), message)

    def _compare_torches(
        self, arch: Arch, old: Sequence[ComparedWheel], new: Sequence[ComparedWheel]
    ) -> Iterator[ComparisonResult]:
        """Report each torch minor version that an old wheel admits, and no new wheel for the same Python does."""
        minors = _torch_minors([*old, *new])
        lost = set()
        for old_wheel in old:
            if old_wheel.torch is None:
                continue
            for python in self._pythons_of([old_wheel]):
                same_python = [wheel for wheel in new if python in wheel.pythons]
                same_cuda = [wheel for wheel in same_python if wheel.majors == old_wheel.majors]
                successors = same_cuda or same_python
                for minor in filter(old_wheel.admits_torch, minors):
                    if successors and not any(wheel.admits_torch(minor) for wheel in successors):
                        lost.add(minor)

        # A project with one build at a time moves on with torch, as its users expect.
        has_several_builds = len({wheel.torch for wheel in old}) > 1
        has_torch_label = any(minor_in_label(wheel.version) for wheel in old)
        severity: Severity = "error" if has_several_builds or has_torch_label else "warning"
        for minor in sorted(lost, key=Version):
            yield self._difference(arch, f"torch {minor}", "supported", "lost")
            message = f"{self._baseline} has an {arch} wheel for torch {minor} that nothing in this release replaces"
            yield self._regression(severity, f"torch{minor}", message)

    def _compare_wheels(
        self, arch: Arch, old: Sequence[ComparedWheel], new: Sequence[ComparedWheel]
    ) -> Iterator[ComparisonResult]:
        """Compare each old wheel with those that replace it. Compare sizes once per local version and CUDA major."""
        size_compared = set()
        for before in sorted(old, key=lambda wheel: wheel.pythons, reverse=True):
            target = f"{arch}, +{before.version.local}" if before.version.local else arch
            for after in _successors(before, new):
                yield from self._compare_gpus(arch, target, before, after)
                yield from self._compare_oldest_systems(target, before, after)
                yield from self._compare_requirements(arch, target, before, after)
                if (target, before.majors) not in size_compared:
                    size_compared.add((target, before.majors))
                    yield from self._compare_sizes(target, before, after)

    def _compare_gpus(
        self, arch: Arch, target: str, old: ComparedWheel, new: ComparedWheel
    ) -> Iterator[ComparisonResult]:
        """Compare two wheels' use of CUDA, and their support for each GPU that is named or sold with `arch`."""
        # A wheel with no device code has no GPU to lose, since its kernels are NVIDIA's or are made at run time.
        if _has_lost_cuda(old, new):
            yield self._difference(target, "CUDA", "used", "not used")
            message = f"the wheel neither links nor opens CUDA, as {self._baseline} did"
            yield self._regression("error", "cuda", message, new)

        named = {current_sm_number(gpu.sm) for gpu in self._options.gpu}
        numbers = [gpu.sm for gpu in known_gpus().values() if arch in gpu.hosts or gpu.sm in named]
        gpus_by_change: dict[tuple[str, str], list[str]] = {}
        for sm in numbers:
            before = old.gpus.get(sm, _NO_DEVICE_CODE)
            after = new.gpus.get(sm, _NO_DEVICE_CODE)
            if before.kind != after.kind:
                gpus_by_change.setdefault((before.kind, after.kind), []).append(f"sm_{sm}")
            if before.kind in _RUNNABLE and after.kind not in _RUNNABLE:
                message = f"the wheel does not run on {describe_gpu(sm)}, as {self._baseline} did"
                yield self._regression("error", f"sm_{sm}", message, new)
            elif before.kind == "native" and after.kind == "jit":
                message = f"{describe_gpu(sm)} gets only PTX, and had machine code in {self._baseline}"
                yield self._regression("warning", f"sm_{sm}", message, new)
            elif before.kind == after.kind == "jit" and after.driver > before.driver:
                message = (
                    f"the PTX for {describe_gpu(sm)} needs a driver for CUDA {dotted(after.driver)}, "
                    f"and needed {dotted(before.driver)} in {self._baseline}"
                )
                yield self._regression("warning", "driver", message, new)
        for (was, now), gpus in gpus_by_change.items():
            yield self._difference(target, ", ".join(gpus), was, now)

    def _compare_oldest_systems(
        self, target: str, old: ComparedWheel, new: ComparedWheel
    ) -> Iterator[ComparisonResult]:
        """Compare the oldest glibc and the oldest NVIDIA driver that two wheels work with."""
        versions: list[tuple[str, tuple[int, ...] | None, tuple[int, ...] | None]] = [
            ("glibc", old.glibc, new.glibc),
            ("driver", old.oldest_driver, new.oldest_driver),
        ]
        for what, before, after in versions:
            was = dotted(before) if before else "none"
            now = dotted(after) if after else "none"
            if before != after:
                yield self._difference(target, f"oldest {what}", was, now)
            if after and (not before or after > before):
                message = f"the wheel needs {what} {now} or later, where {self._baseline} needed {was}"
                yield self._regression("warning", what, message, new)

    def _compare_requirements(
        self, arch: Arch, target: str, old: ComparedWheel, new: ComparedWheel
    ) -> Iterator[ComparisonResult]:
        """Compare two wheels' Requires-Python, extras and requirements."""
        if old.requires_python != new.requires_python:
            yield self._difference(
                target, "Requires-Python", old.requires_python or "none", new.requires_python or "none"
            )
        for extra in sorted(old.extras - new.extras):
            yield self._difference(target, "extra", extra, "none")
            yield self._regression("warning", extra, f"the extra {extra} of {self._baseline} is gone", new)

        python = new.python if new.python in old.pythons else min(set(old.pythons) & set(new.pythons))
        platform = Platform(arch, python)
        before = old.requirements_on(platform)
        after = new.requirements_on(platform)
        for name in sorted({*before, *after}):
            was = format_requirement(before[name]) if name in before else "none"
            now = format_requirement(after[name]) if name in after else "none"
            if before.get(name) != after.get(name):
                yield self._difference(target, "requirement", was, now)
            if name not in before and self._is_large_download(after[name], platform):
                message = f"the wheel requires {now}, a large download that {self._baseline} did without"
                yield self._regression("warning", name, message, new)

    def _is_large_download(self, requirement: Requirement, platform: Platform) -> bool:
        """Return whether a requirement is a large download. If the index cannot tell, CUDA and torch count as large."""
        with suppress(NetworkError):
            file = self._index.best_wheel(requirement, platform)
            size = self._index.size(file) if file else None
            if file and size:
                return size >= _LARGE_REQUIREMENT or file.name == TOOLKIT
        return is_cuda_requirement(requirement) or requirement_name(requirement) == TORCH

    def _compare_sizes(
        self, target: str, old: ComparedWheel, new: ComparedWheel
    ) -> Iterator[ComparisonResult]:
        """Compare two wheels' sizes, list the files that changed most, and warn of much growth."""
        yield self._difference(target, "size", human_size(old.size), human_size(new.size))
        names = sorted({*old.file_sizes, *new.file_sizes})
        growth = {name: new.file_sizes.get(name, 0) - old.file_sizes.get(name, 0) for name in names}
        notable = [name for name in names if abs(growth[name]) * 100 > old.size]
        notable.sort(key=lambda name: -abs(growth[name]))
        for name in notable[:_FILES_SHOWN]:
            was = human_size(old.file_sizes[name]) if name in old.file_sizes else "none"
            now = human_size(new.file_sizes[name]) if name in new.file_sizes else "none"
            yield self._difference(target, name, was, now)
        if new.size > max(old.size * _GROWTH_FACTOR, old.size + _GROWTH_BYTES):
            grew_most = max(names, key=lambda name: growth[name])
            message = (
                f"the wheel has grown from {human_size(old.size)} in {self._baseline} to {human_size(new.size)}, "
                f"of which {human_size(growth[grew_most])} in {grew_most}"
            )
            yield self._regression("warning", "size", message, new)
