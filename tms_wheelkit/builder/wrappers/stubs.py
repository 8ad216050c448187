"""Setting a shard's attempt up for `stub.py`, and reading what that noted."""

import json
import re
import zlib
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from tms_wheelkit.builder.inputs import Attempt
from tms_wheelkit.builder.nvcc_wrapper import Words
from tms_wheelkit.builder.wrappers.view import AS_HERE, View
from tms_wheelkit.errors import BuildError

FOLDER = "shard"
_MARK = re.compile(rb"WHEELKIT_STUB_[0-9a-f]{16}")


class SeenFile(NamedTuple):
    mark: str  # a hash of `name`
    source: str  # as the compiler was given it
    name: str  # the source and its object, the same on every machine
    size: int


def stub_command(
    attempt: Attempt, gcc: PurePath, source: PurePath, temporary: PurePath, view: View = AS_HERE
) -> Words:
    """It takes a compiler's arguments, and succeeds if the compiler need not run. Empty outside a shard.

    The paths are real ones, as the build sees them. `gcc` is behind none of our wrappers.
    """
    if not (division := attempt.division):
        return ()
    (folder := attempt.folder / FOLDER).mkdir()
    settings = {
        "is_survey": division.is_survey,
        "compiled": sorted(division.compiled),
        "others": sorted(division.others),
        "gcc": str(gcc),
        "source": str(source),
        "build_folders": [str(source), str(temporary)],
        "random_part": f"/{attempt.folder.name}/",
        "record": str(view.path(folder / "seen")),
        "needed": str(view.path(folder / "needed")),
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    for name in ("began", "seen", "needed"):
        (folder / name).touch()
    return *view.program("stub.py", folder), folder / "settings.json"


def check_has_no_stub(wheel: Path) -> None:
    """A shard's build may have installed one outside its copy, where this build took it for the real thing."""
    # A wheel that cannot be read is reported when it is repaired.
    with suppress(BadZipFile, zlib.error, NotImplementedError), ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                text = b""
                while piece := file.read(1 << 20):
                    if _MARK.search(text := text[-64:] + piece):
                        raise BuildError(
                            f"{member.filename} holds a shard's stub, and not the project's code",
                            fix="remove what the shard's build wrote outside the project, and build again",
                        )


def seen_files(attempt: Attempt) -> list[SeenFile]:
    lines = (attempt.folder / FOLDER / "seen").read_text().splitlines()
    return [SeenFile(**json.loads(line)) for line in lines]


def marks_needed(attempt: Attempt) -> set[str]:
    """Of the objects in what the build tried to run, or to link outside its own folders."""
    return {line.rpartition("_")[2] for line in (attempt.folder / FOLDER / "needed").read_text().split()}
