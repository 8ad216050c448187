"""Read and check a wheel's file name, its .dist-info folder, METADATA and WHEEL, and edit those two files."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from email.message import Message
from email.parser import HeaderParser
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import NormalizedName, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from tms_wheelkit.errors import InputError
from tms_wheelkit.urls import redacted
from tms_wheelkit.wheel.inventory import Defect, WheelMetadata
from tms_wheelkit.wheel.limits import BUILD_A_WHEEL, MAX_FIELDS_SIZE, MAX_METADATA_SIZE, past_limit
from tms_wheelkit.wheel.names import variant_label

REQUIREMENT_FIELDS = ("Requires-Dist", "Provides-Extra")
_BEFORE_EXTRAS = ("1.0", "1.1", "1.2")  # versions of METADATA that are too old for markers with extras
_DIST_INFO = ".dist-info"
_REBUILD = "build the wheel again with a current build backend"
_CORRECT = "correct it in the project's metadata and build the wheel again"
_RENAMED = "give the file the name that it was built with, or build it again under the new one"
_LICENSES_FOLDER_SINCE = Version("2.4")
_LONGEST_TAG = 255  # a compressed tag set expands to the product of its parts
_MOST_TAGS = 1000


class WheelFileName(NamedTuple):
    """The parts of a wheel's file name."""

    name: NormalizedName
    version: Version
    tags: frozenset[Tag]
    prefix: str  # the name and version as spelt


class DistInfo(NamedTuple):
    """What a wheel's file name and .dist-info folder say, and the defects in them."""

    file_name: WheelFileName
    folder: str
    metadata: WheelMetadata
    declared_tags: frozenset[Tag]
    defects: list[Defect]


class MetadataFields:
    """The fields of METADATA or WHEEL. An edit leaves every other byte as it is."""

    def __init__(self, raw: bytes) -> None:
        """Split the file at its first blank line into the fields and the description, and note its line ending."""
        first_line = raw.partition(b"\n")[0]
        self._newline = b"\r\n" if first_line.endswith(b"\r") else b"\n"
        blank_line = re.search(rb"(?<=\n)\r?\n", raw)
        end = blank_line.start() if blank_line else len(raw)
        self.head = raw[:end]  # the fields
        self._body = raw[end:]  # the description

    def __bytes__(self) -> bytes:
        return self.head + self._body

    def values(self, name: str) -> list[str]:
        """Return the value of each field with this name, as installers read it."""
        folded = _parse_fields(self.head).get_all(name, [])
        return [re.sub(r"\r?\n", "", str(value)).strip() for value in folded]

    def value(self, name: str) -> str | None:
        """Return the value of the first field with this name, or None."""
        return next(iter(self.values(name)), None)

    @property
    def has_stray_line(self) -> bool:
        """Whether a line among the fields is not a field. Installers stop reading there."""
        return bool(_parse_fields(self.head).defects)

    def edit(self, name: str, new_value: Callable[[str], str | None]) -> None:
        """Replace the value of each field with this name by `new_value(old)`. None removes the field."""
        fields = self._raw_fields()
        for index in _field_indexes(fields, name):
            folded = fields[index].partition(b":")[2].decode("utf-8", "replace")
            old = " ".join(folded.split())
            new = new_value(old)
            if new is None:
                fields[index] = b""
            elif new != old:
                fields[index] = self._format_field(name, new)
        self.head = b"".join(fields)

    def remove(self, name: str) -> None:
        """Remove all fields with this name."""
        self.edit(name, lambda _: None)

    def add(self, added: Iterable[tuple[str, str]], after: Iterable[str] = ()) -> None:
        """Insert fields after the last field that has one of the names in `after`, or else at the end."""
        text = b"".join(self._format_field(name, value) for name, value in added)
        if not text:
            return
        fields = self._raw_fields()
        index = max(_field_indexes(fields, *after), default=len(fields) - 1)
        if not fields[index].endswith(b"\n"):
            fields[index] += self._newline
        fields[index] += text
        self.head = b"".join(fields)

    def add_requirements(self, lines: Collection[str], extras: Iterable[str]) -> None:
        """Add Requires-Dist and Provides-Extra fields, and raise a Metadata-Version that is too old for them."""
        added = [("Provides-Extra", extra) for extra in extras]
        added += [("Requires-Dist", line) for line in lines]
        # An old-style Description field holds the whole text, so nothing may go after it.
        has_requirements = bool(_field_indexes(self._raw_fields(), *REQUIREMENT_FIELDS))
        self.add(added, after=REQUIREMENT_FIELDS if has_requirements else ["Version"])
        if lines:
            self.edit("Metadata-Version", lambda old: "2.1" if old in _BEFORE_EXTRAS else old)

    def _raw_fields(self) -> list[bytes]:
        """Return the bytes of each field, including its continuation lines, which start with a space."""
        return re.findall(rb"[^\n]+\n?(?:[ \t][^\n]*\n?)*", self.head)

    def _format_field(self, name: str, value: str) -> bytes:
        """Return a field as a line, with the line ending that the file uses."""
        return f"{name}: {value}".encode() + self._newline


