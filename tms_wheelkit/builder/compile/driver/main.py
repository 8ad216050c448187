"""Handle one call of a compiler: parse it, rewrite it, look it up in the cache, wait for a slot, and run it.

A launcher script passes these arguments: its role, the real program, its own path, and then the arguments of
the call. The role is "gcc", "nvcc", or "nvcc-part" for a tool that nvcc runs, such as cicc.
"""

import os
import re
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import NoReturn

from . import next_pythons, paths
from .admission import KILLED_ALONE_MESSAGE, OUT_OF_MEMORY_PATTERN, estimate_memory, job_slot
from .arguments import GCC, INPUT, NVCC, Command, InvalidCommand, parse_with_options_files, split_words
from .compiler import NOTES_VARIABLE, PARENT_VARIABLE, Parent, ProgramResult, RealCompiler, run_program
from .gcc_flags import asks_for_native_cpu, rewrite_for_gcc
from .key import CompileKey, record_nvcc_pass, with_read_lists
from .nvcc_flags import rewrite_for_nvcc
from .passes import Uncacheable, read_bytes
from .settings import ATTEMPT_DIR, COMMANDS, OUTCOMES, PEAKS, DriverSettings, add_record, read_settings
from .store import CcacheStore, CompileCacheEntry
from .stubs import try_stub

# Where CMake and Meson put their probes: the small compiles with which they test the compiler.
_PROBE_DIRS = ("/CMakeScratch/", "/CMakeTmp/", "/CompilerId", "/meson-private/")
# These are in the paths of what CMake and Meson link. Both start their programs through the emulator.
_BUILD_SYSTEM_DIRS = ("/CMakeFiles/", "/meson-private/", ".p/")


def main() -> NoReturn:
    """Handle the compiler call in `sys.argv`, and exit with its status."""
    # Python's own handling of these signals would print a traceback, or be inherited by the compiler.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    role, program, launcher, *words = sys.argv[1:]
    try:
        compiler = RealCompiler(program, name=launcher, first_flags=[], environment=_original_environment())
        status = _handle_call(role, compiler, words, read_settings())
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError as error:
        sys.exit(f"tms-wheelkit: error: {error}")
    os._exit(status)  # Python's own clean-up would only cost time


def _original_environment() -> dict[str, str]:
    """Return the environment that this process was started with. Python may have added LC_CTYPE since."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
    return {name: value for name, _, value in entries if name}


def _handle_call(role: str, compiler: RealCompiler, words: list[str], settings: DriverSettings) -> int:
    """Parse and rewrite a call, and run it in the way that suits its caller. Return the exit status."""
    parent = compiler.environment.get(PARENT_VARIABLE)
    if role == "nvcc-part":
        if parent == Parent.NVCC:
            return _run_nvcc_tool(compiler, _rewrite_for_nvcc_tool(words, settings))
        _exec_unparsed(compiler, words)
    if parent == Parent.GCC:  # link-time optimization calls gcc again, with flags that are already rewritten
        _exec_unparsed(compiler, words)

    try:
        if role == "nvcc":
            compiler, command = _prepare_nvcc(compiler, words, settings)
        else:
            compiler, command = _prepare_gcc(compiler, words, settings)
    except InvalidCommand:
        _exec_unparsed(compiler, words)

    if parent and role == "gcc":
        return _run_as_host_compiler(compiler, command, settings)
    return _run_for_build(compiler, command, settings)


def _exec_unparsed(compiler: RealCompiler, words: list[str]) -> NoReturn:
    """Replace this process with the real program, which gets exactly these arguments."""
    os.execve(compiler.program, [compiler.name, *words], compiler.environment)


def _prepare_gcc(
    gcc: RealCompiler, words: list[str], settings: DriverSettings
) -> tuple[RealCompiler, Command]:
    """Return gcc with this run's prefix maps, and the parsed and rewritten command."""
    command = parse_with_options_files(words, GCC)
    if asks_for_native_cpu(command) and command.source and not _is_probe(command, settings):
        add_record(OUTCOMES, f"native {command.source}")
    if _links_program_for_script(command):
        add_record(OUTCOMES, f"programs {command.output}")
    # These go first, so that a project's own prefix maps win.
    maps = [f"-ffile-prefix-map={folder}={name}" for folder, name in settings.prefix_maps.items()]
    return gcc._replace(first_flags=maps), rewrite_for_gcc(command, settings)


