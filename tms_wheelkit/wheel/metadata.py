"""A wheel's name, its .dist-info folder, METADATA and WHEEL: reading them, checking them and editing them."""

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
from tms_wheelkit.wheel.inventory import Defect, Metadata
from tms_wheelkit.wheel.limits import BUILD_A_WHEEL, MAX_FIELDS_SIZE, MAX_METADATA_SIZE, past_limit
from tms_wheelkit.wheel.names import variant_label

REQUIREMENT_FIELDS = ("Requires-Dist", "Provides-Extra")
_BEFORE_EXTRAS = ("1.0", "1.1", "1.2")  # versions of METADATA that are too old for markers with extras
_SUFFIX = ".dist-info"
_REBUILD = "build the wheel again with a current build backend"
_CORRECT = "correct it in the project's metadata and build the wheel again"
_RENAMED = "give the file the name that it was built with, or build it again under the new one"
_LICENSES_FOLDER_SINCE = Version("2.4")
_LONGEST_TAG = 255  # a compressed tag set expands to the product of its parts
_MOST_TAGS = 1000


class FileName(NamedTuple):
    name: NormalizedName
    version: Version
    tags: frozenset[Tag]
    prefix: str  # the name and version as spelt


class DistInfo(NamedTuple):
    file_name: FileName
    folder: str
    metadata: Metadata
    declared_tags: frozenset[Tag]
    defects: list[Defect]


class Fields:
    """The fields of METADATA or WHEEL. An edit leaves every other byte as it is."""

    def __init__(self, raw: bytes) -> None:
        self._newline = b"\r\n" if raw.partition(b"\n")[0].endswith(b"\r") else b"\n"
        blank = re.search(rb"(?<=\n)\r?\n", raw)
        self.head, self._body = (raw[: blank.start()], raw[blank.start() :]) if blank else (raw, b"")

    def __bytes__(self) -> bytes:
        return self.head + self._body

    def values(self, name: str) -> list[str]:
        """As installers read them."""
        return [re.sub(r"\r?\n", "", str(value)).strip() for value in _parsed(self.head).get_all(name, [])]

    def value(self, name: str) -> str | None:
        return next(iter(self.values(name)), None)

    @property
    def has_stray_line(self) -> bool:
        return bool(_parsed(self.head).defects)

    def edit(self, name: str, new_value: Callable[[str], str | None]) -> None:
        """Put each field of this name through `new_value`. None drops the field."""
        fields = self._split()
        for at in _places(fields, name):
            old = " ".join(fields[at].partition(b":")[2].decode("utf-8", "replace").split())
            if (new := new_value(old)) != old:
                fields[at] = b"" if new is None else self._field(name, new)
        self.head = b"".join(fields)

    def remove(self, name: str) -> None:
        self.edit(name, lambda _: None)

    def add(self, added: Iterable[tuple[str, str]], after: Iterable[str] = ()) -> None:
        """After the last field that has one of these names, or else at the end."""
        if text := b"".join(self._field(name, value) for name, value in added):
            fields = self._split()
            at = max(_places(fields, *after), default=len(fields) - 1)
            fields[at] += text if fields[at].endswith(b"\n") else self._newline + text
            self.head = b"".join(fields)

    def add_requirements(self, lines: Collection[str], extras: Iterable[str]) -> None:
        # An old-style Description field holds the whole text, so nothing goes after it.
        after = REQUIREMENT_FIELDS if _places(self._split(), *REQUIREMENT_FIELDS) else ["Version"]
        added = [("Provides-Extra", extra) for extra in extras] + [("Requires-Dist", line) for line in lines]
        self.add(added, after)
        if lines:
            self.edit("Metadata-Version", lambda old: "2.1" if old in _BEFORE_EXTRAS else old)

    def _split(self) -> list[bytes]:
        """A field goes on over lines that start with a space."""
        return re.findall(rb"[^\n]+\n?(?:[ \t][^\n]*\n?)*", self.head)

    def _field(self, name: str, value: str) -> bytes:
        return f"{name}: {value}".encode() + self._newline


