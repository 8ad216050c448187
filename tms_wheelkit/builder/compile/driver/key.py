"""Compute the compile cache's key by asking the compiler what it will run and read, not by reading its flags.

The key is a hash of:

- the command, without the directories that it searches and the directory that it writes to;
- the plan: the programs that the compiler will run and their arguments, from `gcc -###` or `nvcc --dryrun`;
- each file that the plan names, such as a program or an options file, and each file that those name;
- the preprocessed text of each pass (`passes.py`), and the contents of each file that went into it.

After a compile, `CompileKey.covers_the_compile` checks that the compiler read and wrote nothing else.
"""

import hashlib
import json
import os
import re
import stat
import time

from .arguments import DEPENDENCY_OPTIONS, GCC, INPUT, Command, split_words
from .compiler import NOTES_VARIABLE, PARENT_VARIABLE, Parent, RealCompiler
from .passes import PreprocessorPass, Uncacheable, ask, preprocess, read_bytes, without_directories
from .paths import apply_prefix_maps, is_below
from .settings import DRIVER_DIR, ENTRY_POINT, DriverSettings

_OPTIONS_WITH_UNNAMED_FILES = "-dumpbase -dumpdir -keep -clean -odir -time -fdevice-time-trace -ldir -noprof"
# The compilers' own tools read these environment variables, and no plan shows their effect.
_HIDDEN_VARIABLES = """
    DEPENDENCIES DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES AS_SECURE_LOG_FILE CICC_PATH USR_INCLUDE
    LLVM_OVERRIDE_PRODUCER"""
_HIDDEN_VARIABLE_PREFIXES = ("EDG_", "DUMP_KNOBS", "LIBNVVM", "NV_NVVM", "NVVM")
# The host code that nvcc generates includes these headers, which no pass over the source reads.
_NVCC_LATE_HEADERS = ("crt/host_runtime.h", "fatbinary_section.h")
_NVCC_LATE_INCLUDES = b"""
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include "crt/host_runtime.h"
#include "crt/host_runtime.h"
#include "fatbinary_section.h"
"""
_NVCC_TOOL_DIRS = ("bin", "nvvm/bin", "nvvm/lib64", "nvvm/libdevice")

# Files in the notes directory.
_PASSES_FILE = "passes"  # one line of JSON for each of nvcc's passes
_READ_LIST_PREFIX = "read-by-"  # each of these lists, in make's syntax, the files that one step read
ASSEMBLER_READ_LIST = "read-by-assembler"

# A regular file's inode, size and modification time, or None if there is no such file.
FileState = tuple[int, int, int] | None