def _links_program_for_script(command: Command) -> bool:
    """Return whether a gcc command links a program that a shell or make may try to run."""
    inputs = command.values(INPUT)
    if not inputs or command.has("-c", "-S", "-E", "-M", "-MM", "-fsyntax-only", "-shared", "-r"):
        return False
    files = [os.path.abspath(path) for path in (command.output or "a.out", *inputs)]
    return not any(folder in file for folder in _BUILD_SYSTEM_DIRS for file in files)


def _prepare_nvcc(
    nvcc: RealCompiler, words: list[str], settings: DriverSettings
) -> tuple[RealCompiler, Command]:
    """Return nvcc with the environment to run it in, and the parsed and rewritten command."""
    environment = dict(nvcc.environment)
    # The flags in these variables may name GPUs too, so they move into the command.
    before = _split_nvcc_variable(environment.pop("NVCC_PREPEND_FLAGS", ""))
    after = _split_nvcc_variable(environment.pop("NVCC_APPEND_FLAGS", ""))
    command = rewrite_for_nvcc(parse_with_options_files([*before, *words, *after], NVCC), settings)
    environment[PARENT_VARIABLE] = Parent.NVCC_ANSWERS if command.is_question else Parent.NVCC
    # nvcc looks for its tools beside its name, and would not follow a link.
    return nvcc._replace(name=nvcc.program.removesuffix("-real"), environment=environment), command


def _split_nvcc_variable(flags: str) -> list[str]:
    """Split the value of NVCC_APPEND_FLAGS or NVCC_PREPEND_FLAGS as nvcc does: quotes stay in the words."""
    return [word.as_written for word in split_words(flags, NVCC.quotes)]


def _rewrite_for_nvcc_tool(words: list[str], settings: DriverSettings) -> list[str]:
    """Return the arguments of cicc, cudafe++ or nvlink without the names of this run's directories.

    The first two hash the source's path into the names of anonymous namespaces. nvlink records its -L paths.
    """
    rewritten = []
    for previous, word in zip(["", *words], words, strict=False):
        if previous == "--orig_src_path_name":
            word = os.fsdecode(paths.apply_prefix_maps(os.fsencode(word), settings))
        elif word.startswith("-L/"):
            word = f"-L{paths.stable_path(word[2:], settings)}"
        rewritten.append(word)
    return rewritten


def _run_nvcc_tool(tool: RealCompiler, words: list[str]) -> int:
    """Run cicc, cudafe++ or nvlink, and return the exit status."""
    ptx_files = [word for previous, word in pairwise(words) if previous == "-o" and word.endswith(".ptx")]
    has_line_info = "-generate-line-info" in words or "-g" in words
    if not (ptx_files and has_line_info):
        _exec_unparsed(tool, words)
    status = run_program(tool.program, [tool.name, *words], tool.environment).status
    if status == 0:
        paths.fix_source_dates(ptx_files[0])
    return status


def _run_as_host_compiler(gcc: RealCompiler, command: Command, settings: DriverSettings) -> int:
    """Run a gcc command that comes from nvcc, and return the exit status.

    nvcc's whole run is cached and holds a job slot, so this call needs neither.
    """
    parent = gcc.environment[PARENT_VARIABLE]
    notes_dir = gcc.environment.get(NOTES_VARIABLE)
    output = command.output
    is_pass = command.has("-E") and output.endswith((".ii", ".i"))
    if parent == Parent.NVCC_LISTS_INPUTS and is_pass:
        try:
            record_nvcc_pass(gcc, command, settings)
        except Uncacheable:
            return 1
        paths.stabilize_line_markers(output, settings)
        return 0

    if any(word.startswith("-flto") for word in command.words):
        # nvcc defines its device code in inline assembly, which link-time optimization separates from its users.
        command = command.plus("-fno-lto")
    if command.source.endswith(".cudafe1.cpp"):
        # nvcc's temporary files lie beside the object, often in a directory that is named after one Python.
        name = os.path.basename(output)
        for prefix in (output, name):
            command = command.plus(f"-fdebug-prefix-map={prefix}.=/nvcc/{name}.")
    if parent == Parent.NVCC and notes_dir and (is_pass or command.makes_object):
        command = with_read_lists(command, notes_dir, list_headers=True)
    if parent != Parent.NVCC or not is_pass:
        gcc.replace_process(command)

    result = gcc.run(command, capture_stdout=False)
    sys.stderr.buffer.write(result.stderr)
    if result.status == 0:
        paths.stabilize_line_markers(output, settings)
    return result.status