@lru_cache(maxsize=1)
def _parsed(head: bytes) -> Message:
    return HeaderParser().parsestr(head.decode("utf-8", "replace"))


def _places(fields: Iterable[bytes], *names: str) -> list[int]:
    starts = tuple(f"{name.lower()}:".encode() for name in names)
    return [at for at, field in enumerate(fields) if field.lower().startswith(starts)]


def read_dist_info(
    path: Path, named: Path, names: Collection[str], read: Callable[[str, int], bytes]
) -> DistInfo:
    """`named` gives the file name. `read` fetches a member by its name and the most that it may hold."""
    folders = _dist_info_folders(path, names)
    file_name = _parse_file_name(named)
    folder = _choose_folder(folders, file_name)
    file = f"{folder}/METADATA"
    metadata, defects = _read_metadata(path, file, read(file, MAX_METADATA_SIZE), file_name, names)
    file = f"{folder}/WHEEL"
    tags, wheel_defects = _read_declared_tags(path, file, read(file, MAX_METADATA_SIZE))
    defects += (*wheel_defects, *_folder_defects(folders, folder, file_name))
    return DistInfo(file_name, folder, metadata, tags, defects)


def _parse_file_name(path: Path) -> FileName:
    if label := variant_label(path.name):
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
    return FileName(name, version, tags, "-".join(path.name.split("-")[:2]))


