"""A wheel's RECORD: parsing it, checking it against the members, and writing a new one."""

import base64
import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tms_wheelkit.wheel import limits
from tms_wheelkit.wheel.archive import ZipEntry
from tms_wheelkit.wheel.contents import MemberContent
from tms_wheelkit.wheel.inventory import Defect

# The SHAKE functions have no fixed length, so RECORD cannot use them.
_ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}
_TOO_WEAK = ("md5", "sha1", "sha224", "sha3_224")  # the specification asks for SHA-256 or better
SIGNATURE_FILES = ("RECORD.jws", "RECORD.p7s")  # they sign RECORD, so it cannot list them
_REWRITE = "run tms-wheelkit repair, which writes RECORD anew"
_REPACK = (
    "build the wheel again; if the change was meant, unzip it and run `wheel pack`, which updates RECORD"
)


class RecordRow(NamedTuple):
    """One line of RECORD, with its fields as written."""

    name: str
    algorithm: str
    digest: str
    size: str


class ParsedRecord(NamedTuple):
    """The lines of RECORD, and the defects in its format."""

    name: str  # the member name of RECORD itself
    rows: list[RecordRow] | None  # None where it is missing or cannot be read
    defects: list[Defect]

    def other_algorithms(self) -> dict[str, str]:
        """Return the hash algorithm of each member that RECORD does not hash with SHA-256."""
        others = _ALGORITHMS - {"sha256"}
        return {row.name: row.algorithm for row in self.rows or () if row.algorithm in others}


def parse_record(name: str, data: bytes | None) -> ParsedRecord:
    """Parse the RECORD file with this member name. `data` is None if the wheel has none."""
    if data is None:
        return ParsedRecord(
            name, None, [_fixable(name, "is missing, so PyPI and installers refuse the wheel")]
        )
    rows: list[RecordRow] = []
    defects: list[Defect] = []
    try:
        reader = csv.reader(io.StringIO(data.decode(), newline=""))
        for fields in filter(None, reader):
            if len(fields) != 3 and not defects:
                defects.append(_fixable(name, f"has {len(fields)} fields on line {reader.line_num}, not 3"))
            member, digest, size = (*fields, "", "")[:3]
            algorithm, _, digest = digest.partition("=")
            rows.append(RecordRow(member, algorithm.lower(), digest, size))
            if len(rows) > 2 * limits.MAX_ENTRIES:
                raise csv.Error("it has more lines than a wheel may have members")
    except (UnicodeDecodeError, csv.Error) as error:
        # Hashes that cannot be read might be hashes that fail, so no new RECORD may hide them.
        return ParsedRecord(name, None, [_unfixable(name, f"cannot be read as UTF-8 CSV ({error})")])
    return ParsedRecord(name, rows, defects)


def record_defects(
    record: ParsedRecord, files: Mapping[str, ZipEntry], contents: Mapping[str, MemberContent]
) -> Iterator[Defect]:
    """Yield RECORD's own defects, and one for each way in which it disagrees with the members."""
    yield from record.defects
    if record.rows is None:
        return
    listed = set()
    for row in record.rows:
        name = row.name
        if name not in files:
            name = name.replace("\\", "/").removeprefix("./")
        listed.add(name)
        if name not in files:
            yield _missing_member_defect(row)
        elif name != record.name and not contents[name].damage:
            yield from _row_defects(row, files[name], contents[name])
    folder = record.name.rpartition("/")[0]
    listed.update(f"{folder}/{name}" for name in SIGNATURE_FILES)
    for name in files:
        if name not in listed:
            yield _fixable(name, "is not listed in RECORD", fatal=name != record.name)


def _missing_member_defect(row: RecordRow) -> Defect:
    """Return the defect for a line of RECORD that names no member."""
    if row.name.endswith("/"):
        return _fixable(row.name, "is a directory, but RECORD lists it", fatal=False)
    message = "is listed in RECORD but missing from the wheel"
    if row.name.endswith(".pyc") or not row.digest:
        return _fixable(row.name, message, fatal=False)
    return _unfixable(row.name, message)


def _row_defects(row: RecordRow, entry: ZipEntry, content: MemberContent) -> Iterator[Defect]:
    """Yield the defects in the hash and the size that RECORD gives for one member."""
    name = entry.name
    if not row.algorithm:
        yield _fixable(name, "has no hash in RECORD")
    elif row.algorithm not in _ALGORITHMS:
        yield _unfixable(name, f"has a hash in RECORD by the unknown algorithm {row.algorithm[:20]!r}")
    else:
        digest = content.sha256 if row.algorithm == "sha256" else content.other_digest
        expected = _encode_digest(digest)
        if row.digest != expected:
            other_spellings = (expected, digest.hex(), base64.b64encode(digest).decode().rstrip("="))
            if row.digest.rstrip("=") not in other_spellings:
                message = "does not match its hash in RECORD: it changed after the wheel was built"
                yield _unfixable(name, message)
                return
            yield _fixable(name, "has a hash in RECORD that is not in unpadded URL-safe base64", fatal=False)
        if row.algorithm in _TOO_WEAK:
            yield _fixable(name, f"is hashed with {row.algorithm} in RECORD; wheels need sha256 or better")
    if row.size and row.size.strip() != str(entry.size):
        yield _fixable(name, f"has {entry.size} bytes, but its size in RECORD is {row.size[:20]}")


def format_record(members: Iterable[tuple[str, bytes, int]], own_name: str) -> bytes:
    """Return a RECORD that lists each member's name, SHA-256 and size, and then lists itself."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for name, sha256, size in members:
        writer.writerow((name, f"sha256={_encode_digest(sha256)}", size))
    writer.writerow((own_name, "", ""))
    return text.getvalue().encode()


def _encode_digest(digest: bytes) -> str:
    """Return a hash as RECORD spells it: in URL-safe base64, without padding."""
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _fixable(file: str, message: str, *, fatal: bool = True) -> Defect:
    """Return a defect that a new RECORD fixes."""
    return Defect(
        check="record-mismatch", file=file, message=message, fix=_REWRITE, fatal=fatal, fixed_by_rewrite=True
    )


def _unfixable(file: str, message: str) -> Defect:
    """Return a defect that a new RECORD would only hide, so that repair refuses the wheel."""
    return Defect(check="record-mismatch", file=file, message=message, fix=_REPACK)
