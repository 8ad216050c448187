"""Import modules and open libraries under the target's Python, and keep a journal of what happens.

This script is never imported. Its argument is the directory that `probe.py` prepared, and that module describes the
files in it. The journal is written event by event, since any step may kill the process.

It must run on Python 3.10. Add no imports: a library that this script loads would hide a wheel's failure to find it.
"""
# ruff: noqa: PTH123 (pathlib is slow to import under the emulator)

import _thread
import ctypes
import gc
import importlib
import os
import signal
import sys
from importlib.machinery import PathFinder

FOLDER = sys.argv[1]
with open(f"{FOLDER}/plan", encoding="ascii") as plan:
    STEPS, TIMEOUT, CPU_LIMIT, CXX_RUNTIME, ROOT = eval(plan.read())  # the fields of probe.ProbePlan
JOURNAL = os.open(f"{FOLDER}/journal", os.O_WRONLY | os.O_APPEND)
OUTPUT = os.open(f"{FOLDER}/output", os.O_WRONLY | os.O_APPEND)
MAIN_PROCESS = os.getpid()
MAIN_THREAD = _thread.get_ident()
QUESTION_LOCK = _thread.allocate_lock()
SUBNORMAL = 5e-324

# A failed step: its error text, the imports that were under way, and the module that was not found.
Failure = tuple[str, list[str], "str | None"]

libc = ctypes.CDLL(None)
# libc's dlopen is called directly, since ctypes.CDLL always binds all symbols at once.
dlopen = libc.dlopen
dlopen.restype = ctypes.c_void_p
dlerror = libc.dlerror
dlerror.restype = ctypes.c_char_p

original_float_mode = ctypes.create_string_buffer(64)  # a fenv_t
import_stack: list[str] = []  # the imports that are under way, the outermost first
import_settings_at_start: object = None  # set only while the first step runs


def import_settings() -> object:
    """Return the state that a wheel's Python code could change to make torch import differently."""
    # These are packages that code put in sys.modules by hand, to hide or replace the real ones.
    replaced = []
    for name, module in list(sys.modules.items()):
        if "." in name:
            continue
        spec = getattr(module, "__spec__", None)
        if getattr(spec, "name", None) != name and name not in sys.stdlib_module_names:
            replaced.append(name)
    return dict(os.environ), list(sys.path), list(sys.meta_path), sys.getdlopenflags(), replaced


class LinkMap(ctypes.Structure):
    """The start of glibc's `struct link_map`, to which a dlopen handle points."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def mapped_files() -> list[str]:
    """Return the path of each file that ld.so has loaded into this process."""
    paths = []
    handle = dlopen(None, os.RTLD_LAZY)
    while handle:
        entry = LinkMap.from_address(handle)
        paths.append(os.fsdecode(entry.name or b""))
        handle = entry.next
    return paths


def mapped_wheel_files() -> list[str]:
    """Return the real paths of the loaded files that came from a wheel."""
    paths = (os.path.realpath(path) for path in mapped_files() if "/" in path)
    return [path for path in paths if path.startswith(ROOT)]


def write(*event: object) -> None:
    """Append one event to the journal, the file from which `probe.py` reads the results."""
    os.write(JOURNAL, f"{event!a}\n".encode())


def restart_timers() -> None:
    """Give the next import or dlopen its full time. SIGALRM or SIGPROF ends the process when that is up."""
    signal.alarm(TIMEOUT)
    signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT)


def ask(kind: str, name: str) -> bool:
    """Send a request to `probe.py`, and return whether it says yes. If it says to restart, end this process."""
    if os.getpid() != MAIN_PROCESS:
        return False
    with (
        QUESTION_LOCK,
        open(f"{FOLDER}/questions", "wb", buffering=0) as questions,
        open(f"{FOLDER}/answers", "rb", buffering=0) as answers,
    ):
        signal.alarm(0)  # the answer may take a download, which must not count as a hang
        questions.write(f"{(kind, name)!a}\n".encode())
        answer = answers.read(1)
        restart_timers()
    if answer == b"r":
        write("restart")
        os._exit(0)
    return answer == b"y"


def check_float_mode(culprit: str) -> None:
    """If the CPU now flushes subnormal floats to zero, record `culprit` as the cause, and restore the mode.

    Without the undoing, one library's change would hide the next one's.
    """
    if SUBNORMAL * 1.0 == 0.0:
        write("flushes", culprit)
        libc.fesetenv(original_float_mode)


class OnDemandFinder:
    """The last finder on sys.meta_path. It asks for the requirement that holds what no other finder found."""

    @staticmethod
    def find_spec(name: str, path: "list[str] | None" = None, target: object = None) -> object:
        """Return the spec of a module after having its requirement installed, or None if none holds it."""
        if not ask("module", name):
            return None
        importlib.invalidate_caches()
        return PathFinder.find_spec(name, path)

    @staticmethod
    def find_distributions(context: object = None) -> object:
        """Return the metadata of a project for importlib.metadata, after having that project installed."""
        name = getattr(context, "name", None)
        if not name or not ask("project", name):
            return ()
        return PathFinder.find_distributions(context)  # type: ignore[arg-type]


def hide_host_libraries(event: str, arguments: tuple[object, ...]) -> None:
    """Make ctypes fail to open a library that this machine has, but users' machines may lack. It is an audit hook."""
    if event != "ctypes.dlopen":
        return
    if not isinstance(arguments[0], (str, bytes, os.PathLike)) or not arguments[0]:
        return
    name = os.fsdecode(arguments[0])
    if "/" in name and os.path.realpath(name).startswith(ROOT):
        return  # it is from a wheel
    if dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD):
        return  # it is loaded already
    if not ask("library", name):
        raise OSError(f"{name}: cannot open shared object file: No such file or directory")


