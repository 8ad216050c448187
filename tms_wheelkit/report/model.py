"""The report of a run, and the records in it. `data/report.schema.json` describes the JSON form."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.report.causes import Cause
from tms_wheelkit.urls import redacted
from tms_wheelkit.version import __version__

if TYPE_CHECKING:  # remedies.py imports this module, through text.py
    from tms_wheelkit.report.remedies import Remedy

Severity = Literal["error", "warning", "note"]
REPORT_FORMAT = 1


class _Redacted:
    """Base class that removes secrets from a new record's text fields, so that no output can show them."""

    def __post_init__(self) -> None:
        """Redact the secrets in each field that is a string or a tuple of strings."""
        for name, value in list(vars(self).items()):
            if isinstance(value, str):
                object.__setattr__(self, name, redacted(value))
            elif isinstance(value, tuple) and value and isinstance(value[0], str):
                object.__setattr__(self, name, tuple(map(redacted, value)))


@dataclass(frozen=True, kw_only=True)
class Finding(_Redacted):
    """One fault that a check found.

    `message` is printed after the file's name and does not repeat it, so files with the same fault can be grouped.
    """

    check: str
    severity: Severity
    wheel: str | None = None
    file: str | None = None
    line: int | None = None
    subject: str | None = None
    message: str
    fix: str
    # The message and the fix as data, for the tool's own use. `repr=False` keeps them out of the JSON.
    cause: Cause | None = field(default=None, compare=False, repr=False)
    remedy: "Remedy | None" = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Skipped(_Redacted):
    """A check that could not be made, or was made only in part."""

    check: str
    wheel: str | None = None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Change(_Redacted):
    """One change that repair made to a wheel."""

    action: str
    file: str | None = None
    message: str


@dataclass(frozen=True, kw_only=True)
class WheelSummary(_Redacted):
    """The summary of one wheel in a report."""

    path: str
    sha256: str | None  # None in a dry run, which writes nothing
    size: int | None
    arch: str | None
    cuda: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    gpus: Mapping[str, str] = field(default_factory=dict)
    loaded: tuple[str, ...] = ()  # files that the target's real loader loaded
    loaded_on: tuple[str, ...] = ()  # the GPUs of this machine whose driver loaded the device code
    torch: str | None = None  # the version that the build compiled against
    recipe: str | None = None  # the project whose recipe the build used
    patches: tuple[str, ...] = ()  # the names of those that the build applied, in order
    switches: tuple[str, ...] = ()  # the flags that the build added, since the project needs them
    extras: tuple[str, ...] = ()  # the extras that install libraries which the wheel links


@dataclass(frozen=True, kw_only=True)
class PackageSummary(_Redacted):
    """The summary of one package of an environment in a report."""

    name: str
    label: str  # the value of `Finding.wheel` in this package's findings
    version: str | None
    target: str
    read: bool  # False if the package may have binaries that were not read
    uses_cuda: bool
    cuda: tuple[str, ...] = ()
    gpus: Mapping[str, str] = field(default_factory=dict)  # the support for each GPU that the user named
    loaded: bool = False  # the target's real Python imported or loaded some of it
    loaded_on: tuple[str, ...] = ()
    origin: Literal["index", "built"] | None = None  # None if it has no wheel, or is already installed
    required_by: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Difference(_Redacted):
    """One difference from the baseline: an earlier release, or the requirements file of a built set."""

    baseline: str
    target: str
    what: str
    before: str
    after: str


@dataclass(frozen=True)
class CompileCounts:
    """How many source files a build compiled, and how many it took from a cache or from --objects."""

    run: int
    reused: int