def _run_for_build(compiler: RealCompiler, command: Command, settings: DriverSettings) -> int:
    """Run a command that comes from the project's build, and return the exit status."""
    if not command.is_question:  # an answer, such as the include directories for CMake, needs absolute paths
        command = paths.with_stable_paths(command, settings)
        # Compilers write $PWD into debug information, if it leads to the working directory.
        compiler = compiler.with_variables({"PWD": "/proc/self/cwd"})
        if settings.stub_compiler and not _is_probe(command, settings):
            status = try_stub(command, settings)
            if status is not None:
                return status
        add_record(COMMANDS, " ".join([os.path.basename(compiler.name), *command.words]))

    # A compiler that reads from a pipe takes no slot: it would wait for the compiler that writes to the pipe.
    if any(path in ("-", "/dev/stdin") or path.startswith("/dev/fd/") for path in command.values(INPUT)):
        compiler.replace_process(command)
    if command.is_question or not command.source:
        with job_slot(settings):
            compiler.replace_process(command)

    status, is_worth_repeating = _compile_or_reuse(compiler, command, settings)
    if is_worth_repeating:
        _compile_for_next_pythons(compiler, command, settings)
    return status


def _is_probe(command: Command, settings: DriverSettings) -> bool:
    """Return whether a command is a build system's test of the compiler, which is not counted or stubbed."""
    output = os.path.abspath(command.output)
    if any(folder in output for folder in _PROBE_DIRS):
        return True
    if os.path.basename(output).partition(".")[0] == "conftest":  # autoconf's
        return True
    is_cmake_target = ".dir/" in output.partition("/CMakeFiles/")[2]
    is_meson_target = ".p/" in output
    if is_cmake_target or is_meson_target or not command.source:
        return False
    return paths.is_below(os.path.realpath(command.source), settings.temporary)


def _compile_or_reuse(
    compiler: RealCompiler, command: Command, settings: DriverSettings, *, is_counted: bool = True
) -> tuple[int, bool]:
    """Take the command's object from the cache, or else compile it and store it.

    Return the exit status, and whether the file is worth compiling ahead for the Python versions built next.
    With `is_counted` false, the outcome is left out of the build's records.
    """
    is_probe = _is_probe(command, settings)
    start_time = time.monotonic()

    def count(outcome: str) -> None:
        """Record the outcome for this source file, unless the compile is uncounted or only tests the compiler."""
        if is_counted and not is_probe:
            add_record(OUTCOMES, f"{outcome} {command.source}")

    with _notes_directory() as notes_dir:
        key = _make_key(compiler, command, settings, notes_dir)
        if not key:
            result = _compile(compiler, command, settings, is_probe=is_probe, capture_stdout=False)
            count("failed" if result.status else "compiled")
            return result.status, False

        store = CcacheStore(str(key), settings, notes_dir, compiler.environment)
        entry = store.get()
        if entry:
            _write_object(command.output, entry.content)
            _print_output(entry.stdout, entry.stderr)
            count("reused")
            return 0, False

        compiler = compiler.with_variables({NOTES_VARIABLE: notes_dir})
        if command.syntax is GCC:
            command = with_read_lists(command, notes_dir, list_headers=False)
        result = _compile(compiler, command, settings, is_probe=is_probe, capture_stdout=True)
        count("failed" if result.status else "compiled")
        if result.status or not key.covers_the_compile():
            return result.status, False

        store.put(CompileCacheEntry(read_bytes(command.output), result.stdout, result.stderr))
        count("stored")
        is_slow = time.monotonic() - start_time >= next_pythons.MIN_COMPILE_SECONDS
        return 0, is_slow and next_pythons.differs_by_python(command, key.files, settings)


