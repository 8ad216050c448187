"""Run --load for a wheel: install it, import its modules and load its other files, on a model of the target."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tms_wheelkit import cache, progress
from tms_wheelkit.analysis.requirements import NO_EXTRA
from tms_wheelkit.analysis.target import admitted_pythons
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.store import CacheEntry
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.report.causes import LacksGpuCode, LacksSymbols, LoadFault
from tms_wheelkit.report.model import Finding, Skipped, record_to_dict
from tms_wheelkit.report.text import counted
from tms_wheelkit.runtime.host import host_has_sve
from tms_wheelkit.runtime.load import Installation, choose_python_and_requirements, installed
from tms_wheelkit.runtime.python import NoInterpreter, check_interpreter
from tms_wheelkit.session import Session
from tms_wheelkit.settings.values import non_baseline_cpu
from tms_wheelkit.verify.device_load import DeviceLoad, load_device_code
from tms_wheelkit.verify.findings import CheckOutcome, error
from tms_wheelkit.verify.load_trial import LoadTrial
from tms_wheelkit.wheel.inventory import Inventory


@dataclass
class RealLoad:
    """The result of loading one wheel with the target's real loader. Files are given by their member names."""

    loaded: list[str] = field(default_factory=list)
    proved: list[str] = field(default_factory=list)  # the files that load with no help from an earlier step
    outcomes: list[CheckOutcome] = field(default_factory=list)
    device: DeviceLoad = field(default_factory=DeviceLoad)

    def merge_with_static(self, wheel: WheelAnalysis, static: Sequence[CheckOutcome]) -> list[CheckOutcome]:
        """Return the static checks' outcomes without those that the load disproved, followed by the load's own."""
        kept = [each for each in static if isinstance(each, Skipped) or not self._disproves(wheel, each)]
        return [*kept, *self.outcomes, *self.device.outcomes]

    def _disproves(self, wheel: WheelAnalysis, found: Finding) -> bool:
        """Return whether the real loader or GPU driver has overruled a finding of the static checks."""
        if isinstance(found.cause, LacksGpuCode):
            return (found.file, found.cause.sm) in self.device.answered
        if not isinstance(found.cause, LoadFault) or found.file not in self.proved:
            return False
        # Code that opens a library may bind lazily, and then a missing function fails only when it is called.
        if isinstance(found.cause, LacksSymbols):
            file = next(file for file in wheel.own if file.label == found.file)
            return is_extension_module(file.path, wheel.own[file]) and not wheel.hints.binds_lazily
        return True


def load_for_real(wheel: WheelAnalysis) -> RealLoad:
    """Load a wheel's device code on this machine's GPUs, then install the wheel and load all its files."""
    result = RealLoad(device=load_device_code(wheel))
    obstacle = _why_not_loadable(wheel)
    if obstacle:
        result.outcomes.append(obstacle)
        return result
    for extra, files in files_by_extra(wheel, result).items():
        part = _load_unless_cached(wheel, extra, files)
        result.loaded += part.loaded
        result.proved += part.proved
        result.outcomes += part.outcomes
    result.outcomes += report_unchecked_sve(wheel)
    return result


def report_unchecked_sve(wheel: WheelAnalysis) -> Iterator[Skipped]:
    """Yield a notice if a wheel's binaries are loaded on this machine's own CPU, and that has SVE."""
    arch = wheel.platform.arch
    is_for_every_cpu = not non_baseline_cpu(wheel.options.cpu, arch)
    if wheel.own and is_for_every_cpu and arch == host_arch() and host_has_sve():
        reason = "this CPU has SVE, so the load does not show that the code runs on one without it"
        yield Skipped(check="import-failed", reason=reason)


def _load_unless_cached(wheel: WheelAnalysis, extra: str, files: list[InstalledFile]) -> RealLoad:
    """Load these files with one extra installed, or return the cached result if the same load has passed before."""
    platform = _platform_to_load_on(wheel, extra)
    options = wheel.options
    inputs = ([file.path for file in files], options.cpu, options.exclude, options.is_build)
    entry = cached_load_result(wheel.inventory, platform, wheel.session, [extra] if extra else [], inputs)
    cached = entry.read() if entry else None
    if cached:
        progress.step(f"The same files passed on {platform.arch} before, with the same requirements")
        loaded, proved, records = cached
        outcomes = [Finding(**record) if "fix" in record else Skipped(**record) for record in records]
        return RealLoad(loaded, proved, outcomes)

    result = _install_and_load(wheel, platform, extra, files)
    has_passed = all(isinstance(each, Skipped) or each.severity == "note" for each in result.outcomes)
    if entry and has_passed:
        entry.write([result.loaded, result.proved, [record_to_dict(each) for each in result.outcomes]])
    return result


def load_installed_files(
    wheel: WheelAnalysis, site: Installation, files: Sequence[InstalledFile], extra: str
) -> RealLoad:
    """Import the packages of a wheel that is installed in `site`, and load these files of it."""
    trial = LoadTrial(wheel, site, files, extra)
    outcomes = trial.run()
    loaded = [file.label for file in files if file in trial.loaded] if wheel.own else trial.imported
    return RealLoad(
        loaded=list(dict.fromkeys(loaded)),
        proved=[file.label for file in files if file in trial.proved],
        outcomes=outcomes,
    )


