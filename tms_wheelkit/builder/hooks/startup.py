"""Patch setuptools, torch and subprocess in the build's Python, so that a project builds for the target.

The build's Python imports this module each time it starts. Under the emulator every import is slow, so a
module that only some runs need is imported in the function that uses it.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # without importing typing
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ELF_MACHINES = {"aarch64": 183, "x86_64": 62}
# The other names of C++ standards in -std, each with a year that sorts rightly among the rest.
CXX_STANDARD_ALIASES = {"98": "03", "0x": "11", "1y": "14", "1z": "17", "2a": "20", "2b": "23", "2c": "26"}


def is_target_program(path: str) -> bool:
    """Return whether a file is an ELF program for the emulated architecture, which the real CPU cannot run."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return False
    target_machine = ELF_MACHINES[os.uname().machine]
    return header[:4] == b"\x7fELF" and int.from_bytes(header[18:], "little") == target_machine


def find_program(program: str, popen_options: dict[str, Any]) -> str | None:
    """Return the path of the file that `subprocess.Popen` would run with these options, if there is one."""
    folders = [""] if os.sep in program else os.get_exec_path(popen_options.get("env"))
    cwd = os.path.abspath(os.fsdecode(popen_options.get("cwd") or "."))
    for folder in folders:
        path = os.path.join(cwd, folder, program)
        if os.path.isfile(path):
            return path
    return None


