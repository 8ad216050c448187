"""RECORD against the members."""

import base64
import csv
import hashlib
import io
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tms_wheelkit.wheel import limits
from tms_wheelkit.wheel.archive import Entry
from tms_wheelkit.wheel.contents import Content
from tms_wheelkit.wheel.inventory import Defect

# The SHAKE functions have no fixed length, so RECORD cannot use them.
_ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}
_TOO_WEAK = ("md5", "sha1", "sha224", "sha3_224")  # the specification asks for SHA-256 or better
_UNLISTED = ("RECORD.jws", "RECORD.p7s")  # they sign RECORD, so it cannot list them
_REWRITE = "run tms-wheelkit repair, which writes RECORD anew"
_REPACK = (
    "build the wheel again; if the change was meant, unzip it and run `wheel pack`, which updates RECORD"
)


class Row(NamedTuple):
    name: str
    algorithm: str
    digest: str
    size: str


class Record(NamedTuple):
    name: str
    rows: list[Row] | None  # None where it is missing or cannot be read
    defects: list[Defect]

    def other_algorithms(self) -> dict[str, str]:
        """By member name, the hashes to take beside SHA-256."""
        others = _ALGORITHMS - {"sha256"}
        return {row.name: row.algorithm for row in self.rows or () if row.algorithm in others}


def parse_record(name: str, data: bytes | None) -> Record:
    if data is None:
        return Record(name, None, [_fixable(name, "is missing, so PyPI and installers refuse the wheel")])
    rows: list[Row] = []
    defects: list[Defect] = []
    try:
        reader = csv.reader(io.StringIO(data.decode(), newline=""))
        for fields in filter(None, reader):
            if len(fields) != 3 and not defects:
                defects.append(_fixable(name, f"has {len(fields)} fields on line {reader.line_num}, not 3"))
            member, digest, size = (*fields, "", "")[:3]
            algorithm, _, digest = digest.partition("=")
            rows.append(Row(member, algorithm.lower(), digest, size))
            if len(rows) > 2 * limits.MAX_ENTRIES:
                raise csv.Error("it has more lines than a wheel may have members")
    except (UnicodeDecodeError, csv.Error) as error:
        # Hashes that cannot be read might be hashes that fail, so no new RECORD may hide them.
        return Record(name, None, [_lasting(name, f"cannot be read as UTF-8 CSV ({error})")])
    return Record(name, rows, defects)


def record_defects(
    record: Record, files: Mapping[str, Entry], contents: Mapping[str, Content]
) -> Iterator[Defect]:
    yield from record.defects
    if record.rows is None:
        return
    listed = set()
    for row in record.rows:
        name = row.name if row.name in files else row.name.replace("\\", "/").removeprefix("./")
        listed.add(name)
        if name not in files:
            yield _absent(row)
        elif name != record.name and not contents[name].damage:
            yield from _row_defects(row, files[name], contents[name])
    folder = record.name.rpartition("/")[0]
    listed.update(f"{folder}/{name}" for name in _UNLISTED)
    for name in files:
        if name not in listed:
            yield _fixable(name, "is not listed in RECORD", fatal=name != record.name)


def _absent(row: Row) -> Defect:
    if row.name.endswith("/"):
        return _fixable(row.name, "is a directory, but RECORD lists it", fatal=False)
    message = "is listed in RECORD but missing from the wheel"
    if row.name.endswith(".pyc") or not row.digest:
        return _fixable(row.name, message, fatal=False)
    return _lasting(row.name, message)


def _row_defects(row: Row, entry: Entry, content: Content) -> Iterator[Defect]:
    if not row.algorithm:
        yield _fixable(entry.name, "has no hash in RECORD")
    elif row.algorithm not in _ALGORITHMS:
        yield _lasting(entry.name, f"has a hash in RECORD by the unknown algorithm {row.algorithm[:20]!r}")
    else:
        digest = content.sha256 if row.algorithm == "sha256" else content.other_digest
        encoded = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if row.digest != encoded:
            lax_forms = (encoded, digest.hex(), base64.b64encode(digest).decode().rstrip("="))
            if row.digest.rstrip("=") not in lax_forms:
                yield _lasting(
                    entry.name, "does not match its hash in RECORD: it changed after the wheel was built"
                )
                return
            yield _fixable(
                entry.name, "has a hash in RECORD that is not in unpadded URL-safe base64", fatal=False
            )
        if row.algorithm in _TOO_WEAK:
            yield _fixable(
                entry.name, f"is hashed with {row.algorithm} in RECORD; wheels need sha256 or better"
            )
    if row.size and row.size.strip() != str(entry.size):
        yield _fixable(entry.name, f"has {entry.size} bytes, but its size in RECORD is {row.size[:20]}")


def _fixable(file: str, message: str, *, fatal: bool = True) -> Defect:
    return Defect(
        check="record-mismatch", file=file, message=message, fix=_REWRITE, fatal=fatal, fixed_by_rewrite=True
    )


def _lasting(file: str, message: str) -> Defect:
    return Defect(check="record-mismatch", file=file, message=message, fix=_REPACK)
