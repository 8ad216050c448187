"""In a shard, write a stub in place of each object that another shard compiles.

A stub is a real ELF file with none of the project's code, and it never goes into the compile cache. Each
object has a mark: a short hash that identifies it on every machine. A stub holds the marks of the objects
that it replaces, and so does every file that is linked from it. If the build runs a stub program, that
program records its marks as needed and fails.
"""

import hashlib
import json
import mmap
import os
import re

from .arguments import INPUT, NVCC, Command
from .compiler import run_program
from .paths import is_below
from .settings import (
    ATTEMPT_DIR,
    BEGAN,
    DRIVER_DIR,
    NEEDED,
    OUTCOMES,
    SEEN,
    DriverSettings,
    add_record,
    record_path,
)

MARK_PATTERN = rb"WHEELKIT_STUB_([0-9a-f]{16})"
_CUDA_LIBRARY = r"(?:^-l:?(?:lib)?|/lib)(?:cuda|cudart|cublas|cufft|nvrtc)(?:_static)?(?:$|\.so|\.a)"
# A smaller C or C++ file that the build itself has written may be a probe: a test of the compiler.
_MAX_PROBE_BYTES = 4096
_SIGNS_OF_PYBIND11 = (b"PYBIND11_MODULE", b"<torch/extension.h>", b"<torch/python.h>")
# An explicit template instantiation, either written out or as a macro call that is alone on its line.
_INSTANTIATION = rb"(?m)^(?:template +[a-z_]|[A-Z_]+\(.*\);?\s*$)"
_STUB_MAIN = """
#include <fcntl.h>
#include <unistd.h>
int main(void) { write(open(NOTES, O_WRONLY | O_APPEND | O_CREAT, 0600), marks, sizeof marks - 1); return 1; }
"""


def try_stub(command: Command, settings: DriverSettings) -> int | None:
    """Write an ELF file without code as the output and return an exit status, or None if the compiler must run."""
    if settings.stops_at_nvcc:
        if command.syntax is NVCC and command.source and not _is_in_probe_directory():
            add_record(OUTCOMES, f"nvcc {command.source}")
            return 1
        if any(re.search(_CUDA_LIBRARY, word) for word in command.words):
            add_record(OUTCOMES, f"links_cuda {command.output}")
    if command.makes_object and command.source:
        return _try_stub_object(command, settings)
    if not command.makes_object and command.output:
        return _try_stub_link(command, settings)
    return None


def _is_in_probe_directory() -> bool:
    """Return whether the working directory is one where CMake or Meson tests the compiler, even with no -o."""
    return os.path.basename(os.getcwd()).startswith(("CompilerId", "meson-private"))


def _try_stub_object(command: Command, settings: DriverSettings) -> int | None:
    """Record that the build asked for an object, and write a stub for it unless this shard compiles it."""
    source, output = command.source, command.output
    is_precompiled_header = output.endswith((".gch", ".pch"))  # other compiles read it, so it must be real
    if not os.path.isfile(source) or is_precompiled_header or _may_be_probe(command, settings):
        return None

    name = _stable_object_name(source, output)
    mark = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    _record_seen_file(source, name, mark)
    if mark in settings.compiled:
        return None
    # A file that the survey did not see belongs to no shard, and so is compiled.
    if not settings.is_survey and mark not in settings.left_to_others:
        return None

    dependency_file = command.value("-MF")
    if dependency_file:
        open(dependency_file, "w").close()
    return _write_stub(output, {mark}, ["-c"], settings)


def _record_seen_file(source: str, name: str, mark: str) -> None:
    """Record an object, with the facts from which `compile/shards.py` estimates its compile time."""
    with open(source, "rb") as file:
        text = file.read()
    facts = {
        "mark": mark,
        "source": source,
        "name": name,
        "size": len(text),
        "is_binding": any(sign in text for sign in _SIGNS_OF_PYBIND11),
        "instantiations": len(re.findall(_INSTANTIATION, text)),
    }
    add_record(SEEN, json.dumps(facts))


