"""Rewrite an nvcc command. docs/reference/compiling.md lists the changes; everything else is passed on."""

import os
import re
import zlib
from collections.abc import Sequence

from .arguments import OBJECT_OPTIONS, Command
from .gcc_flags import replace_host_paths
from .paths import apply_prefix_maps
from .settings import DriverSettings

_GPU_OPTIONS = ("-gencode", "-arch", "-code")
# Each of these makes a file for a single GPU.
_SINGLE_GPU_OPTIONS = ("-ptx", "-cubin", "-optix-ir", "-ltoir")
_THOR_IN_CUDA_12 = "101"  # a family of its own, despite its number


def rewrite_for_nvcc(command: Command, settings: DriverSettings) -> Command:
    """Return an nvcc command that compiles for the target and its GPUs, with a reproducible result."""
    if settings.cuda_home:
        command = replace_host_paths(command, settings)
    if settings.host_compiler:
        command = command.without("-ccbin").plus("-ccbin", settings.host_compiler)
    command = _without_threads(command)
    command = _with_target_gpus(command, settings)
    if settings.is_cuda_13 and not _chooses_compression(command):
        command = command.plus("--compress-mode=size")
    if not settings.has_device_runtime and not command.has("-cudadevrt"):
        command = command.plus("--cudadevrt=none")
    return _with_reproducible_names(command, settings)


def _without_threads(command: Command) -> Command:
    """Return the command without --threads. The driver adds its own number when it starts the compiler."""
    kept = [argument for argument in command.arguments if not re.fullmatch(r"-t\d*", argument.option)]
    return command.with_arguments(kept)


def _chooses_compression(command: Command) -> bool:
    """Return whether the command itself says how to compress GPU code."""
    if re.search("compress(-mode|=false)", ",".join(command.values("-Xfatbin"))):
        return True
    return command.has("-compress-mode", "-no-compress")


def _with_reproducible_names(command: Command, settings: DriverSettings) -> Command:
    """Return the command with the flags that keep nvcc's process id out of the object file."""
    # By default the id is in the names of nvcc's temporary files, which end up in the object.
    if not command.has("-E", "-M", "-MM", "-keep", "-objtemp") and not command.output.startswith("/dev/"):
        command = command.plus("--objdir-as-tempdir")
    # It is also in the private names of a file that defines only templates. Each file needs its own seed.
    if settings.is_cuda_13 and command.source and not command.has("-frandom-seed"):
        source_and_macros = os.fsencode(" ".join([command.source, *command.values("-D")]))
        seed = zlib.crc32(apply_prefix_maps(source_and_macros, settings))
        command = command.plus(f"--frandom-seed={seed}")
    return command


def _with_target_gpus(command: Command, settings: DriverSettings) -> Command:
    """Return the command with the GPUs of --gpu in place of the GPUs that the project names."""
    if command.has(*_SINGLE_GPU_OPTIONS):
        if command.value("-arch") == "native":
            return command.without("-arch").plus(f"-arch=sm_{settings.gpus[0]}")
        return command

    # Pairs of a kind and a code, such as ("sm", "90a"). A code with a suffix is specific to a GPU or a family.
    named = re.findall(r"(sm|compute|lto)_(\d+[af]?)\b", " ".join(command.values(*_GPU_OPTIONS)))
    specific_codes = [code for _, code in named if not code.isdecimal()]
    is_portable = not specific_codes or len(specific_codes) < len(named)
    codes = _codes_to_compile(settings.gpus, specific_codes, is_portable=is_portable)
    if not codes:  # the file is written only for other GPUs
        return command

    named_kinds = {kind for kind, _ in named}
    command, kinds = _choose_code_kinds(command.without(*_GPU_OPTIONS), named_kinds, settings)
    flags = []
    for code in codes:
        flags += [f"-gencode=arch=compute_{code},code={kind}_{code}" for kind in kinds]
    if is_portable:
        flags += [f"-gencode=arch=compute_{code},code=compute_{code}" for code in settings.ptx]
    return command.plus(*flags)


def _codes_to_compile(gpus: Sequence[str], specific_codes: list[str], *, is_portable: bool) -> list[str]:
    """Return the code, such as "90" or "90a", to compile for each GPU that the file can be compiled for.

    A specific code of the project's (90a for 90) is kept, since the file may not compile without its
    instructions. A GPU that has no such code is left out, unless the file `is_portable`.
    """
    codes = []
    for gpu in gpus:
        exact = [code for code in specific_codes if code in (gpu, f"{gpu}a")]
        families = [code for code in specific_codes if _family_includes(code, gpu)]
        if exact:
            codes.append(exact[0])
        elif families:
            codes.append(families[-1])
        elif is_portable:
            codes.append(gpu)
    return list(dict.fromkeys(codes))


def _family_includes(code: str, gpu: str) -> bool:
    """Return whether `code` is a family-specific nvcc target, such as 100f, whose code runs on the GPU."""
    if not code.endswith("f") or not gpu.isdecimal():
        return False
    first_member = code.removesuffix("f")
    if _THOR_IN_CUDA_12 in (first_member, gpu):
        return first_member == gpu
    is_same_major = first_member[:-1] == gpu[:-1]
    return is_same_major and int(first_member) <= int(gpu)


def _choose_code_kinds(
    command: Command, named_kinds: set[str], settings: DriverSettings
) -> tuple[Command, list[str]]:
    """Choose what to make for each GPU: machine code ("sm"), code for the linker to optimize ("lto"), or both.

    Return the command, changed to suit the choice, and the kinds.
    """
    has_dlto = command.has("-dlto")
    if not has_dlto and "lto" not in named_kinds:
        return command, ["sm"]

    is_link = not command.has(*OBJECT_OPTIONS, "-fatbin", "-lib")
    # Link-time optimization needs the device runtime. nvcc also refuses -dlto with a list of GPUs when it
    # compiles, so a command that both compiles and links must do without the optimization.
    lacks_runtime = not settings.has_device_runtime and not command.has("-fatbin")
    compiles_and_links = is_link and command.source.endswith(".cu")
    if lacks_runtime or (has_dlto and compiles_and_links):
        return _without_dlto(command), ["sm"]
    if not has_dlto:
        return command, [kind for kind in ("sm", "lto") if kind in named_kinds]
    if is_link:
        return command, ["sm"]
    return _without_dlto(command), ["lto"]


def _without_dlto(command: Command) -> Command:
    """Return the command without -dlto, but with the relocatable device code that -dlto implies even with -dw."""
    command = command.without("-dlto")
    if command.has("-dw"):
        return command.without("-dw").plus("-dc")
    if command.has("-dc"):
        return command
    return command.without("-rdc").plus("-rdc=true")
