"""In a shard: writes a stub for what is left to other shards. It is never imported.

Arguments: the file that `wrappers/stubs.py` writes, and the compiler's. WHEELKIT_FILE names any source.
Its exit status tells cached.sh what is left to do.

A stub is a real ELF file with no code of the project's, and it never passes through the compile cache. It holds a
mark for each object that it stands for, and so does whatever is linked from it. A program notes its marks if it is run.
"""

import hashlib
import json
import mmap
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

Settings = dict[str, Any]
WRITTEN, RUN_THE_COMPILER, FAIL = 0, 1, 3
COMPILES = {"-c", "--compile", "-dc", "--device-c"}
MAKES_NO_PROGRAM = {"-shared", "--shared", "-dlink", "--device-link", "-lib", "--lib", "-r"}
MARK = re.compile(rb"WHEELKIT_STUB_([0-9a-f]{16})")
# Below this, a C or C++ file that the build has written may be a question to the compiler.
LARGEST_PROBE = 4096
PROGRAM = """
#include <fcntl.h>
#include <unistd.h>
int main(void) { write(open(NOTES, O_WRONLY | O_APPEND | O_CREAT, 0600), marks, sizeof marks - 1); return 1; }
"""


def value_of(arguments: list[str], *options: str) -> str:
    values = [value for option, value in pairwise(arguments) if option in options]
    return values[-1] if values else ""


def is_in_build(file: Path, settings: Settings) -> bool:
    return any(map(file.resolve().is_relative_to, settings["build_folders"]))


def may_be_a_probe(source: Path, output: Path, settings: Settings) -> bool:
    """A stub would answer it wrongly. CMake and meson keep their own apart, in folders that cached.sh knows."""
    if not is_in_build(output, settings):
        return True
    if any(folder.suffix in (".dir", ".p") for folder in output.absolute().parents):
        return False
    if not output.resolve().is_relative_to(settings["source"]):
        return True
    status = source.stat()
    is_new = status.st_ctime_ns > Path(settings["record"]).parent.joinpath("began").stat().st_ctime_ns
    return is_new and source.suffix != ".cu" and status.st_size < LARGEST_PROBE


def marks_in(file: Path) -> set[str]:
    try:
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content[:8] == b"!<thin>\n":  # an archive that only names its members
                members = re.findall(rb"([^\n]+\.o)/\n", content)
                return {mark for name in members for mark in marks_in(file.parent / os.fsdecode(name))}
            return {mark.decode() for mark in MARK.findall(content)}
    except (OSError, ValueError):
        return set()


def with_listed(arguments: list[str]) -> list[str]:
    """Long lists of objects come in a file."""
    files = [word[1:] for word in arguments if word.startswith("@")]
    files.append(value_of(arguments, "--options-file", "-optf"))
    texts = [Path(file).read_text("utf-8", "surrogateescape") for file in files if Path(file).is_file()]
    return [*arguments, *(word.strip("\"'") for text in texts for word in text.split())]


def write(output: Path, marks: set[str], flags: list[str], settings: Settings) -> None:
    text = "".join(f"WHEELKIT_STUB_{mark}\n" for mark in sorted(marks))
    code = f"__attribute__((used)) static const char marks[] = {json.dumps(text)};{'' if flags else PROGRAM}"
    notes = f"-DNOTES={json.dumps(settings['needed'], ensure_ascii=False)}"
    command = [settings["gcc"], "-w", "-fPIC", notes, *flags, "-x", "c", "-", "-o", output]
    subprocess.run(command, input=code.encode(), check=True)


def name_of(source: Path, output: Path, settings: Settings) -> str:
    """The same in every attempt. An object's path may have its source's whole path in it, and so a random part."""
    paths = os.path.relpath(source), os.path.relpath(output)
    name = " ".join(path for path in paths if settings["random_part"] not in path)
    return re.sub(r"\btmp\w{8}\b", "tmp", name or source.name)


def for_object(given: str, output: Path, arguments: list[str], settings: Settings) -> int:
    source = Path(given)
    # Other compiles read a precompiled header.
    if not source.is_file() or output.suffix in (".gch", ".pch") or may_be_a_probe(source, output, settings):
        return RUN_THE_COMPILER
    name = name_of(source, output, settings)
    mark = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    # A file that the survey did not see has no shard.
    is_left_out = mark not in settings["compiled"] and (settings["is_survey"] or mark in settings["others"])
    entry = {"mark": mark, "source": given, "name": name, "size": source.stat().st_size}
    with Path(settings["record"]).open("a") as record:
        record.write(f"{json.dumps(entry)}\n")
    if is_left_out:
        write(output, {mark}, ["-c"], settings)
        if dependencies := value_of(arguments, "-MF", "--dependency-output"):
            Path(dependencies).write_text("")
    return WRITTEN if is_left_out else RUN_THE_COMPILER


def for_link(output: Path, arguments: list[str], settings: Settings) -> int:
    words = with_listed(arguments)
    inputs = {Path(word) for word in words if re.fullmatch(r"[^-].*\.(o|obj|a|so[.\d]*)", word)} - {output}
    folders = [word[2:] for word in words if word.startswith("-L")]
    names = [f"lib{word[2:]}.{suffix}" for word in words if word.startswith("-l") for suffix in ("a", "so")]
    inputs |= {Path(folder, name) for folder in folders for name in names}
    # torch's and CUDA's libraries are gigabytes, and hold none.
    marks = {mark for file in inputs if is_in_build(file, settings) for mark in marks_in(file)}
    if not marks:
        return RUN_THE_COMPILER
    if not is_in_build(output, settings):  # where a later build could find it
        with Path(settings["needed"]).open("a") as needed:
            needed.writelines(f"{mark}\n" for mark in marks)
        return FAIL
    is_shared = "-shared" in words or "--shared" in words
    flags = ["-shared"] if is_shared else ["-c"] if MAKES_NO_PROGRAM.intersection(words) else []
    write(output, marks, flags, settings)
    return WRITTEN


def main(settings: Settings, source: str, arguments: list[str]) -> int:
    output = value_of(arguments, "-o", "--output-file")
    if not COMPILES.intersection(arguments):
        return for_link(Path(output), arguments, settings) if output else RUN_THE_COMPILER
    if not source:
        return RUN_THE_COMPILER
    return for_object(source, Path(output or f"{Path(source).stem}.o"), arguments, settings)


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_bytes())
    sys.exit(main(given, os.environ.get("WHEELKIT_FILE", ""), sys.argv[2:]))
