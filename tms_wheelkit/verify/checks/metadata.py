"""What PyPI refuses in METADATA and entry_points.txt. The rules beyond packaging's are Warehouse's."""

import configparser
import re
from collections.abc import Iterator
from email.utils import parseaddr
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.urls import redacted
from tms_wheelkit.verify.findings import error, finding, note
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.metadata import Fields
from tms_wheelkit.wheel.read import read_info_file

if TYPE_CHECKING:
    from packaging.metadata import RawMetadata

_CHECK = "metadata-invalid"
_CORRECT = "correct it in the project's metadata and build the wheel again"
_LONGEST_SUMMARY, _LONGEST_LABEL = 512, 32
_LARGEST_ENTRY_POINTS = 4 << 20
# Installers need these, so reading the wheel has checked them.
_CHECKED_ALREADY = ("name", "version", "requires-dist", "requires-python")
_SCRIPT_NAME = re.compile(r"[\w.-]+")
_CALLABLE = re.compile(r"[\w.-]+\s*:\s*[\w.-]+\s*(\[.*\])?")
Refusal = tuple[str, str]  # the field, and what is wrong with it


def _private_classifier(inventory: Inventory) -> str | None:
    classifiers = Fields(inventory.metadata.raw).values("Classifier")
    return next((each for each in classifiers if each.startswith("Private ::")), None)


def pypi_severity(inventory: Inventory) -> Severity:
    """For what only PyPI refuses. It matters little in a wheel that says that it is meant for elsewhere."""
    return "note" if inventory.version.local or _private_classifier(inventory) else "warning"


def core_metadata(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    file = f"{inventory.dist_info}/METADATA"
    if private := _private_classifier(inventory):
        message = f"has the classifier {private!r}, which keeps it off PyPI"
        yield note(_CHECK, file, message, subject="classifier", fix="drop it to publish there")
    for field, problem in _refusals(inventory.metadata.raw):
        message = f"is refused on upload to PyPI: {redacted(problem)[:300]}"
        yield finding(pypi_severity(inventory), _CHECK, file, message, subject=field, fix=_CORRECT)


def _refusals(text: bytes) -> Iterator[Refusal]:
    from packaging.metadata import InvalidMetadata, Metadata, parse_email

    parsed, unparsed = parse_email(text)
    # Old setuptools fills in UNKNOWN, and writes License-File in any version. Upload tools drop both.
    raw: dict[str, Any] = {name: value for name, value in parsed.items() if value not in ("", "UNKNOWN")}
    try:
        if Version(raw.get("metadata_version", "")) < Version("2.4"):
            raw.pop("license_files", None)
    except InvalidVersion:
        return  # a defect of the archive
    for field in unparsed:
        yield field, f"the field {field} is unknown, repeated or malformed"
    try:
        Metadata.from_raw(cast("RawMetadata", raw))
    except ExceptionGroup as group:
        for each in group.exceptions:
            if isinstance(each, InvalidMetadata) and each.field not in _CHECKED_ALREADY:
                yield each.field, str(each)
    if len(raw.get("summary", "")) > _LONGEST_SUMMARY:
        yield "summary", f"the Summary is over {_LONGEST_SUMMARY} characters"
    if raw.get("license") and raw.get("license_expression"):
        yield "license", "it has both License and License-Expression"
    for rule in (_classifiers, _addresses, _urls, _other_distributions):
        yield from rule(raw)


def _classifiers(raw: dict[str, Any]) -> Iterator[Refusal]:
    from trove_classifiers import classifiers, deprecated_classifiers

    for each in raw.get("classifiers", ()):
        if each in deprecated_classifiers:
            yield "classifier", f"the classifier {each!r} is deprecated"
        elif each not in classifiers and not each.startswith("Private ::"):
            yield (
                "classifier",
                f"the classifier {each!r} is unknown, unless it is newer than trove-classifiers here",
            )


def _addresses(raw: dict[str, Any]) -> Iterator[Refusal]:
    for field in ("author_email", "maintainer_email"):
        if address := parseaddr(raw.get(field, ""))[1]:
            from email_validator import EmailNotValidError, validate_email

            try:
                validate_email(address, check_deliverability=False)
            except EmailNotValidError as problem:
                yield field.replace("_", "-"), f"{address!r} is no email address. {problem}"


def _urls(raw: dict[str, Any]) -> Iterator[Refusal]:
    """A URL is not repeated, since it may hold credentials."""
    for field in ("home_page", "download_url"):
        if field in raw and not _is_web_address(raw[field]):
            name = field.replace("_", "-")
            yield name, f"the {name} is no http or https URL"
    for label, url in raw.get("project_urls", {}).items():
        if not url or not 0 < len(label) <= _LONGEST_LABEL:
            yield "project-url", f"a Project-URL lacks a URL, or a label of 1 to {_LONGEST_LABEL} characters"
        elif not _is_web_address(url):
            yield "project-url", f"the Project-URL {label!r} is no http or https URL"


def _is_web_address(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https")
    except ValueError:
        return False


def _other_distributions(raw: dict[str, Any]) -> Iterator[Refusal]:
    for field in ("provides-dist", "obsoletes-dist"):
        for line in raw.get(field.replace("-", "_"), ()):
            try:
                is_plain = Requirement(line).url is None
            except (InvalidRequirement, RecursionError):
                is_plain = False
            if not is_plain:
                yield field, f"a {field} is not a name with versions"


class _EntryPoints(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


def entry_points(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """An error where pip or uv refuses the wheel too."""
    file = f"{inventory.dist_info}/entry_points.txt"
    if not (entry := inventory.archive.files.get(file)) or entry.size > _LARGEST_ENTRY_POINTS:
        return
    parser = _EntryPoints(delimiters=("=",), interpolation=None)
    try:
        parser.read_string(read_info_file(inventory, "entry_points.txt").decode(), "entry_points.txt")
    except (configparser.Error, UnicodeError) as problem:
        cause = " ".join(redacted(str(problem)).split())[:300]
        yield error(_CHECK, file, f"cannot be parsed, so PyPI and uv refuse the wheel: {cause}", fix=_CORRECT)
        return
    for group in filter(parser.has_section, ("console_scripts", "gui_scripts")):
        for name, target in parser[group].items():
            if "/" in name:
                message = f"has a path for the name of a script, {name!r}, which PyPI and uv refuse"
                yield error(_CHECK, file, message, subject=name, fix=_CORRECT)
            elif not _CALLABLE.fullmatch(target):
                message = (
                    f"gives the script {name} as {target!r}, not module:function, so installers refuse it"
                )
                yield error(_CHECK, file, message, subject=name, fix=_CORRECT)
            elif not _SCRIPT_NAME.fullmatch(name):
                message = f"names a script {name!r}; PyPI takes only letters, digits, and . _ -"
                yield finding(pypi_severity(inventory), _CHECK, file, message, subject=name, fix=_CORRECT)


CHECKS = (core_metadata, entry_points)