def emulate_target_programs(subprocess: Any) -> None:
    """Make `subprocess` start the target's programs through the emulator.

    Without a binfmt entry, the kernel refuses to run a program that the build has just compiled.
    """
    original_init = subprocess.Popen.__init__
    emulator = os.environ["WHEELKIT_RUNNER"]

    def init(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        """Run `Popen.__init__`, with the emulator in front of a program for the target's architecture."""
        if not isinstance(args, (str, bytes, os.PathLike)):
            args = list(args)
        if args and not options.get("shell") and not options.get("executable"):
            program, *arguments = args if isinstance(args, list) else [args]
            path = find_program(os.fsdecode(program), options)
            if path and is_target_program(path):
                args = [emulator, path, *arguments]
        original_init(self, args, *rest, **options)

    subprocess.Popen.__init__ = init


def fake_cuda_functions() -> dict[str, Any]:
    """Return replacements for the functions of torch.cuda, which report the target's GPUs as present.

    Many setup.py files ask torch for this machine's GPU, and fail or build no kernels if there is none.
    """
    from types import SimpleNamespace

    capabilities = [divmod(int(number), 10) for number in os.environ["WHEELKIT_GPUS"].split()]

    def capability(device: Any = None) -> tuple[int, int]:
        """Return the compute capability of the target GPU with this device number, or of the first."""
        number = str(device).rpartition(":")[2]  # of 1, "cuda:1" or torch.device("cuda", 1)
        return capabilities[int(number) if number.isdecimal() else 0]

    def properties(device: Any = None) -> Any:
        """Return an object with the name and the compute capability of a target GPU."""
        major, minor = capability(device)
        return SimpleNamespace(name=f"sm_{major}{minor}", major=major, minor=minor)

    return {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: 0,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
    }


def report_target_gpus(torch: Any) -> None:
    """Make torch.cuda report the target's GPUs, unless `torch` is a stand-in from `lazy_torch.py`, which does."""
    if type(torch).__name__ != "StandIn":
        for name, function in fake_cuda_functions().items():
            setattr(torch.cuda, name, function)


def compile_in_parallel(setuptools: Any) -> None:
    """Make setuptools run up to MAX_JOBS compilers at once."""
    jobs = os.environ.get("MAX_JOBS", "")
    if jobs.isdecimal() and int(jobs) > 1:
        import _wheelkit_parallel_compile  # type: ignore[import-not-found]

        _wheelkit_parallel_compile.install(int(jobs))


def stop_at_setup_requires(setuptools: Any) -> None:
    """Make setuptools exit if the project has `setup_requires` that the backend did not ask for.

    To save time, the toolchain backend does not ask a plain project for its requirements. It then sets
    WHEELKIT_NOT_ASKED to the name of a file, which is created here to tell it that it has to ask after all.
    """
    flag_file = os.environ.get("WHEELKIT_NOT_ASKED", "")
    original_run_commands = setuptools.Distribution.run_commands

    def stop() -> None:
        """Create the file that WHEELKIT_NOT_ASKED names, and exit at once."""
        open(flag_file, "w").close()
        os._exit(1)

    def run_commands(self: Any) -> Any:
        """Run setuptools' commands, or exit if the project has `setup_requires`."""
        if self.setup_requires:
            stop()
        return original_run_commands(self)

    def fetch_build_eggs(self: Any, wanted: Any) -> list[Any]:
        """Exit instead of fetching build requirements, if any are wanted."""
        if wanted:
            stop()
        return []

    if flag_file:
        setuptools.Distribution.run_commands = run_commands
        setuptools.Distribution.fetch_build_eggs = fetch_build_eggs


def skip_package_data(build_py: Any) -> None:
    """Keep setuptools from copying the project's data files into the build directory."""
    build_py.build_py.build_package_data = lambda self: None


def skip_installing(install_lib: Any) -> None:
    """Keep setuptools from copying the built files into the wheel."""
    install_lib.install_lib.install = lambda self: []


def raise_cxx_standard(cpp_extension: Any) -> None:
    """Make torch's extension build replace a -std flag that is older than this torch's headers accept."""
    import re

    header = os.path.join(os.path.dirname(cpp_extension.__file__), "..", "include", "ATen", "ATen.h")
    try:
        with open(header, encoding="utf-8") as file:
            minimum = re.findall(r"__cplusplus < 20(\d\d)", file.read())[0]
    except (OSError, IndexError):
        return
    original_build = cpp_extension.BuildExtension.build_extensions

    def raise_if_too_old(match: re.Match[str]) -> str:
        """Return the matched C++ standard, or torch's minimum if that is newer."""
        prefix, standard = match.groups()
        if CXX_STANDARD_ALIASES.get(standard, standard) >= minimum:
            return match[0]
        print(f"tms-wheelkit: this torch needs C++{minimum}, which replaces the project's C++{standard}")
        return f"{prefix}{minimum}"

    def rewrite(flags: Any) -> list[str]:
        """Return the flags with each C++ standard raised to at least torch's minimum."""
        pattern = r"((?:^|-std[= ])(?:c|gnu)\+\+)(\d\w)\b"
        return [re.sub(pattern, raise_if_too_old, str(flag)) for flag in flags]

    def build_extensions(self: Any) -> None:
        """Raise the C++ standard in each extension's flags, and then build them as usual."""
        for extension in self.extensions:
            flags = extension.extra_compile_args
            if isinstance(flags, dict):
                extension.extra_compile_args = {compiler: rewrite(flags[compiler]) for compiler in flags}
            else:
                extension.extra_compile_args = rewrite(flags)
        original_build(self)

    cpp_extension.BuildExtension.build_extensions = build_extensions


def allow_unknown_gpus(cpp_extension: Any) -> None:
    """Keep torch from refusing a GPU that it does not know, such as Thor in CUDA 12.

    torch then adds no flags for the GPUs, but the compiler driver adds them anyway.
    """
    original: Any = getattr(cpp_extension, "_get_cuda_arch_flags", None)

    def get_cuda_arch_flags(*arguments: Any, **options: Any) -> Any:
        """Return torch's flags for the GPUs, or no flags if it does not know one of them."""
        try:
            return original(*arguments, **options)
        except ValueError as error:
            if "Unknown CUDA arch" not in str(error):
                raise
            return []

    if original:
        cpp_extension._get_cuda_arch_flags = get_cuda_arch_flags


def compile_costliest_first(cpp_extension: Any) -> None:
    """Make torch give ninja the files of WHEELKIT_FIRST first, so that no long compile is left to the end.

    ninja starts files in the order that it gets them. The order of the objects in the link does not change.
    """
    first_names = os.environ.get("WHEELKIT_FIRST", "").split("/")
    original: Any = getattr(cpp_extension, "_write_ninja_file_and_compile_objects", None)

    def rank(source_and_object: tuple[str, str]) -> int:
        """Return a source's position in WHEELKIT_FIRST. Unlisted files come last."""
        name = os.path.basename(source_and_object[0])
        return first_names.index(name) if name in first_names else len(first_names)

    def compile_objects(*arguments: Any, **options: Any) -> Any:
        """Call torch's own function, with the sources and their objects sorted by `rank`."""
        if options.get("sources") and options.get("objects"):
            pairs = sorted(zip(options["sources"], options["objects"], strict=True), key=rank)
            options["sources"] = [source for source, _ in pairs]
            options["objects"] = [output for _, output in pairs]
        return original(*arguments, **options)

    if original and any(first_names):
        cpp_extension._write_ninja_file_and_compile_objects = compile_objects


class ImportHook:
    """Patches modules once they have been imported, and passes imports of torch to `lazy_torch.py`."""

    def __init__(self) -> None:
        """Patch importlib so that every import goes through `load`."""
        self.patches: dict[str, list[Callable[[Any], None]]] = {}
        self.patched_modules: list[Any] = []
        self.lazy_torch: Any = None
        # Every import goes through this function of importlib, even one that C code makes.
        machinery = sys.modules["_frozen_importlib"]
        self.original_load = machinery._find_and_load_unlocked
        vars(machinery)["_find_and_load_unlocked"] = self.load

    def after_import(self, name: str, patch: Callable[[Any], None]) -> None:
        """Call `patch` with the named module when it has been imported, or at once if it already is."""
        self.patches.setdefault(name, []).append(patch)
        if sys.modules.get(name):
            patch(sys.modules[name])

    def load(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Import a module that is not yet in sys.modules, and apply its patches."""
        if name.partition(".")[0] == "torch" and self.start_lazy_torch():
            module = self.lazy_torch.load(name, lambda: self.original_load(name, *arguments, **options))
        else:
            module = self.original_load(name, *arguments, **options)
        # A submodule that its own package imports passes through here twice.
        if name in self.patches and module not in self.patched_modules:
            self.patched_modules.append(module)
            for patch in self.patches[name]:
                patch(module)
        return module

    def start_lazy_torch(self) -> bool:
        """Turn on torch's lazy import if WHEELKIT_TORCH_ANSWERS names a file for its data. Return whether it is on."""
        if self.lazy_torch:
            return True
        answers_file = os.environ.get("WHEELKIT_TORCH_ANSWERS")
        if not answers_file:
            return False
        import _wheelkit_lazy_torch  # type: ignore[import-not-found]

        self.lazy_torch = _wheelkit_lazy_torch.install(answers_file, fake_cuda_functions(), self.after_import)
        return True


def skip_teardown() -> None:
    """Exit at once if this process has built the wheel and reported it. Python's teardown only costs time."""
    if len(sys.orig_argv) < 3:
        return
    script, hook_name, control_dir = sys.orig_argv[-3:]  # setuptools overwrites sys.argv
    is_build_wheel_hook = script.endswith("_in_process.py") and hook_name == "build_wheel"
    if is_build_wheel_hook and os.path.exists(f"{control_dir}/output.json"):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


atexit.register(skip_teardown)  # the first function to be registered runs last
hook = ImportHook()
hook.after_import("setuptools", compile_in_parallel)
hook.after_import("setuptools", stop_at_setup_requires)
hook.after_import("torch.utils.cpp_extension", compile_costliest_first)
hook.after_import("torch.utils.cpp_extension", raise_cxx_standard)
hook.after_import("torch.utils.cpp_extension", allow_unknown_gpus)
if "WHEELKIT_FIRST" in os.environ:  # set only in a shard, whose wheel is thrown away and so can be empty
    hook.after_import("setuptools.command.build_py", skip_package_data)
    hook.after_import("setuptools.command.install_lib", skip_installing)
if os.environ.get("WHEELKIT_RUNNER"):
    hook.after_import("subprocess", emulate_target_programs)
if os.environ.get("WHEELKIT_GPUS"):
    hook.after_import("torch", report_target_gpus)
