"""Check METADATA and entry_points.txt for what PyPI refuses. The rules come from `packaging` and Warehouse."""

import configparser
import re
from collections.abc import Iterator
from email.utils import parseaddr
from typing import Any, cast
from urllib.parse import urlsplit

from packaging.metadata import InvalidMetadata, Metadata, RawMetadata, parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version
from trove_classifiers import classifiers, deprecated_classifiers

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.urls import redacted
from tms_wheelkit.verify.findings import error, finding, note
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.read import read_dist_info_file

_CHECK = "metadata-invalid"
_FIX = "correct it in the project's metadata and build the wheel again"
_LONGEST_SUMMARY = 512
_LONGEST_URL_LABEL = 32
_LONGEST_QUOTED_ERROR = 300
_LARGEST_ENTRY_POINTS = 4 << 20
# Installers need these fields, so they were checked when the wheel was read.
_CHECKED_ALREADY = ("name", "version", "requires-dist", "requires-python")
_SCRIPT_NAME = re.compile(r"[\w.-]+")
_CALLABLE = re.compile(r"[\w.-]+\s*:\s*[\w.-]+\s*(\[.*\])?")
_FieldError = tuple[str, str]  # the field, and what is wrong with it


def _private_classifier(inventory: Inventory) -> str | None:
    """Return the wheel's "Private ::" classifier, which keeps it off PyPI, if it has one."""
    values = MetadataFields(inventory.metadata.raw).values("Classifier")
    return next((value for value in values if value.startswith("Private ::")), None)


def _pypi_severity(inventory: Inventory) -> Severity:
    """Return the severity of a fault that only PyPI refuses: a warning, or a note if the wheel is not for PyPI."""
    return "note" if inventory.version.local or _private_classifier(inventory) else "warning"