def _install_and_load(
    wheel: WheelAnalysis, platform: Platform, extra: str, files: list[InstalledFile]
) -> RealLoad:
    """Install the wheel with one extra into a fresh environment, and load these files there."""
    what = counted(len(files), "file") if files else "it"
    if extra:
        what += f" with extra {extra}"
    progress.step(f"Installing the wheel and loading {what} on {platform.arch}")

    from_requirements = set()
    for file in files:
        for step in wheel.load(file).steps:
            if step.file not in wheel.own and not wheel.is_system(step.name):
                from_requirements.add(step.name)
    with installed(
        wheel.inventory.path,
        platform,
        wheel.session,
        extras=[extra] if extra else [],
        jobs=wheel.options.jobs,
        cpu=wheel.options.cpu,
        linked=from_requirements,
        is_system=wheel.is_system,
    ) as site:
        result = load_installed_files(wheel, site, files, extra)
    for problem in site.not_installed:
        reason = f"loaded without `{problem.requirement}`: {problem.detail}"
        result.outcomes.append(Skipped(check="load-failed", reason=reason))
    return result


def cached_load_result(
    wheel: Inventory, platform: Platform, session: Session, extras: Collection[str], inputs: object
) -> CacheEntry | None:
    """Return the cache entry for the result of loading a wheel, or None if the load runs without the emulator.

    Under the emulator, importing torch is slow, and this machine's libraries cannot change the result.
    `inputs` is whatever decides the result, besides the files that are installed.
    """
    target, chosen = choose_python_and_requirements(wheel.path, platform, session, extras)
    if not target.system:
        return None
    required_wheels = [session.index.file_of(package) for package in chosen.installed]
    key = (
        (wheel.path.name, sorted(extras), inputs),
        [(member.name, member.sha256) for member in wheel.members],
        (target.root.name, target.glibc),
        sorted((file.filename, session.index.content_hash(file)) for file in required_wheels),
        chosen.problems,
    )
    return CacheEntry(cache.section("hints"), ["."], *key)


def _platform_to_load_on(wheel: WheelAnalysis, extra: str) -> Platform:
    """Return the platform for the load: the wheel's own, but for abi3 modules with the oldest Python that works.

    The oldest Python has the fewest functions, so it is the hardest test.
    """
    is_abi3 = any(tag.abi == "abi3" for tag in wheel.inventory.tags)
    has_module = any(is_extension_module(file.path, elf) for file, elf in wheel.own.items())
    if wheel.options.python or not (is_abi3 and has_module):
        return wheel.platform

    def count_problems(platform: Platform) -> int:
        """Return how many problems the resolver has with the wheel's requirements on a platform."""
        return len(resolve(wheel.index, wheel.resolved.requires, platform, extras=[extra]).problems)

    for python in admitted_pythons(wheel.inventory):
        if python.minor < wheel.platform.python.minor:
            older = replace(wheel.platform, python=python)
            if count_problems(older) <= count_problems(wheel.platform):
                return older
    return wheel.platform


def _why_not_loadable(wheel: WheelAnalysis) -> CheckOutcome | None:
    """Return why the wheel cannot be installed and imported at all, or None if it can.

    The result is an error if `verify --load` cannot run the target's Python. Otherwise it is a skipped check:
    another check reports a fault of the wheel itself.
    """
    inventory = wheel.inventory
    reason: str | None
    if any(defect.fatal and not defect.fixed_by_rewrite for defect in inventory.defects):
        reason = "a damaged wheel is not installed"
    elif not any(
        tag.platform == "any" or tag.platform.endswith(wheel.platform.arch) for tag in inventory.tags
    ):
        reason = "no installer takes a wheel with this tag"
    elif any(problem.kind == "conflict" for problem in wheel.resolved.base.problems):
        reason = "its requirements cannot be installed together"
    else:
        reason = why_target_cannot_run(wheel.platform, wheel.session)
        if reason and not wheel.options.is_build:
            return not_loaded_error(reason)
    return Skipped(check="load-failed", reason=reason) if reason else None


def why_target_cannot_run(platform: Platform, session: Session) -> str | None:
    """Return why this machine cannot run the target's Python, or None if it can."""
    if sys.platform != "linux":
        return "the real loader runs only on a Linux machine"
    try:
        check_interpreter(platform.arch, platform.python, session)
    except NoInterpreter as failure:
        return failure.message
    return None


def not_loaded_error(reason: str) -> Finding:
    """Return the error for a --load that was asked for but cannot run."""
    return error("load-failed", None, f"nothing was loaded, since {reason}", fix="leave --load out")


def files_by_extra(wheel: WheelAnalysis, result: RealLoad) -> dict[str, list[InstalledFile]]:
    """Group a wheel's binaries by the first extra that installs all that they need.

    Files that need a library of --exclude are left out, with a notice added to `result`.
    """
    groups: dict[str, list[InstalledFile]] = {}
    for file in wheel.own:
        excluded = [
            step.name for step in wheel.load(file).steps if not step.file and wheel.is_excluded(step.name)
        ]
        if excluded:
            reason = f"files that need {excluded[0]}, which users bring, were not loaded"
            result.outcomes.append(Skipped(check="load-failed", reason=reason))
        else:
            groups.setdefault(wheel.extra_for(file), []).append(file)
    return groups or {NO_EXTRA: []}
