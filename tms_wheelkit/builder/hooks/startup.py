"""Imported by the build's Python as it starts, to make this machine look like the one that is built for."""

from __future__ import annotations

import atexit
import os
import sys

# Every start of Python under the emulator pays for what is imported here, so the rest is imported where it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def is_foreign(path: str) -> bool:
    """Whether it is a program for the architecture that this Python sees, and so not for the real one."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return False
    machine = {"aarch64": 183, "x86_64": 62}[os.uname().machine]
    return header[:4] == b"\x7fELF" and int.from_bytes(header[18:], "little") == machine


def run_foreign_programs(subprocess: Any) -> None:
    """With no binfmt entry, the kernel refuses a program that the build has just compiled."""
    start = subprocess.Popen.__init__
    runner = os.environ["WHEELKIT_RUNNER"]

    def start_or_emulate(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        args = args if isinstance(args, (str, bytes, os.PathLike)) else list(args)
        if args and not options.get("shell") and not options.get("executable"):
            program, *arguments = args if isinstance(args, list) else [args]
            program = os.fsdecode(program)
            folders = [""] if os.sep in program else os.get_exec_path(options.get("env"))
            here = os.path.abspath(os.fsdecode(options.get("cwd") or "."))
            paths = (os.path.join(here, folder, program) for folder in folders)
            path = next(filter(os.path.isfile, paths), None)
            if path and is_foreign(path):
                args = [runner, path, *arguments]
        start(self, args, *rest, **options)

    subprocess.Popen.__init__ = start_or_emulate


def show_gpus(torch: Any) -> None:
    """Many a setup.py asks torch for this machine's GPU, and builds no kernels or fails if there is none."""
    from types import SimpleNamespace

    gpus = [divmod(int(number), 10) for number in os.environ["WHEELKIT_GPUS"].split()]

    def capability(device: Any = None) -> tuple[int, int]:
        number = str(device).rpartition(":")[2]  # of 1, "cuda:1" or torch.device("cuda", 1)
        return gpus[int(number) if number.isdecimal() else 0]

    def properties(device: Any = None) -> Any:
        major, minor = capability(device)
        return SimpleNamespace(name=f"sm_{major}{minor}", major=major, minor=minor)

    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(gpus)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = capability
    torch.cuda.get_device_properties = properties
    torch.cuda.get_device_name = lambda device=None: properties(device).name


def compile_in_parallel(setuptools: Any) -> None:
    jobs = os.environ.get("MAX_JOBS", "")
    if jobs.isdecimal() and int(jobs) > 1:
        import _wheelkit_parallel_compile  # type: ignore[import-not-found]

        _wheelkit_parallel_compile.install(int(jobs))


def stop_at_setup_requires(setuptools: Any) -> None:
    """setuptools was not asked what it requires, since the project's own files name nothing."""
    sign = os.environ.get("WHEELKIT_NOT_ASKED", "")
    run_commands = setuptools.Distribution.run_commands

    def stop(*_: Any) -> None:
        open(sign, "w").close()
        os._exit(1)

    def run_or_stop(self: Any) -> Any:
        return stop() if self.setup_requires else run_commands(self)

    if sign:
        setuptools.Distribution.run_commands = run_or_stop
        setuptools.Distribution.fetch_build_eggs = lambda self, wanted: stop() if wanted else []


def adjust_setuptools(setuptools: Any) -> None:
    compile_in_parallel(setuptools)
    stop_at_setup_requires(setuptools)


def raise_standard(cpp_extension: Any) -> None:
    """Many a setup.py names the C++ standard of its day, and this torch's headers may refuse that."""
    import re

    header = os.path.join(os.path.dirname(cpp_extension.__file__), "..", "include", "ATen", "ATen.h")
    try:
        with open(header, encoding="utf-8") as file:
            least = re.findall(r"__cplusplus < 20(\d\d)", file.read())[0]
    except (OSError, IndexError):
        return
    drafts = {"98": "03", "0x": "11", "1y": "14", "1z": "17", "2a": "20", "2b": "23", "2c": "26"}
    build = cpp_extension.BuildExtension.build_extensions

    def newer(named: re.Match[str]) -> str:
        if drafts.get(named[2], named[2]) >= least:
            return named[0]
        print(f"tms-wheelkit: this torch needs C++{least}, which replaces the project's C++{named[2]}")
        return f"{named[1]}{least}"

    def raised(flags: Any) -> list[str]:
        return [re.sub(r"((?:^|-std[= ])(?:c|gnu)\+\+)(\d\w)\b", newer, str(flag)) for flag in flags]

    def raise_and_build(self: Any) -> None:
        for extension in self.extensions:
            flags = extension.extra_compile_args
            is_by_compiler = isinstance(flags, dict)
            extension.extra_compile_args = (
                {k: raised(flags[k]) for k in flags} if is_by_compiler else raised(flags)
            )
        build(self)

    cpp_extension.BuildExtension.build_extensions = raise_and_build


def allow_any_gpu(cpp_extension: Any) -> None:
    """torch refuses a GPU that it has not heard of, such as Thor in CUDA 12. Our nvcc adds the flags for it anyway."""
    flags_for_gpus: Any = getattr(cpp_extension, "_get_cuda_arch_flags", None)

    def flags_or_none(*arguments: Any, **options: Any) -> Any:
        try:
            return flags_for_gpus(*arguments, **options)
        except ValueError as error:
            if "Unknown CUDA arch" not in str(error):
                raise
            return []

    if flags_for_gpus:
        cpp_extension._get_cuda_arch_flags = flags_or_none


def adjust_extensions(cpp_extension: Any) -> None:
    raise_standard(cpp_extension)
    allow_any_gpu(cpp_extension)


class AfterImport:
    def __init__(self, adjustments: dict[str, Callable[[Any], None]]) -> None:
        self.adjustments = adjustments

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.adjustments:
            return None
        from importlib.util import find_spec

        adjust = self.adjustments.pop(name)  # so that this search passes us by
        try:
            spec: Any = find_spec(name)
        finally:
            self.adjustments[name] = adjust
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adjust(module: Any) -> None:
                execute(module)
                adjust(module)

            spec.loader.exec_module = execute_and_adjust
        return spec


def skip_teardown() -> None:
    """Once the backend has answered that the wheel is written, taking its modules apart only costs time."""
    script, hook, folder = ["", "", "", *sys.orig_argv][-3:]  # setuptools overwrites sys.argv
    if (
        script.endswith("_in_process.py")
        and hook == "build_wheel"
        and os.path.exists(f"{folder}/output.json")
    ):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


atexit.register(skip_teardown)  # the first to be registered runs last
adjustments = {"setuptools": adjust_setuptools, "torch.utils.cpp_extension": adjust_extensions}
if os.environ.get("WHEELKIT_RUNNER"):
    adjustments["subprocess"] = run_foreign_programs
if os.environ.get("WHEELKIT_GPUS"):
    adjustments["torch"] = show_gpus
sys.meta_path.insert(0, AfterImport(adjustments))