@lru_cache(maxsize=1)
def _parse_fields(head: bytes) -> Message:
    """Parse the fields with the email parser, as installers do."""
    return HeaderParser().parsestr(head.decode("utf-8", "replace"))


def _field_indexes(fields: Iterable[bytes], *names: str) -> list[int]:
    """Return the indexes of the raw fields that have one of these names."""
    starts = tuple(f"{name.lower()}:".encode() for name in names)
    return [at for at, field in enumerate(fields) if field.lower().startswith(starts)]


def read_dist_info(
    path: Path, named: Path, names: Collection[str], read: Callable[[str, int], bytes]
) -> DistInfo:
    """Read and check the file name, METADATA and WHEEL of the wheel at `path`.

    The file name is taken from `named`. `names` are the members' names, and `read(name, limit)` returns a member.
    """
    folders = _dist_info_folders(path, names)
    file_name = _parse_file_name(named)
    folder = _choose_folder(folders, file_name)
    file = f"{folder}/METADATA"
    metadata, defects = _read_metadata(path, file, read(file, MAX_METADATA_SIZE), file_name, names)
    file = f"{folder}/WHEEL"
    tags, wheel_defects = _read_declared_tags(path, file, read(file, MAX_METADATA_SIZE))
    defects += wheel_defects
    defects += _folder_defects(folders, folder, file_name)
    return DistInfo(file_name, folder, metadata, tags, defects)


def _parse_file_name(path: Path) -> WheelFileName:
    """Parse a wheel's file name. Raise InputError if it is invalid, or that of a wheel variant."""
    label = variant_label(path.name)
    if label:
        raise InputError(
            f"{path} is a wheel variant ({label}), which follows a draft standard",
            fix="use the wheel without a label",
        )
    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except ValueError as error:
        raise InputError(
            f"{path} does not have a wheel's file name: {str(error).partition(': ')[0]}",
            fix="name it as it was built: NAME-VERSION-PYTHON-ABI-PLATFORM.whl",
        ) from None
    return WheelFileName(name, version, tags, "-".join(path.name.split("-")[:2]))


def _dist_info_folders(path: Path, names: Collection[str]) -> list[str]:
    """Return the top-level .dist-info folders. If there is none, raise an error that says what the file is."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    folders = sorted(top for top in tops if top.endswith(_DIST_INFO))
    if folders:
        return folders
    if any(name.endswith(".whl") for name in names):
        raise InputError(f"{path} is a ZIP archive that holds wheels, not a wheel", fix="unzip it first")
    if any(posixpath.basename(name) == "PKG-INFO" for name in names):
        raise InputError(
            f"{path} is an sdist or egg, not a wheel: it has no {_DIST_INFO} directory", fix=BUILD_A_WHEEL
        )
    raise InputError(f"{path} has no {_DIST_INFO} directory at its top, so it is not a wheel", fix=_REBUILD)


def _choose_folder(folders: list[str], file_name: WheelFileName) -> str:
    """Return the .dist-info folder that is spelt as the file name, or else the project's, or else the first."""
    exact = file_name.prefix + _DIST_INFO
    if exact in folders:
        return exact
    for folder in folders:
        project, _ = _split_folder_name(folder)
        if project == file_name.name:
            return folder
    return folders[0]


def _folder_defects(folders: list[str], chosen: str, file_name: WheelFileName) -> Iterator[Defect]:
    """Yield the defects in the names of the .dist-info folders, and in the wheel's own file name."""
    for folder in folders:
        if folder != chosen:
            yield _defect(
                folder, f"is a second {_DIST_INFO} directory, so installers refuse the wheel", "leave it out"
            )
    project, version = _split_folder_name(chosen)
    mismatch = _name_mismatch(chosen, project, version, file_name)
    if mismatch:
        yield mismatch
    elif chosen != file_name.prefix + _DIST_INFO:
        message = (
            f"is not spelt as in the file name, {file_name.prefix}: installers bear with that, PyPI does not"
        )
        yield _defect(chosen, message, _REBUILD, fatal=False)
    normal = file_name.name.replace("-", "_")
    if file_name.prefix.partition("-")[0] != normal:
        message = f"has a file name that does not start with {normal}, as PyPI requires of new uploads"
        yield _defect(None, message, _REBUILD, fatal=False)


def _split_folder_name(folder: str) -> tuple[NormalizedName, str]:
    """Return the project name and the version in a .dist-info folder's name."""
    name, _, version = folder.removesuffix(_DIST_INFO).rpartition("-")
    return canonicalize_name(name or version), version


def _name_mismatch(file: str, name: str, version_text: str, file_name: WheelFileName) -> Defect | None:
    """Return a defect if the project or version that `file` states is not the one in the wheel's file name."""
    if canonicalize_name(name) != file_name.name:
        return _defect(
            file, f"is for the project {name!r}, but the file name says {file_name.name}", _RENAMED
        )
    version = _parse_version(version_text)
    if version == file_name.version:
        return None
    # Installers accept a local version that was added only to the file name.
    fatal = version is None or version != Version(file_name.version.public)
    message = f"is for version {version_text!r}, but the file name says {file_name.version}"
    return _defect(file, message, _RENAMED, fatal=fatal)


