"""Run `verify -r` and `verify --venv`, which report the faults of every package, each with its fix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.report.model import Finding, Report, Skipped, merge_reports
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings, only_flags, refuse_flags, requested_arches
from tms_wheelkit.verify.environment.on_disk import read_environment
from tms_wheelkit.verify.environment.report import EnvironmentChecker
from tms_wheelkit.verify.environment.requirement_files import read_requirement_files
from tms_wheelkit.verify.environment.requirement_lines import RequirementLine, check_marker, wheel_line
from tms_wheelkit.verify.environment.requirement_set import RequirementSet
from tms_wheelkit.verify.environment.resolved import check_locks, resolved_environment
from tms_wheelkit.verify.findings import CheckOutcome, error
from tms_wheelkit.verify.inputs import parse_as_requirement, wheels_in
from tms_wheelkit.verify.published import with_arch_of_machine

_ONLY_FOR_WHEELS = "is for wheels, and not for -r or --venv"


def verify_environment(arguments: Sequence[str | Path], settings: Settings) -> Report:
    """Check the packages that -r or --venv names. `arguments` are wheels and requirements to add to -r."""
    if settings.baseline:
        raise SettingsError(f"--baseline {_ONLY_FOR_WHEELS}", fix="leave it out")
    refuse_flags(settings, "plat max-size prioritized-text deep", _ONLY_FOR_WHEELS)
    if not settings.load:
        refuse_flags(settings, "cpu", "matters to -r and --venv only with --load")
    if not settings.venv:
        return _verify_requirements(arguments, settings)
    refuse_flags(settings, "machine extra group", "is not for --venv")
    if arguments or settings.requirement:
        raise SettingsError(
            "--venv checks only what is installed", fix="verify the rest in a call of its own"
        )
    return _verify_venv(settings.venv, settings)


def _verify_requirements(arguments: Sequence[str | Path], settings: Settings) -> Report:
    """Resolve the files of -r for each target architecture and Python, and check what would be installed."""
    wanted = read_requirement_files(settings.requirement, settings.extra, settings.group)
    has_locked_packages = any(lock.content.packages for lock in wanted.locks)
    if not (wanted.lines or arguments or has_locked_packages):
        message = f"{join_names(map(str, settings.requirement))} has no requirement that can be checked"
        if wanted.unchecked:
            message += f": {wanted.unchecked[0].place}: {wanted.unchecked[0].reason}"
        raise InputError(message, fix="name a requirements file")
    wanted.lines += lines_from_arguments(arguments, settings)

    options = WheelOptions.of(settings)
    glibc = options.machine.glibc if options.machine else None
    arches = requested_arches(settings) or [host_arch()]
    pythons = settings.python or [PythonVersion.running()]
    platforms = [Platform(arch, python, glibc) for arch, python in product(arches, pythons)]
    reports = []
    with open_session(settings, wanted.project_dir, wanted.indexes) as session:
        wanted.note_unfollowed(settings, session.index.sources)
        for platform in platforms:
            wanted_here = wanted.for_platform(platform)
            target = {"arch": platform.arch, "python": str(platform.python)}
            target_session = session.for_target(target).with_overrides(wanted_here.replaced)
            environment = resolved_environment(wanted_here, platform, target_session, options)
            checker = EnvironmentChecker(
                environment, options, target_session, is_one_of_several=len(platforms) > 1
            )
            file_outcomes = list(report_unchecked_lines(wanted_here))
            file_outcomes += dict.fromkeys(check_locks(wanted_here, environment))
            reports.append(checker.report(file_outcomes))
    return merge_reports("verify", reports)


def _verify_venv(prefix: Path, settings: Settings) -> Report:
    """Check the packages that are installed in the environment at `prefix`."""
    with open_session(settings) as session:
        arches = requested_arches(settings) or [host_arch()]
        environment, outcomes = read_environment(prefix, session, default_arch=arches[0])
        platform = environment.platform
        flags = only_flags(with_arch_of_machine(settings))
        names_other_arch = flags.arch and platform.arch not in flags.arch
        names_other_python = flags.python and platform.python not in flags.python
        if names_other_arch or names_other_python:
            raise SettingsError(
                f"{prefix} is for {platform.arch} and Python {platform.python}",
                fix="to check it for another machine, give its pip freeze to -r",
            )
        return EnvironmentChecker(environment, WheelOptions.of(settings), session).report(outcomes)


def report_unchecked_lines(wanted: RequirementSet) -> Iterator[CheckOutcome]:
    """Yield an error for each line that pip would refuse, and a skipped check for each other unchecked line."""
    for line in wanted.unchecked:
        if line.is_invalid:
            yield error_at(line.place, "metadata-invalid", line.reason, fix="correct that line")
        else:
            reason = f"{line.place} was not checked: {line.reason}"
            yield Skipped(check="dependency-unavailable", reason=reason)


def error_at(place: str, check: str, message: str, *, fix: str) -> Finding:
    """Return an error at a place, which is either `file:line` or a text such as "the command line"."""
    file, _, number = place.rpartition(":")
    if not number.isdecimal():
        return error(check, place, message, fix=fix)
    return replace(error(check, file, message, fix=fix), line=int(number))


def lines_from_arguments(arguments: Sequence[str | Path], settings: Settings) -> Iterator[RequirementLine]:
    """Yield a requirement line for each requirement, and each project's wheels, on the command line.

    Several wheels of one project make one line, so that the resolver picks the one that fits the target.
    """
    wheel_lines: dict[str, RequirementLine] = {}
    for argument in arguments:
        requirement = parse_as_requirement(argument, settings)
        if requirement:
            try:
                check_marker(requirement.marker)
            except ValueError as problem:
                raise InputError(f"{argument}: {problem}", fix="correct the marker") from None
            yield RequirementLine("the command line", requirement, requirement.marker)
            continue
        for path in wheels_in(Path(argument)):
            line = _local_wheel_line(path)
            name = line.requirement.name
            if name in wheel_lines:
                first = wheel_lines[name]
                line = RequirementLine(first.place, Requirement(name), files=first.files + line.files)
            wheel_lines[name] = line
    yield from wheel_lines.values()


def _local_wheel_line(path: Path) -> RequirementLine:
    """Return the requirement line that installs a wheel on the disk."""
    try:
        line = wheel_line(str(path), path.absolute().as_uri())
    except InvalidWheelFilename:
        raise InputError(f"{path} is no wheel", fix="give a requirements file with -r") from None
    if not path.is_file():
        raise InputError(f"{path} does not exist", fix="check the path")
    return line
