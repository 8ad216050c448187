"""Save each compiled wheel that was not delivered, and tell the user the commands that finish it."""

import glob
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.analysis.requirements import format_requirement
from tms_wheelkit.builder import plan
from tms_wheelkit.builder.job import Job, RawWheel
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.files import atomic_write, link_or_copy, remove_tree, sha256_of
from tms_wheelkit.repair.run import older_wheel_finding
from tms_wheelkit.repair.sbom import PURL_SUFFIX, package_url
from tms_wheelkit.report.model import Finding, Report, WheelSummary
from tms_wheelkit.settings.keys import KEYS, Settings
from tms_wheelkit.urls import redacted
from tms_wheelkit.verify.inputs import REJECTED
from tms_wheelkit.wheel.inventory import Inventory

# The build's settings that must be passed again to `repair` and `verify`, if that command takes them.
_SETTINGS_TO_REPEAT = (
    "link-mode",
    "exclude",
    "clear-execstack",
    "strip",
    "gpu",
    "cpu",
    "max-size",
    "deep",
    "ignore",
    "strict",
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
)


@dataclass(eq=False)
class UnfinishedWheel:
    """A compiled wheel on its way to the output directory."""

    jobs: tuple[Job, ...]  # several once it is merged
    raw: RawWheel
    inventory: Inventory | None = None  # of its latest form: stamped, merged or repaired
    covered: tuple[Job, ...] = ()  # the later jobs that it serves too, as an abi3 wheel does

    @property
    def path(self) -> Path:
        """The path of the wheel's latest form: as it was built, or as a later step rewrote it."""
        return self.inventory.path if self.inventory else self.raw.path

    def output_folder(self, settings: Settings) -> Path:
        """Return the directory for this wheel, which is a subdirectory if it was not merged or labelled as planned."""
        is_raw = len(self.jobs) == 1 if settings.merge_cuda else not self.inventory
        return plan.output_folder(self.jobs[0], settings, is_raw=is_raw)


@dataclass(frozen=True)
class _SavedWheel:
    """An unfinished wheel, and where it and its libraries were saved."""

    wheel: UnfinishedWheel
    path: Path
    lib_dirs: Sequence[Path]


def save_unfinished(wheels: Sequence[UnfinishedWheel], settings: Settings) -> tuple[Report, str]:
    """Save wheels in rejected/. Return a report on them, and advice to add to the error that stopped the build."""
    saved_wheels: list[_SavedWheel] = []
    advice = []
    for wheel in wheels:
        try:
            saved_wheels.append(_save(wheel, settings, taken=[saved.path for saved in saved_wheels]))
        except (OSError, WheelkitError) as error:
            advice.append(f"{wheel.path.name} could not be kept: {error}")
    if not saved_wheels:
        return Report(command="build"), "; ".join(advice)

    instructions = _how_to_finish(saved_wheels, settings)
    advice.append(f"what was compiled is kept in {', '.join(str(saved.path) for saved in saved_wheels)}")
    advice.append(instructions)
    findings: list[Finding] = []
    for saved in saved_wheels:
        findings += _findings(saved, instructions, settings)
    report = Report(command="build", wheels=tuple(map(_summary, saved_wheels)), findings=tuple(findings))
    return report, "; ".join(advice)


def _save(wheel: UnfinishedWheel, settings: Settings, taken: Sequence[Path]) -> _SavedWheel:
    """Save a wheel in the output directory's rejected/, or in the cache if that fails. No `taken` path is reused."""
    folder = wheel.output_folder(settings) / REJECTED
    if folder / wheel.path.name in taken:
        # The raw wheels of different targets can have the same tags.
        job = wheel.jobs[0]
        folder /= f"{job.arch}-{job.python.abi_tag}"
    try:
        return _save_in(folder, wheel)
    except OSError:
        # The output's disk may be what failed, and a hard link within the cache takes no room.
        return _save_in(Path(tempfile.mkdtemp(dir=cache.section(REJECTED))), wheel)


def _save_in(folder: Path, wheel: UnfinishedWheel) -> _SavedWheel:
    """Save a wheel in a directory, with those of its libraries that are in the cache, which may be cleaned."""
    path = folder / wheel.path.name
    with atomic_write(path) as partial:
        link_or_copy(wheel.path, partial)
    libraries = path.with_suffix(".libs")
    remove_tree(libraries)
    lib_dirs = []
    for number, lib_dir in enumerate(filter(Path.is_dir, wheel.raw.lib_dirs)):
        if lib_dir.parent.resolve().is_relative_to(cache.location().resolve()):
            copy = libraries / str(number)
            _copy_libraries(lib_dir, copy)
            lib_dirs.append(copy)
        else:
            lib_dirs.append(lib_dir)
    return _SavedWheel(wheel, path, [lib_dir for lib_dir in lib_dirs if lib_dir.is_dir()])


def _copy_libraries(lib_dir: Path, destination: Path) -> None:
    """Copy a directory's shared libraries. Links stay links, since repair knows a library by its real file."""
    for library in filter(Path.is_file, sorted(lib_dir.glob("*.so*"))):
        destination.mkdir(parents=True, exist_ok=True)
        file = destination / library.resolve().name
        if not file.exists():
            link_or_copy(library, file)
            if url := package_url(library.resolve()):
                Path(f"{file}{PURL_SUFFIX}").write_text(url, "utf-8")
        link = destination / library.name
        if not link.exists():
            link.symlink_to(file.name)