def _parse_version(text: str) -> Version | None:
    """Return the version, or None if the text is not one."""
    try:
        return Version(text)
    except ValueError:
        return None


def _read_fields(path: Path, file: str, raw: bytes) -> MetadataFields:
    """Return the fields of METADATA or WHEEL. Raise InputError if they are not UTF-8, or are too large."""
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: {file} is not UTF-8 text (byte {error.start})", fix=_REBUILD) from None
    fields = MetadataFields(raw)
    size = len(fields.head)
    if size > MAX_FIELDS_SIZE:
        raise past_limit(path, f"has {size:,} bytes of fields in {file}", f"{MAX_FIELDS_SIZE >> 20} MiB")
    return fields


def _read_metadata(
    path: Path, file: str, raw: bytes, file_name: WheelFileName, names: Collection[str]
) -> tuple[WheelMetadata, list[Defect]]:
    """Parse METADATA, and return it with its defects. Raise InputError if a required field is missing."""
    fields = _read_fields(path, file, raw)
    required = []
    for field in ("Metadata-Version", "Name", "Version"):
        values = fields.values(field)
        if not any(values):
            raise InputError(f"{path}: {file} cannot be parsed: it has no {field} field", fix=_REBUILD)
        required.append(values[0])
    standard, name, version = required

    defects = []
    mismatch = _name_mismatch(file, name, version, file_name)
    if mismatch:
        defects.append(mismatch)
    if fields.has_stray_line:
        message = "has a line that is not a field, and installers miss every field after it"
        defects.append(_defect(file, message, _CORRECT))
    metadata_version = _parse_version(standard)
    if metadata_version is None:
        defects.append(_defect(file, f"has the invalid Metadata-Version {standard!r}", _REBUILD))
    elif metadata_version >= _LICENSES_FOLDER_SINCE:
        defects += _missing_licenses(file, fields.values("License-File"), names)
    requires, requirement_defects = _parse_requirements(file, fields.values("Requires-Dist"))
    defects += requirement_defects
    python = fields.value("Requires-Python") or None
    try:
        SpecifierSet(python or "")
    except InvalidSpecifier:
        message = f"has the invalid Requires-Python {python!r}, which PyPI refuses"
        defects.append(_defect(file, message, _CORRECT))
        python = None
    extras = tuple(fields.values("Provides-Extra"))
    return WheelMetadata(raw=raw, requires=tuple(requires), extras=extras, requires_python=python), defects


def _parse_requirements(file: str, lines: list[str]) -> tuple[list[Requirement], list[Defect]]:
    """Return the Requires-Dist values that can be parsed, and a defect for each one that PyPI refuses."""
    requirements = []
    defects = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except (ValueError, SyntaxError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            message = f"has a Requires-Dist that cannot be parsed, {redacted(line)[:200]!r}: {cause}"
            defects.append(_defect(file, message, _CORRECT))
            continue
        if requirement.url:  # the message leaves the URL out, since it may hold credentials
            message = f"requires {requirement.name} by URL, which PyPI refuses"
            defects.append(_defect(file, message, "require it by name and version"))
        requirements.append(requirement)
    return requirements, defects


def _missing_licenses(file: str, licenses: list[str], names: Collection[str]) -> Iterator[Defect]:
    """Yield a defect for each License-File that is not in the licenses folder of .dist-info."""
    folder = posixpath.dirname(file)
    for license_file in licenses:
        expected = f"{folder}/licenses/{license_file}"
        if expected not in names:
            message = (
                f"names the License-File {license_file}, but {expected} is missing, so PyPI refuses the wheel"
            )
            yield _defect(file, message, _REBUILD)


def _read_declared_tags(path: Path, file: str, raw: bytes) -> tuple[frozenset[Tag], list[Defect]]:
    """Return the tags that the WHEEL file declares, and that file's defects."""
    fields = _read_fields(path, file, raw)
    defects = []
    version = fields.value("Wheel-Version")
    if version is None or not re.fullmatch(r"1(\.\d+)*", version):
        problem = "no Wheel-Version" if version is None else f"the unsupported Wheel-Version {version!r}"
        defects.append(_defect(file, f"has {problem}, so installers refuse the wheel", _REBUILD))
    tags: set[Tag] = set()
    for text in fields.values("Tag")[:_MOST_TAGS]:
        if len(tags) >= _MOST_TAGS:
            break
        try:
            tags |= parse_tag(text[:_LONGEST_TAG])
        except ValueError:
            defects.append(_defect(file, f"has the invalid Tag {text[:200]!r}", _REBUILD, fatal=False))
    return frozenset(tags), defects


def _defect(file: str | None, message: str, fix: str, *, fatal: bool = True) -> Defect:
    """Return a defect for the archive-format check."""
    return Defect(check="archive-format", file=file, message=message, fix=fix, fatal=fatal)