def install_hooks() -> None:
    """Hook into Python to record each import, install requirements on demand, and hide this machine's libraries."""
    # Every import passes through this function of importlib's, even one that is made from C.
    machinery = sys.modules["_frozen_importlib"]
    find_and_load = machinery._find_and_load_unlocked

    def find_and_load_recorded(name: str, *args: object, **kwargs: object) -> object:
        """Import a module, with a fresh timeout. Record the import, and any change that it makes to the float mode."""
        if os.getpid() != MAIN_PROCESS or _thread.get_ident() != MAIN_THREAD:
            return find_and_load(name, *args, **kwargs)
        if import_stack:
            check_float_mode(import_stack[-1])
        if name == "torch" and import_settings() == import_settings_at_start:
            ask("torch", "\0".join(mapped_wheel_files()))  # a process that has imported torch may take over
        import_stack.append(name)
        write("importing", import_stack)
        restart_timers()
        try:
            return find_and_load(name, *args, **kwargs)
        except BaseException as error:
            vars(error).setdefault("_importing", list(import_stack))  # the innermost import sets it
            raise
        finally:
            check_float_mode(import_stack.pop())
            write("importing", import_stack)

    vars(machinery)["_find_and_load_unlocked"] = find_and_load_recorded
    sys.meta_path.append(OnDemandFinder)  # type: ignore[arg-type]
    sys.addaudithook(hide_host_libraries)


def exception_chain(error: BaseException) -> list[BaseException]:
    """Return an exception, followed by each one that led to it."""
    chain = [error]
    while True:
        last = chain[-1]
        cause = last.__context__ if last.__cause__ is None else last.__cause__
        # Compare by identity, since a project's exception may raise when it is tested for equality or truth.
        if cause is None or any(cause is seen for seen in chain):
            return chain
        chain.append(cause)


def one_line_text(error: BaseException) -> str:
    """Return an exception's message on one line."""
    try:
        return " ".join(str(error).split())
    except Exception:
        return "(its text cannot be printed)"


def absent_module(chain: list[BaseException], text: str) -> "str | None":
    """Return the module that a failed import did not find, if that is why it failed."""
    name = next((error.name for error in chain if isinstance(error, ModuleNotFoundError)), None)
    if not name and "(unknown location)" in text:
        # `from namespace import project` fails with: cannot import name 'project' from 'namespace' (unknown location)
        pieces = text.partition("cannot import name '")[2].split("'")
        if len(pieces) > 2:
            return f"{pieces[2]}.{pieces[0]}"
    return name


def try_import(name: str) -> "Failure | None":
    """Import a module, and return the failure, if any."""
    try:
        importlib.import_module(name)
    except BaseException as raised:
        chain = exception_chain(raised)
        text = "\n".join(f"{type(error).__name__}: {one_line_text(error)}" for error in chain)
        return text, vars(raised).get("_importing", [name]), absent_module(chain, text)
    return None


def try_dlopen(path: str) -> "Failure | None":
    """Open a library with all its symbols bound, and return the failure, if any."""
    if not dlopen(os.fsencode(path), os.RTLD_NOW):
        return os.fsdecode(dlerror() or b"dlopen failed"), [], None
    check_float_mode(path)
    return None


def import_torch_and_wait() -> list[str]:
    """Import torch, wait until the wheel is built, and return the modules and files that are to be loaded."""
    ask("started", str(os.getpid()))
    if try_import("torch"):
        os._exit(1)
    if not ask("steps", "\0".join(mapped_wheel_files())):
        os._exit(1)
    importlib.invalidate_caches()
    with open(f"{FOLDER}/steps", encoding="ascii") as file:
        return list(eval(file.read()))


def is_within(module: str, package: str) -> bool:
    """Return whether a module is a package, or is inside it."""
    return f"{module}.".startswith(f"{package}.")


def main() -> None:
    """Import each module and dlopen each file that the plan lists, and write each result to the journal."""
    global import_settings_at_start
    gc.disable()  # the process is short, and this saves a twentieth of torch's import
    # A program that the wheel starts must not keep tms-wheelkit's pipes open, nor preload the target's libraries.
    os.dup2(OUTPUT, 1)
    os.dup2(OUTPUT, 2)
    os.environ.pop("LD_PRELOAD", None)
    sys.argv[:] = [""]
    libc.fegetenv(original_float_mode)
    if CXX_RUNTIME:
        dlopen(os.fsencode(CXX_RUNTIME), os.RTLD_LAZY)
    if not sys.flags.no_site:  # with -S, the steps only open files
        install_hooks()
    mapped = mapped_files()
    write("mapped", mapped)
    if STEPS:
        import_settings_at_start = import_settings()
        steps = STEPS
    else:
        steps = import_torch_and_wait()

    failed_packages: list[str] = []
    for step in steps:
        if any(is_within(step, package) for package in failed_packages):
            continue
        write("step", step, os.fstat(OUTPUT).st_size)
        restart_timers()
        failure = try_dlopen(step) if step.startswith("/") else try_import(step)
        if failure:
            _, under_way, _ = failure
            failed_packages += [name for name in under_way if is_within(step, name)]
        import_settings_at_start = None
        mapped_before = set(mapped)
        mapped = mapped_files()
        write("mapped", [path for path in mapped if path not in mapped_before])
        write("done", failure, os.fstat(OUTPUT).st_size)
    # Skip the destructors: they may wait for a GPU, and are no part of loading.
    os._exit(0)


if __name__ == "__main__":
    main()