def check_core_metadata(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that PyPI would accept the wheel's METADATA."""
    file = f"{inventory.dist_info}/METADATA"
    private = _private_classifier(inventory)
    if private:
        message = f"has the classifier {private!r}, which keeps it off PyPI"
        yield note(_CHECK, file, message, subject="classifier", fix="drop it to publish there")
    for field, problem in _metadata_errors(inventory.metadata.raw):
        message = f"is refused on upload to PyPI: {redacted(problem)[:_LONGEST_QUOTED_ERROR]}"
        yield finding(_pypi_severity(inventory), _CHECK, file, message, subject=field, fix=_FIX)


def _metadata_errors(text: bytes) -> Iterator[_FieldError]:
    """Yield each field of a METADATA file that PyPI refuses, with the reason."""
    parsed, unparsed = parse_email(text)
    # Old setuptools fills in UNKNOWN, and writes License-File in any version. Upload tools drop both.
    raw: dict[str, Any] = {name: value for name, value in parsed.items() if value not in ("", "UNKNOWN")}
    try:
        if Version(raw.get("metadata_version", "")) < Version("2.4"):
            raw.pop("license_files", None)
    except InvalidVersion:
        return  # this is reported as a defect of the archive
    for field in unparsed:
        yield field, f"the field {field} is unknown, repeated or malformed"
    try:
        Metadata.from_raw(cast(RawMetadata, raw))
    except ExceptionGroup as group:
        for each in group.exceptions:
            if isinstance(each, InvalidMetadata) and each.field not in _CHECKED_ALREADY:
                yield each.field, str(each)
    if len(raw.get("summary", "")) > _LONGEST_SUMMARY:
        yield "summary", f"the Summary is over {_LONGEST_SUMMARY} characters"
    if raw.get("license") and raw.get("license_expression"):
        yield "license", "it has both License and License-Expression"
    yield from _classifier_errors(raw)
    yield from _email_errors(raw)
    yield from _url_errors(raw)
    yield from _provides_and_obsoletes_errors(raw)


def _classifier_errors(raw: dict[str, Any]) -> Iterator[_FieldError]:
    """Yield an error for each deprecated or unknown classifier."""
    for each in raw.get("classifiers", ()):
        if each in deprecated_classifiers:
            yield "classifier", f"the classifier {each!r} is deprecated"
        elif each not in classifiers and not each.startswith("Private ::"):
            problem = f"the classifier {each!r} is unknown, unless it is newer than trove-classifiers here"
            yield "classifier", problem


def _email_errors(raw: dict[str, Any]) -> Iterator[_FieldError]:
    """Yield an error for an invalid email address of the author or the maintainer."""
    for field in ("author_email", "maintainer_email"):
        _, address = parseaddr(raw.get(field, ""))
        if not address:
            continue
        # Imported here, because it is slow to import and many wheels name no address.
        from email_validator import EmailNotValidError, validate_email

        try:
            validate_email(address, check_deliverability=False)
        except EmailNotValidError as problem:
            yield field.replace("_", "-"), f"{address!r} is no email address. {problem}"


def _url_errors(raw: dict[str, Any]) -> Iterator[_FieldError]:
    """Yield an error for each invalid URL or URL label. The URL is not quoted, since it may hold credentials."""
    for field in ("home_page", "download_url"):
        if field in raw and not _is_web_address(raw[field]):
            name = field.replace("_", "-")
            yield name, f"the {name} is no http or https URL"
    for label, url in raw.get("project_urls", {}).items():
        if not url or not 0 < len(label) <= _LONGEST_URL_LABEL:
            yield (
                "project-url",
                f"a Project-URL lacks a URL, or a label of 1 to {_LONGEST_URL_LABEL} characters",
            )
        elif not _is_web_address(url):
            yield "project-url", f"the Project-URL {label!r} is no http or https URL"


def _is_web_address(url: str) -> bool:
    """Return whether a string is an http or https URL."""
    try:
        return urlsplit(url).scheme in ("http", "https")
    except ValueError:
        return False


def _provides_and_obsoletes_errors(raw: dict[str, Any]) -> Iterator[_FieldError]:
    """Yield an error for each Provides-Dist or Obsoletes-Dist that is not a plain requirement."""
    for field in ("provides-dist", "obsoletes-dist"):
        for line in raw.get(field.replace("-", "_"), ()):
            try:
                is_plain = Requirement(line).url is None
            except (InvalidRequirement, RecursionError):
                is_plain = False
            if not is_plain:
                yield field, f"a {field} is not a name with versions"


class _CaseSensitiveParser(configparser.ConfigParser):
    """An INI parser that keeps the case of keys, as entry_points.txt needs."""

    def optionxform(self, optionstr: str) -> str:
        return optionstr


def check_entry_points(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check the scripts in entry_points.txt. A fault is an error if pip or uv refuses the wheel for it."""
    file = f"{inventory.dist_info}/entry_points.txt"
    entry = inventory.archive.files.get(file)
    if not entry or entry.size > _LARGEST_ENTRY_POINTS:
        return
    parser = _CaseSensitiveParser(delimiters=("=",), interpolation=None)
    try:
        parser.read_string(read_dist_info_file(inventory, "entry_points.txt").decode(), "entry_points.txt")
    except (configparser.Error, UnicodeError) as problem:
        cause = " ".join(redacted(str(problem)).split())[:_LONGEST_QUOTED_ERROR]
        yield error(_CHECK, file, f"cannot be parsed, so PyPI and uv refuse the wheel: {cause}", fix=_FIX)
        return
    for group in ("console_scripts", "gui_scripts"):
        if not parser.has_section(group):
            continue
        for name, target in parser[group].items():
            if "/" in name:
                message = f"has a path for the name of a script, {name!r}, which PyPI and uv refuse"
                yield error(_CHECK, file, message, subject=name, fix=_FIX)
            elif not _CALLABLE.fullmatch(target):
                message = (
                    f"gives the script {name} as {target!r}, not module:function, so installers refuse it"
                )
                yield error(_CHECK, file, message, subject=name, fix=_FIX)
            elif not _SCRIPT_NAME.fullmatch(name):
                message = f"names a script {name!r}; PyPI takes only letters, digits, and . _ -"
                yield finding(_pypi_severity(inventory), _CHECK, file, message, subject=name, fix=_FIX)


ARCHIVE_CHECKS = (check_core_metadata, check_entry_points)