def _make_key(
    compiler: RealCompiler, command: Command, settings: DriverSettings, notes_dir: str
) -> CompileKey | None:
    """Return the command's cache key, or None if the cache is off or the compile cannot be cached."""
    with suppress(Uncacheable), job_slot(settings):  # making a key may run the preprocessor
        if settings.ccache:
            return CompileKey(compiler, command, settings, notes_dir)
    return None


def _compile_for_next_pythons(compiler: RealCompiler, command: Command, settings: DriverSettings) -> None:
    """Fork a process that compiles this file into the cache for each Python version that is built later."""
    if os.fork() != 0:
        return
    try:
        next_pythons.detach_from_build()
        for next_command in next_pythons.commands_when_idle(command, settings):
            _compile_or_reuse(compiler, next_command, settings, is_counted=False)
    finally:
        os._exit(0)


def _compile(
    compiler: RealCompiler,
    command: Command,
    settings: DriverSettings,
    *,
    is_probe: bool,
    capture_stdout: bool,
) -> ProgramResult:
    """Run the compiler and print its output. A configure check (`is_probe`) waits for a job slot, not memory."""
    if is_probe:
        with job_slot(settings):
            result = compiler.run(command, capture_stdout=capture_stdout)
    else:
        result = _compile_within_memory(compiler, command, settings, capture_stdout=capture_stdout)
    _print_output(result.stdout, result.stderr)
    return result


def _compile_within_memory(
    compiler: RealCompiler, command: Command, settings: DriverSettings, *, capture_stdout: bool
) -> ProgramResult:
    """Run the compiler once there is memory for it. If it runs out of memory, run it again alone."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # so that the kernel kills a compiler, and not the build
    source = command.source
    with_threads = command
    if command.syntax is NVCC:
        with_threads = command.plus(f"--threads={settings.nvcc_threads}")
    with job_slot(settings, memory_needed=lambda: estimate_memory(source, settings)):
        result = compiler.run(with_threads, capture_stdout=capture_stdout)
        _record_peak_memory(result, source)
    if not _ran_out_of_memory(result):
        return result

    add_record(OUTCOMES, f"killed {source}")
    with job_slot(settings, memory_needed=lambda: settings.memory):
        result = compiler.run(command, capture_stdout=capture_stdout)
        _record_peak_memory(result, source)
    if not _ran_out_of_memory(result):
        return result
    message = os.fsencode(f"{KILLED_ALONE_MESSAGE}{os.path.basename(source)}\n")
    return result._replace(stderr=result.stderr + message)


def _ran_out_of_memory(result: ProgramResult) -> bool:
    """Return whether a compiler was killed, or failed with a message about memory."""
    if result.status == 128 + signal.SIGKILL:
        return True
    return bool(result.status and re.search(OUT_OF_MEMORY_PATTERN.encode(), result.stderr, re.MULTILINE))


def _record_peak_memory(result: ProgramResult, source: str) -> None:
    """Record the most memory that the finished compiler used, for later estimates."""
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    if _ran_out_of_memory(result):
        add_record(PEAKS, f"{2 * peak} {source}")  # it needed more than it got
    elif result.status == 0:
        add_record(PEAKS, f"{peak} {source}")


@contextmanager
def _notes_directory() -> Iterator[str]:
    """Yield a new temporary directory, in which the steps of one compile list the files that they read."""
    folder = f"{ATTEMPT_DIR}/notes/{os.urandom(8).hex()}"
    os.makedirs(folder)
    try:
        yield folder
    finally:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)


def _write_object(path: str, content: bytes) -> None:
    """Write an object as a new file, as the assembler does, so that a hard link to the old one is unchanged."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    with open(path, "wb") as file:
        file.write(content)


def _print_output(stdout: bytes, stderr: bytes) -> None:
    sys.stdout.buffer.write(stdout)
    sys.stderr.buffer.write(stderr)