def _dist_info_folders(path: Path, names: Collection[str]) -> list[str]:
    """Those at the top of the archive. Raises InputError, saying what the archive is, if it has none."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    if folders := sorted(top for top in tops if top.endswith(_SUFFIX)):
        return folders
    if any(name.endswith(".whl") for name in names):
        raise InputError(f"{path} is a ZIP archive that holds wheels, not a wheel", fix="unzip it first")
    if any(posixpath.basename(name) == "PKG-INFO" for name in names):
        raise InputError(
            f"{path} is an sdist or egg, not a wheel: it has no {_SUFFIX} directory", fix=BUILD_A_WHEEL
        )
    raise InputError(f"{path} has no {_SUFFIX} directory at its top, so it is not a wheel", fix=_REBUILD)


def _choose_folder(folders: list[str], file_name: FileName) -> str:
    exact = file_name.prefix + _SUFFIX
    return min(folders, key=lambda folder: (folder != exact, _split(folder)[0] != file_name.name))


def _folder_defects(folders: list[str], chosen: str, file_name: FileName) -> Iterator[Defect]:
    for folder in folders:
        if folder != chosen:
            yield _defect(
                folder, f"is a second {_SUFFIX} directory, so installers refuse the wheel", "leave it out"
            )
    if mismatch := _mismatch(chosen, *_split(chosen), file_name):
        yield mismatch
    elif chosen != file_name.prefix + _SUFFIX:
        message = (
            f"is not spelt as in the file name, {file_name.prefix}: installers bear with that, PyPI does not"
        )
        yield _defect(chosen, message, _REBUILD, fatal=False)
    if file_name.prefix.partition("-")[0] != (normal := file_name.name.replace("-", "_")):
        message = f"has a file name that does not start with {normal}, as PyPI requires of new uploads"
        yield _defect(None, message, _REBUILD, fatal=False)


def _split(folder: str) -> tuple[NormalizedName, str]:
    name, _, version = folder.removesuffix(_SUFFIX).rpartition("-")
    return canonicalize_name(name or version), version


def _mismatch(file: str, name: str, version_text: str, file_name: FileName) -> Defect | None:
    if canonicalize_name(name) != file_name.name:
        return _defect(
            file, f"is for the project {name!r}, but the file name says {file_name.name}", _RENAMED
        )
    version = _version(version_text)
    if version == file_name.version:
        return None
    # Installers take a local version that was added to the file name alone.
    fatal = version is None or version != Version(file_name.version.public)
    message = f"is for version {version_text!r}, but the file name says {file_name.version}"
    return _defect(file, message, _RENAMED, fatal=fatal)


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except ValueError:
        return None


def _checked_fields(path: Path, file: str, raw: bytes) -> Fields:
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: {file} is not UTF-8 text (byte {error.start})", fix=_REBUILD) from None
    fields = Fields(raw)
    if (size := len(fields.head)) > MAX_FIELDS_SIZE:
        raise past_limit(path, f"has {size:,} bytes of fields in {file}", f"{MAX_FIELDS_SIZE >> 20} MiB")
    return fields


def _read_metadata(
    path: Path, file: str, raw: bytes, file_name: FileName, names: Collection[str]
) -> tuple[Metadata, list[Defect]]:
    fields = _checked_fields(path, file, raw)
    required = []
    for field in ("Metadata-Version", "Name", "Version"):
        if not any(values := fields.values(field)):
            raise InputError(f"{path}: {file} cannot be parsed: it has no {field} field", fix=_REBUILD)
        required.append(values[0])
    standard, name, version = required
    defects = [mismatch] if (mismatch := _mismatch(file, name, version, file_name)) else []
    if fields.has_stray_line:
        message = "has a line that is not a field, and installers miss every field after it"
        defects.append(_defect(file, message, _CORRECT))
    if (number := _version(standard)) is None:
        defects.append(_defect(file, f"has the invalid Metadata-Version {standard!r}", _REBUILD))
    elif number >= _LICENSES_FOLDER_SINCE:
        defects += _missing_licenses(file, fields.values("License-File"), names)
    requires = tuple(_requirements(file, fields.values("Requires-Dist"), defects))
    python = fields.value("Requires-Python") or None
    try:
        SpecifierSet(python or "")
    except InvalidSpecifier:
        defects.append(
            _defect(file, f"has the invalid Requires-Python {python!r}, which PyPI refuses", _CORRECT)
        )
        python = None
    extras = tuple(fields.values("Provides-Extra"))
    return Metadata(raw=raw, requires=requires, extras=extras, requires_python=python), defects


def _requirements(file: str, lines: list[str], defects: list[Defect]) -> Iterator[Requirement]:
    for line in lines:
        try:
            requirement = Requirement(line)
        except (ValueError, SyntaxError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            defects.append(
                _defect(
                    file,
                    f"has a Requires-Dist that cannot be parsed, {redacted(line)[:200]!r}: {cause}",
                    _CORRECT,
                )
            )
            continue
        if requirement.url:  # which is not repeated, since it may hold credentials
            message = f"requires {requirement.name} by URL, which PyPI refuses"
            defects.append(_defect(file, message, "require it by name and version"))
        yield requirement


def _missing_licenses(file: str, licenses: list[str], names: Collection[str]) -> Iterator[Defect]:
    folder = posixpath.dirname(file)
    for license_file in licenses:
        if (expected := f"{folder}/licenses/{license_file}") not in names:
            message = (
                f"names the License-File {license_file}, but {expected} is missing, so PyPI refuses the wheel"
            )
            yield _defect(file, message, _REBUILD)


def _read_declared_tags(path: Path, file: str, raw: bytes) -> tuple[frozenset[Tag], list[Defect]]:
    fields = _checked_fields(path, file, raw)
    defects = []
    version = fields.value("Wheel-Version")
    if version is None or not re.fullmatch(r"1(\.\d+)*", version):
        problem = "no Wheel-Version" if version is None else f"the unsupported Wheel-Version {version!r}"
        defects.append(_defect(file, f"has {problem}, so installers refuse the wheel", _REBUILD))
    tags: set[Tag] = set()
    for text in fields.values("Tag")[:_MOST_TAGS]:
        try:
            tags |= parse_tag(text[:_LONGEST_TAG]) if len(tags) < _MOST_TAGS else set()
        except ValueError:
            defects.append(_defect(file, f"has the invalid Tag {text[:200]!r}", _REBUILD, fatal=False))
    return frozenset(tags), defects


def _defect(file: str | None, message: str, fix: str, *, fatal: bool = True) -> Defect:
    return Defect(check="archive-format", file=file, message=message, fix=fix, fatal=fatal)
