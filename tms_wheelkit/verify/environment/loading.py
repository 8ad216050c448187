"""Run --load for an environment: install all of it, and load each package in a process of its own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from tms_wheelkit import process, progress
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import NO_EXTRA
from tms_wheelkit.analysis.target import main_modules
from tms_wheelkit.report.causes import BrokenImport
from tms_wheelkit.report.model import Skipped
from tms_wheelkit.report.text import counted
from tms_wheelkit.runtime.load import Installation, installed_as_copy, installed_together
from tms_wheelkit.verify.device_load import load_device_code
from tms_wheelkit.verify.environment.model import Environment, PackageAnalysis
from tms_wheelkit.verify.findings import CheckOutcome
from tms_wheelkit.verify.real_load import RealLoad, files_by_extra, load_installed_files, report_unchecked_sve


def load_environment(
    environment: Environment, packages: Mapping[str, PackageAnalysis], options: WheelOptions
) -> dict[str, RealLoad]:
    """Install the environment, load each of `packages` in it, and return the results by package name."""
    arch = environment.platform.arch
    progress.step(
        f"Installing {counted(len(environment.packages), 'package')} for {arch}, to load {len(packages):,}"
    )
    with _install(environment, options) as installation:
        load_one = partial(_load_package, installation)
        results = process.in_parallel(load_one, list(packages.values()), installation.jobs)
        loads = dict(zip(packages, results, strict=True))

    failing_modules: set[str] = set()
    for name, load in loads.items():
        if any(map(_is_own_failure, load.outcomes)):
            failing_modules.update(main_modules(packages[name].inventory))
    for name, load in loads.items():
        load.device = load_device_code(packages[name])
        load.outcomes = list(_outcomes_for_user(load.outcomes, failing_modules))
        if not environment.site_packages:  # an installed environment is for this machine's CPU
            load.outcomes += report_unchecked_sve(packages[name])
    return loads


def _install(environment: Environment, options: WheelOptions) -> AbstractContextManager[Installation]:
    """Return a temporary installation of the environment: its wheels unpacked, or its site-packages copied."""
    platform = environment.platform
    session = environment.installed_from or environment.session
    if not environment.site_packages:
        return installed_together(
            environment.resolution, platform, session, jobs=options.jobs, cpu=options.cpu
        )
    outside = []  # libraries that are installed outside site-packages
    for package in environment.packages.values():
        outside += [path for path in package.distribution.libraries if path.startswith("../")]
    return installed_as_copy(
        environment.site_packages, outside, platform, session, jobs=options.jobs, cpu=options.cpu
    )


def _load_package(installation: Installation, package: PackageAnalysis) -> RealLoad:
    """Import a package's modules and load its other binaries."""
    left_out = RealLoad()
    files = files_by_extra(package, left_out)[NO_EXTRA]
    installation = replace(
        installation, not_installed=package.resolved.base.problems, is_system=package.is_system
    )
    progress.step(f"Loading {package.inventory.name}")
    result = load_installed_files(package, installation, files, NO_EXTRA)
    result.outcomes += left_out.outcomes
    return result


def _is_own_failure(outcome: CheckOutcome) -> bool:
    """Return whether an outcome is an error that blames no other package's module.

    Only such an error may turn another package's failed import into a warning. Otherwise two packages that blame
    each other would both pass.
    """
    if isinstance(outcome, Skipped):
        return False
    return outcome.severity == "error" and not isinstance(outcome.cause, BrokenImport)


def _outcomes_for_user(outcomes: Iterable[CheckOutcome], failing_modules: set[str]) -> Iterator[CheckOutcome]:
    """Yield the findings and skipped checks of a package's load, without the notes that only its author needs.

    An error that comes from one of `failing_modules`, which have errors of their own, becomes a warning.
    """
    for outcome in outcomes:
        if isinstance(outcome, Skipped):
            yield outcome
            continue
        cause = outcome.cause
        if isinstance(cause, BrokenImport) and cause.module.partition(".")[0] in failing_modules:
            if outcome.severity == "error":
                yield replace(outcome, severity="warning")
        elif outcome.severity != "note":
            yield outcome
        elif outcome.check == "import-failed" and outcome.subject and "." not in outcome.subject:
            yield outcome  # the only note that matters to a user: a top-level package was not imported
