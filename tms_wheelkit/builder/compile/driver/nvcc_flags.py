"""The changes to an nvcc command. docs/reference/compiling.md lists them; all else is passed on as it came."""

import os
import re
import zlib
from collections.abc import Sequence

from .arguments import OBJECT_PHASES, Command
from .gcc_flags import with_target_folders
from .paths import without_run_folders
from .settings import Settings

_GPU_OPTIONS = ("-gencode", "-arch", "-code")
# Each of these makes a file for a single GPU.
_ONE_GPU_PHASES = ("-ptx", "-cubin", "-optix-ir", "-ltoir")
_THOR_IN_CUDA_12 = "101"  # a family of its own


def rewrite_for_nvcc(command: Command, settings: Settings) -> Command:
    if settings.cuda_home:
        command = with_target_folders(command, settings)
    if settings.host_compiler:
        command = command.without("-ccbin").plus("-ccbin", settings.host_compiler)
    # The number of threads is ours to choose, and is added when the compiler starts.
    arguments = [each for each in command.arguments if not re.fullmatch(r"-t\d*", each.option)]
    command = _with_target_gpus(command.with_arguments(arguments), settings)
    for_fatbinary = re.search("compress(-mode|=false)", ",".join(command.values("-Xfatbin")))
    if settings.is_cuda_13 and not for_fatbinary and not command.has("-compress-mode", "-no-compress"):
        command = command.plus("--compress-mode=size")
    if not settings.has_device_runtime and not command.has("-cudadevrt"):
        command = command.plus("--cudadevrt=none")
    # nvcc's usual temporary files have its process id in their names, and so would the object.
    if not command.has("-E", "-M", "-MM", "-keep", "-objtemp") and not command.output.startswith("/dev/"):
        command = command.plus("--objdir-as-tempdir")
    # So would the private names of a file that defines only templates. The seed must differ from file to file.
    if settings.is_cuda_13 and command.source and not command.has("-frandom-seed"):
        identity = without_run_folders(
            os.fsencode(" ".join([command.source, *command.values("-D")])), settings
        )
        command = command.plus(f"--frandom-seed={zlib.crc32(identity)}")
    return command


def _with_target_gpus(command: Command, settings: Settings) -> Command:
    named = re.findall(r"(sm|compute|lto)_(\d+[af]?)\b", " ".join(command.values(*_GPU_OPTIONS)))
    if command.has(*_ONE_GPU_PHASES):
        if command.value("-arch") == "native":
            return command.without("-arch").plus(f"-arch=sm_{settings.gpus[0]}")
        return command
    specific = [code for _, code in named if not code.isdecimal()]
    is_general = not specific or len(specific) < len(named)
    codes = _codes_to_compile(settings.gpus, specific, is_general=is_general)
    if not codes:  # the file is written for other GPUs alone
        return command
    command, kinds = _with_kinds_of_code(
        command.without(*_GPU_OPTIONS), {kind for kind, _ in named}, settings
    )
    flags = [f"-gencode=arch=compute_{code},code={kind}_{code}" for code in codes for kind in kinds]
    if is_general:
        flags += [f"-gencode=arch=compute_{code},code=compute_{code}" for code in settings.ptx]
    return command.plus(*flags)


def _codes_to_compile(gpus: Sequence[str], specific: list[str], *, is_general: bool) -> list[str]:
    """Where the project asks for a GPU's own instructions (90a for 90), its code may not compile without them."""
    codes = []
    for gpu in gpus:
        exact = [code for code in specific if code in (gpu, f"{gpu}a")]
        families = [code for code in specific if _is_family_of(code, gpu)]
        if exact or families:
            codes.append(exact[0] if exact else families[-1])
        elif is_general:
            codes.append(gpu)
    return list(dict.fromkeys(codes))


def _is_family_of(code: str, gpu: str) -> bool:
    if not code.endswith("f") or not gpu.isdecimal():
        return False
    first = code.removesuffix("f")
    if _THOR_IN_CUDA_12 in (first, gpu):
        return first == gpu
    return first[:-1] == gpu[:-1] and int(first) <= int(gpu)


def _with_kinds_of_code(command: Command, named: set[str], settings: Settings) -> tuple[Command, list[str]]:
    """Return the command, and what to make for each GPU: machine code ("sm"), code for the linker ("lto"), or both."""
    if not command.has("-dlto") and "lto" not in named:
        return command, ["sm"]
    is_link = not command.has(*OBJECT_PHASES, "-fatbin", "-lib")
    # Link-time optimization needs the device runtime. nvcc also refuses -dlto with a list of GPUs where it compiles,
    # so a command that both compiles and links must do without.
    lacks_runtime = not settings.has_device_runtime and not command.has("-fatbin")
    if lacks_runtime or (is_link and command.has("-dlto") and command.source.endswith(".cu")):
        return _relocatable(command.without("-dlto")), ["sm"]
    if command.has("-dlto"):
        return (command, ["sm"]) if is_link else (_relocatable(command.without("-dlto")), ["lto"])
    return command, [kind for kind in ("sm", "lto") if kind in named]


def _relocatable(command: Command) -> Command:
    """Ask for relocatable device code, as -dlto does even beside -dw."""
    if command.has("-dw"):
        return command.without("-dw").plus("-dc")
    return command if command.has("-dc") else command.without("-rdc").plus("-rdc=true")