def _how_to_finish(saved_wheels: Sequence[_SavedWheel], settings: Settings) -> str:
    """Return the instructions for finishing the saved wheels, which end in one shell command."""
    # The wheels of one release go to one repair, so that they get the same Requires-Dist.
    releases: dict[tuple[Path, str, str | None, str | None], list[_SavedWheel]] = {}
    for saved in saved_wheels:
        wheel = saved.wheel
        cuda = ",".join(str(job.cuda) for job in wheel.jobs)
        key = (wheel.output_folder(settings), cuda, settings.plat or wheel.raw.plat, wheel.jobs[0].torch)
        releases.setdefault(key, []).append(saved)
    commands = []
    for (folder, cuda, plat, _), release in releases.items():
        commands.append(_repair_command(release, folder, cuda, plat, settings))
        commands.append(_verify_command(release, folder, plat, settings))
    return "; ".join([*_manual_steps(saved_wheels, settings), f"to finish, run: {' && '.join(commands)}"])


def _repair_command(
    release: Sequence[_SavedWheel], folder: Path, cuda: str, plat: str | None, settings: Settings
) -> str:
    """Return the shell command that repairs a release's saved wheels into `folder`."""
    command = ["tms-wheelkit", "repair"]
    command += [str(saved.path) for saved in release]
    command += ["--cuda", cuda, "-o", str(folder)]
    if plat:
        command += ["--plat", plat]
    lib_dirs: list[Path] = []
    for saved in release:
        lib_dirs += saved.lib_dirs
    for lib_dir in dict.fromkeys(lib_dirs):
        command += ["--lib-dir", str(lib_dir)]
    command += _repeated_flags("repair", release[0].wheel.jobs[0], settings)
    return shlex.join(command)


def _verify_command(
    release: Sequence[_SavedWheel], folder: Path, plat: str | None, settings: Settings
) -> str:
    """Return the shell command that verifies and loads a release's wheels once they are repaired."""
    # Repair may change the platform tag, so each wheel is named by a pattern of its name and version.
    prefixes = dict.fromkeys("-".join(saved.path.name.split("-")[:2]) for saved in release)
    patterns = " ".join(f"{shlex.quote(str(folder / prefix))}-*.whl" for prefix in prefixes)
    flags = ["--load"]
    if plat:
        flags += ["--plat", plat]
    flags += _repeated_flags("verify", release[0].wheel.jobs[0], settings)
    return f"tms-wheelkit verify {patterns} {shlex.join(flags)}"


def _repeated_flags(command: str, job: Job, settings: Settings) -> list[str]:
    """Return the flags that pass the build's settings on to a command, except those that may hold a secret."""
    flags = []
    for name in _SETTINGS_TO_REPEAT:
        key = KEYS[name]
        value = getattr(settings, key.attribute)
        if command not in key.commands.split() or value == key.reader.default:
            continue
        if value is True:
            flags.append(f"--{name}")
        elif not _may_hold_secret(name, settings):
            flags += [job.fill_placeholders(f"--{name}={text}") for text in _values_as_text(name, settings)]
    return flags


def _values_as_text(name: str, settings: Settings) -> list[str]:
    """Return a setting's value, or each of its values, as text."""
    value = getattr(settings, KEYS[name].attribute)
    return list(map(str, value)) if isinstance(value, tuple) else [str(value)]


def _may_hold_secret(name: str, settings: Settings) -> bool:
    """Return whether a setting has a value that would be redacted, such as a URL with a login."""
    return any(redacted(text) != text for text in _values_as_text(name, settings))


def _manual_steps(saved_wheels: Sequence[_SavedWheel], settings: Settings) -> Iterator[str]:
    """Yield what the user must do by hand, because the printed command cannot."""
    for name in _SETTINGS_TO_REPEAT:
        if _may_hold_secret(name, settings):
            yield f"give --{name} again, which is not shown since it may hold a secret"
    for saved in saved_wheels:
        torch = saved.wheel.raw.torch
        if torch and not saved.wheel.inventory:
            yield f"{saved.path.name} has no record of being built against torch {torch}, so have it require that"
    if settings.test_command:
        yield "the test command has yet to pass, so run it yourself afterwards"


def _findings(saved: _SavedWheel, instructions: str, settings: Settings) -> Iterator[Finding]:
    """Yield the error that a saved wheel is unfinished, and a finding for each older wheel that it did not replace."""
    yield Finding(
        check="load-failed",
        severity="error",
        wheel=str(saved.path),
        message="was compiled, but not checked to the end",
        fix=instructions,
    )
    stem, _, platform = saved.path.name.rpartition("-")
    # An earlier run's wheel has the platform tag that repair gave it.
    pattern = f"{glob.escape(stem)}-{re.sub('^linux_', '*_', platform)}"
    for older in sorted(saved.wheel.output_folder(settings).glob(pattern)):
        yield older_wheel_finding(older, saved.path, new_is_rejected=True)


def _summary(saved: _SavedWheel) -> WheelSummary:
    """Return the report's entry for a saved wheel."""
    inventory = saved.wheel.inventory
    return WheelSummary(
        path=str(saved.path),
        sha256=inventory.sha256 if inventory else sha256_of(saved.path),
        size=saved.path.stat().st_size,
        arch=None if saved.path.stem.endswith("-any") else saved.wheel.jobs[0].arch,
        requires=tuple(map(format_requirement, inventory.metadata.requires)) if inventory else (),
    )