@dataclass(frozen=True, kw_only=True)
class Report(_Redacted):
    """The result of a command: what it found, made and skipped."""

    command: str
    wheels: tuple[WheelSummary, ...] = ()
    packages: tuple[PackageSummary, ...] = ()
    system_packages: tuple[str, ...] = ()  # what the target must supply, by Debian's and Ubuntu's names
    driver: int | None = None  # the oldest branch of NVIDIA's driver that a set runs on
    install: str | None = None  # the command that installs a set
    differences: tuple[Difference, ...] = ()
    findings: tuple[Finding, ...] = ()
    ignored: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    plan: tuple[str, ...] = ()  # the builds that a dry run would make
    compiles: CompileCounts | None = None  # None if compiles were not counted
    error: WheelkitError | None = None
    strict: bool = False
    is_of_a_built_set: bool = False  # True for `build -r`, whose report has its own layout

    def fails(self, finding: Finding) -> bool:
        """Return whether the finding fails the run. Errors do, and with --strict so do warnings."""
        return finding.severity == "error" or (self.strict and finding.severity == "warning")

    @property
    def exit_code(self) -> int:
        """The command's exit code: the error's if there is one, 1 if a finding fails the run, and otherwise 0."""
        if self.error:
            return self.error.exit_code
        if any(self.fails(finding) for finding in self.findings):
            return 1
        return 0

    @property
    def ok(self) -> bool:
        """Whether the run passed."""
        return self.exit_code == 0

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `--format json` prints it."""
        data: dict[str, Any] = {
            **json_header(self.command),
            "ok": self.ok,
            "wheels": [record_to_dict(wheel) for wheel in self.wheels],
            "findings": [record_to_dict(finding) for finding in self.findings],
            "ignored": [record_to_dict(finding) for finding in self.ignored],
            "skipped": [record_to_dict(skipped) for skipped in self.skipped],
            "plan": list(self.plan),
        }
        if self.compiles:
            data["compiles"] = asdict(self.compiles)
        if self.packages:
            data["packages"] = [record_to_dict(package) for package in self.packages]
            data["system_packages"] = list(self.system_packages)
        if self.driver:
            data["driver"] = self.driver
        if self.install:
            data["install"] = self.install
        if self.differences:
            data["differences"] = [record_to_dict(difference) for difference in self.differences]
        data["error"] = None
        if self.error:
            data["error"] = {
                "message": self.error.message,
                "fix": self.error.fix,
                "exit_code": self.exit_code,
            }
        return data


def json_header(command: str) -> dict[str, Any]:
    """Return the fields that a command's JSON output starts with."""
    return {"format": REPORT_FORMAT, "tool_version": __version__, "command": command}


def merge_reports(command: str, reports: Sequence[Report]) -> Report:
    """Merge several reports into one."""
    return Report(
        command=command,
        wheels=tuple(wheel for report in reports for wheel in report.wheels),
        packages=tuple(package for report in reports for package in report.packages),
        system_packages=tuple(sorted({name for report in reports for name in report.system_packages})),
        differences=tuple(difference for report in reports for difference in report.differences),
        findings=tuple(dict.fromkeys(finding for report in reports for finding in report.findings)),
        ignored=tuple(finding for report in reports for finding in report.ignored),
        skipped=tuple(dict.fromkeys(skipped for report in reports for skipped in report.skipped)),
        plan=tuple(line for report in reports for line in report.plan),
        error=_merge_errors([report.error for report in reports if report.error]),
        strict=any(report.strict for report in reports),
    )


def _merge_errors(errors: Sequence[WheelkitError]) -> WheelkitError | None:
    """Return the error with the highest exit code, with the text of the other errors added to its message."""
    if not errors:
        return None
    worst_first = sorted(errors, key=lambda error: -error.exit_code)
    texts = list(dict.fromkeys(str(error) for error in worst_first))
    if len(texts) == 1:
        return worst_first[0]
    return error_with_message(worst_first[0], "\n".join(texts))


def error_with_message(error: WheelkitError, message: str, fix: str | None = None) -> WheelkitError:
    """Return an error of the same class and with the same remedy, but with another message and fix."""
    # Skip the subclass's __init__, which may take other arguments.
    new = type(error).__new__(type(error))
    WheelkitError.__init__(new, message, fix=fix, remedy=error.remedy)
    return new


def record_to_dict(record: Finding | Skipped | WheelSummary | PackageSummary | Difference) -> dict[str, Any]:
    """Return a record's public fields as a dictionary for JSON."""
    values = asdict(record)
    data = {}
    for record_field in fields(record):
        if record_field.repr:
            value = values[record_field.name]
            data[record_field.name] = list(value) if isinstance(value, tuple) else value
    return data