class CompileKey:
    """The cache key of one compile. `str()` gives the hash.

    Making a key raises Uncacheable if no key can cover the compile. It also writes the dependency file if the
    command asks for one, since a cache hit will not run the compiler.
    """

    def __init__(
        self, compiler: RealCompiler, command: Command, settings: DriverSettings, notes_dir: str
    ) -> None:
        """Hash the command, the programs that it will run, its preprocessed text and the files that it reads."""
        _check_cacheable(command, compiler.environment)
        self._command = command
        self._settings = settings
        self._notes_dir = notes_dir
        self._hash = hashlib.sha256(settings.identity.encode())
        self._files: dict[str, FileState] = {}  # every path that the key depends on, even if it is absent
        self._named_file_hashes: list[bytes] = []
        self._old_output = _file_state(command.output)
        self._start_time = os.stat(notes_dir).st_mtime_ns  # from the same clock as the dates of files

        if command.syntax is GCC:
            passes = [preprocess(compiler, _with_explicit_dependency_file(command), settings, notes_dir)]
            plan = []
        else:
            passes = _nvcc_passes(compiler, command, notes_dir)
            plan = _nvcc_plan(compiler, command) + _nvcc_tools(compiler)

        self._add_words(without_directories(command).words)
        for one_pass in passes:
            self._add_words([one_pass.content_hash])
            self._files |= {path: _file_state(path) for path in one_pass.files if path not in self._files}
            plan += one_pass.plan
        self._check_no_file_just_changed()

        self._add_words(plan)
        self._preprocessed_files = set(self._files.values())
        self._add_named_files(plan)
        self._hash.update(b"".join(sorted(self._named_file_hashes)))

    def __str__(self) -> str:
        return self._hash.hexdigest()

    @property
    def files(self) -> list[str]:
        """The paths that the key depends on."""
        return list(self._files)

    def _check_no_file_just_changed(self) -> None:
        """Raise Uncacheable if a file was written while the key was made: its old text may have been hashed."""
        now = time.time_ns()
        for state in self._files.values():
            if state and self._start_time <= state[2] <= now:
                raise Uncacheable

    def _add_words(self, words: list[str]) -> None:
        self._hash.update(self._stable_digest(b"\0".join(map(os.fsencode, words))))

    def _stable_digest(self, content: bytes) -> bytes:
        """Return a hash of the content that does not depend on the names of this run's directories."""
        return hashlib.sha256(apply_prefix_maps(content, self._settings)).digest()

    def _add_named_files(self, words: list[str]) -> None:
        """Add to the key each file that a word, or part of a word, names, as in -Wa,@FILE.

        Every part is tried as a path, so this also works for options that the driver does not know.
        """
        candidates: set[str] = set()
        for word in words:
            candidates.update([word], re.split(r"[=,@]", word), word.split("=", 1))
        output = self._command.output
        candidates -= {output, os.path.basename(output), self._command.value("-MF")}
        for path in candidates:
            if path not in self._files and not is_below(path, self._settings.pinned_compilers):
                self._add_named_file(path)

    def _add_named_file(self, path: str) -> None:
        """Add a file to the key if it exists. If it is text, also add the files that it names."""
        state = _file_state(path)
        self._files[path] = state
        if not state or state in self._preprocessed_files:
            return
        with open(path, "rb") as file:
            is_program = file.read(4) == b"\x7fELF"
        if is_program:  # some are very large, so a program counts by its size and date
            _, size, mtime_ns = state
            content = b"%d %d" % (size, mtime_ns // 10**9)
        else:
            content = read_bytes(path)
        if ENTRY_POINT.encode() in content:  # a launcher of the driver, which names this machine's Python
            return
        self._named_file_hashes.append(self._stable_digest(os.fsencode(path) + b"\0" + content))
        if not is_program and b"\0" not in content:
            self._add_named_files([*split_words(os.fsdecode(content), GCC.quotes)])

    def covers_the_compile(self) -> bool:
        """Return whether the finished compile read only files that are in the key, and wrote only its object."""
        if _file_state(self._command.output) in (None, self._old_output):
            return False
        if any(_file_state(path) != state for path, state in self._files.items()):
            return False
        read_lists = [name for name in os.listdir(self._notes_dir) if name.startswith(_READ_LIST_PREFIX)]
        if ASSEMBLER_READ_LIST not in read_lists or not all(map(self._covers_read_list, read_lists)):
            return False
        return not self._wrote_file_named_after_source() and not self._wrote_file_named_after_object()

    def _covers_read_list(self, name: str) -> bool:
        """Return whether the key has every file in a dependency list that the preprocessor or assembler wrote."""
        listed = _read_dependency_file(f"{self._notes_dir}/{name}")
        files = [path for path in listed if os.path.exists(path)]  # temporary files are gone by now
        if name == ASSEMBLER_READ_LIST:  # it lists the source's name, and must list nothing else
            return set(files) <= {os.path.basename(self._command.source)}
        return set(map(_file_state, files)) <= set(self._files.values())

    def _wrote_file_named_after_source(self) -> bool:
        """Return whether the working directory has a new file such as k.c.sarif for the source k.c."""
        source = os.path.basename(self._command.source)
        for name in os.listdir("."):
            is_object_or_dependencies = ".o." in f"{name}." or name.endswith(".d")
            if name.startswith(f"{source}.") and not is_object_or_dependencies and self._is_new(name):
                return True
        return False

    def _wrote_file_named_after_object(self) -> bool:
        """Return whether the output directory has a new file such as k.dwo for the object k.o."""
        folder, output = os.path.split(self._command.output)
        stem = os.path.splitext(output)[0]
        for name in os.listdir(folder or "."):
            if not name.startswith(f"{stem}.") or name == output or name.endswith(".d"):
                continue
            # Another compile may be making k.cuda.o at the same time.
            if not name.startswith(f"{output}.") and ".o." in f"{name}.":
                continue
            if self._is_new(os.path.join(folder, name)):
                return True
        return False

    def _is_new(self, path: str) -> bool:
        """Return whether a file was written since the key was begun, and is not one of the key's inputs."""
        state = _file_state(path)
        if not state:
            return False
        return state[2] >= self._start_time and state not in self._files.values()


def _check_cacheable(command: Command, environment: dict[str, str]) -> None:
    """Raise Uncacheable unless the command makes one object from one source, with no hidden files or variables."""
    is_one_object = command.makes_object and len(command.values(INPUT)) == 1 and len(command.values("-o")) < 2
    if not is_one_object or not set(command.values("-x")) <= {"c", "c++", "cu"}:
        raise Uncacheable
    if any(path == "-" or path.startswith("/dev/") for path in command.values("-o", "-MF")):
        raise Uncacheable
    if command.has(*DEPENDENCY_OPTIONS) and not command.has("-MD", "-MMD"):  # which compilers may refuse
        raise Uncacheable
    if command.has(*_OPTIONS_WITH_UNNAMED_FILES.split()):
        raise Uncacheable
    hidden = _HIDDEN_VARIABLES.split()
    if any(name in hidden or name.startswith(_HIDDEN_VARIABLE_PREFIXES) for name in environment):
        raise Uncacheable


def with_read_lists(command: Command, notes_dir: str, *, list_headers: bool) -> Command:
    """Return a gcc command that also lists the files it reads, for `CompileKey.covers_the_compile`.

    The assembler always writes a list. With `list_headers`, the preprocessor does too.
    """
    command = command.plus(f"-specs={DRIVER_DIR}/assembler.specs")
    if list_headers:
        command = command.plus("-MD", "-MF", f"{notes_dir}/{_READ_LIST_PREFIX}{os.getpid()}")
    return command


def _nvcc_passes(nvcc: RealCompiler, command: Command, notes_dir: str) -> list[PreprocessorPass]:
    """Return nvcc's preprocessor passes, for the host and for each GPU.

    `nvcc -E` shows only the first GPU's pass, but `nvcc -M` runs them all. It runs them through its host
    compiler, which is this driver again, and that calls `record_nvcc_pass`.
    """
    # The generated code lies beside the object, so a header there would win over the toolkit's.
    output_dir = os.path.dirname(command.output)
    if any(os.path.exists(os.path.join(output_dir, name)) for name in _NVCC_LATE_HEADERS):
        raise Uncacheable
    command = _with_explicit_dependency_file(command)
    phase = "-MM" if command.has("-MMD") else "-M"
    question = command.without("-c", "-o", "-MD", "-MMD", "-objtemp").plus(phase)
    ask(nvcc.with_variables({PARENT_VARIABLE: Parent.NVCC_LISTS_INPUTS, NOTES_VARIABLE: notes_dir}), question)
    passes_file = f"{notes_dir}/{_PASSES_FILE}"
    if not os.path.exists(passes_file):  # the project's host compiler does not go through the driver
        raise Uncacheable
    return [PreprocessorPass(*json.loads(line)) for line in read_bytes(passes_file).splitlines()]


def record_nvcc_pass(gcc: RealCompiler, command: Command, settings: DriverSettings) -> None:
    """Preprocess for `nvcc -M`, save a description for the cache key, and write the output that nvcc reads."""
    if command.has(*DEPENDENCY_OPTIONS):
        raise Uncacheable
    notes_dir = gcc.environment[NOTES_VARIABLE]
    passes_file = f"{notes_dir}/{_PASSES_FILE}"
    passes = [preprocess(gcc, command, settings, notes_dir)]
    with open(command.output, "wb") as output:
        output.write(os.fsencode(passes[0].markers))

    if not os.path.exists(passes_file):  # the first pass also covers the headers of nvcc's generated code
        from_stdin = command.without(INPUT, "-o", "-include").plus("-U__CUDACC__", "-")
        late_pass = preprocess(gcc, from_stdin, settings, notes_dir, stdin=_NVCC_LATE_INCLUDES)
        passes.append(late_pass._replace(plan=[]))
    with open(passes_file, "a") as file:
        file.writelines(f"{json.dumps(one_pass)}\n" for one_pass in passes)


def _nvcc_plan(nvcc: RealCompiler, command: Command) -> list[str]:
    """Ask nvcc which programs it will run, and return their names and arguments as one list of words."""
    question = without_directories(command).plus("--dryrun")
    output = ask(nvcc.with_variables({PARENT_VARIABLE: Parent.NVCC_ANSWERS}), question)
    plan: list[str] = []
    for line in output.stderr.splitlines():
        if not line.startswith((b"#$ PATH=", b"#$ LD_LIBRARY_PATH=")):  # these differ between machines
            plan += split_words(os.fsdecode(line), quotes='"')
    return plan


def _nvcc_tools(nvcc: RealCompiler) -> list[str]:
    """Return the paths of the programs and libraries that nvcc compiles with."""
    cuda_home = os.path.dirname(os.path.dirname(nvcc.program))
    files = []
    for subdirectory in _NVCC_TOOL_DIRS:
        folder = f"{cuda_home}/{subdirectory}"
        if os.path.isdir(folder):
            files += [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    # Where NAME-real exists, NAME is only a launcher of the driver.
    return [path for path in files if f"{path}-real" not in files]


def _with_explicit_dependency_file(command: Command) -> Command:
    """Return the command with -MF and the dependency target spelled out, so that -o can be removed."""
    if not command.has("-MD", "-MMD"):
        return command
    if not command.has("-MF"):
        command = command.plus("-MF", f"{os.path.splitext(command.output)[0]}.d")
    if not command.has("-MT", "-MQ"):
        target_option = "-MQ" if command.syntax is GCC else "-MT"
        command = command.plus(target_option, command.output)
    return command


def _read_dependency_file(path: str) -> list[str]:
    """Return the prerequisites that a dependency file in make's syntax lists."""
    _, _, text = os.fsdecode(read_bytes(path)).partition(": ")
    text = text.replace("\\\n", " ").replace("$$", "$")
    if "\\" not in text:
        return text.split()  # much faster, and the usual case
    return list(split_words(text, quotes=""))


def _file_state(path: str) -> FileState:
    """Return a regular file's inode, size and modification time, or None for any other path."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