def _try_stub_link(command: Command, settings: DriverSettings) -> int | None:
    """Write a stub as a link's output if an input holds one, and return an exit status. Otherwise return None."""
    marks: set[str] = set()
    for path in _link_inputs(command):
        if _is_in_build(path, settings):  # torch's and CUDA's libraries are gigabytes, and hold no marks
            marks |= _marks_in(path)
    if not marks:
        return None
    if not _is_in_build(command.output, settings):  # a later build could find a stub there
        add_record(NEEDED, "\n".join(marks))
        return 1

    if command.has("-shared"):
        flags = ["-shared"]
    elif command.has("-dlink", "-lib", "-r"):
        flags = ["-c"]
    else:
        flags = []
    return _write_stub(command.output, marks, flags, settings)


def _link_inputs(command: Command) -> set[str]:
    """Return every path that a link command may read. Some of them may not exist."""
    paths = set(command.values(INPUT))
    for linker_words in command.values("-Wl,", "-Xlinker"):
        paths.update(linker_words.split(","))
    paths.discard(command.output)
    for folder in command.values("-L"):
        for library in command.values("-l"):
            paths.update([f"{folder}/lib{library}.a", f"{folder}/lib{library}.so"])
    return paths


def _is_in_build(path: str, settings: DriverSettings) -> bool:
    """Return whether a path lies in the project's copy or in the build's temporary directory."""
    real_path = os.path.realpath(path)
    return is_below(real_path, settings.source) or is_below(real_path, settings.temporary)


def _may_be_probe(command: Command, settings: DriverSettings) -> bool:
    """Return whether a compile might be the build's test of the compiler.

    A stub would give such a test the wrong answer, so this says yes more often than `main._is_probe`.
    """
    if not _is_in_build(command.output, settings):
        return True
    if re.search(r"\.(dir|p)/", os.path.abspath(command.output)):  # a target of CMake or Meson
        return False
    if not is_below(os.path.realpath(command.output), settings.source):
        return True
    status = os.stat(command.source)
    is_generated = status.st_ctime_ns > os.stat(record_path(BEGAN)).st_ctime_ns
    return is_generated and not command.source.endswith(".cu") and status.st_size < _MAX_PROBE_BYTES


def _stable_object_name(source: str, output: str) -> str:
    """Return a name for an object that is the same in every attempt and on every machine."""
    # An object's path may contain its source's absolute path, and so the attempt's random name.
    attempt_name = f"/{os.path.basename(ATTEMPT_DIR)}/"
    paths = [os.path.relpath(source), os.path.relpath(output)]
    name = " ".join(path for path in paths if attempt_name not in path)
    return re.sub(r"\btmp\w{8}\b", "tmp", name or os.path.basename(source))


def _marks_in(path: str) -> set[str]:
    """Return the ids (marks) of the stubs in an object, archive or library. An unreadable file has none."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content[:8] != b"!<thin>\n":
                return {mark.decode() for mark in re.findall(MARK_PATTERN, content)}
            members = re.findall(rb"([^\n]+\.o)/\n", content)  # a thin archive only names its members
    except (OSError, ValueError):
        return set()
    marks: set[str] = set()
    for member in members:
        marks |= _marks_in(os.path.join(os.path.dirname(path), os.fsdecode(member)))
    return marks


def _write_stub(output: str, marks: set[str], flags: list[str], settings: DriverSettings) -> int:
    """Compile a stub for the objects with these ids, and return gcc's exit status. No `flags` makes a program."""
    text = "".join(f"WHEELKIT_STUB_{mark}\n" for mark in sorted(marks))
    code = f"__attribute__((used)) static const char marks[] = {json.dumps(text)};"
    if not flags:
        code += _STUB_MAIN
    with open(f"{DRIVER_DIR}/stub-{os.getpid()}.c", "w") as source:
        source.write(code)
    define_record = f"-DNOTES={json.dumps(record_path(NEEDED), ensure_ascii=False)}"
    argv = [settings.stub_compiler, "-w", "-fPIC", define_record, *flags, source.name, "-o", output]
    return run_program(settings.stub_compiler, argv, dict(os.environ)).status
