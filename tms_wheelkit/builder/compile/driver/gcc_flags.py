"""Rewrite a gcc command. docs/reference/compiling.md lists the changes; everything else is passed on."""

import os
import re
from collections.abc import Iterator, Sequence

from .arguments import GCC, INPUT, LINKER, SEARCH_OPTIONS, Argument, Command, InvalidCommand, Syntax, parse
from .paths import is_below
from .settings import DriverSettings

_HOST_CUDA = r"/+usr/+local/+cuda[^/]*/"
_HOST_SYSTEM_DIR = r"(/usr|/usr/local)?/(include|lib|lib32|lib64)(/[^/]+-linux-gnu)?"
_DIRECTORY_OPTIONS = (*SEARCH_OPTIONS, "-L", "-rpath-link")
_NATIVE_VALUES = ("arch=native", "cpu=native", "tune=native")
# With these -m values, an x86 compiler may fuse a multiplication and an addition. On aarch64 it always may.
_ALLOWS_FMA = r"fma|avx512|(arch|cpu)=(native|.*(well|lake|rapids)|znver|core-avx2|x86-64-v[34])"


def rewrite_for_gcc(command: Command, settings: DriverSettings) -> Command:
    """Return a gcc command with the target's directories and CPU, and with the backend's flags added."""
    if settings.cuda_home:
        command = replace_host_paths(command, settings)
        command = _replace_forwarded_host_paths(
            command, settings, tool=LINKER, list_option="-Wl,", word_option="-Xlinker"
        )
        command = _replace_forwarded_host_paths(
            command, settings, tool=GCC, list_option="-Wp,", word_option="-Xpreprocessor"
        )
    command = _with_target_cpu(command, settings)
    # The backend's flags go last, so that the project's own directories are searched first.
    return command.plus(*settings.gcc_flags)


def asks_for_native_cpu(command: Command) -> bool:
    """Return whether the command has -march=native or -mcpu=native."""
    return any(value.startswith(("arch=native", "cpu=native")) for value in command.values("-m"))


def replace_host_paths(command: Command, settings: DriverSettings) -> Command:
    """Return the command without the host's system directories, and with the target's CUDA for the host's."""
    rewritten = (_replace_host_path(argument, settings) for argument in command.arguments)
    return command.with_arguments([argument for argument in rewritten if argument])


def _replace_host_path(argument: Argument, settings: DriverSettings) -> Argument | None:
    """Return one argument with the target's CUDA in place of the host's, or None if it must be dropped."""
    path = argument.value
    # Repair would remove this search path, but its length would still show in the file's layout.
    # A path with a colon stays, because CMake edits it later.
    if argument.option == "-rpath" and is_below(path, settings.cuda_home) and ":" not in path:
        return None
    if argument.option in (INPUT, "-include", *_DIRECTORY_OPTIONS):
        host_cuda = re.match(_HOST_CUDA, path)
        if host_cuda:
            return argument.with_value(f"{settings.cuda_home}/{path[host_cuda.end() :]}")
    if argument.option in _DIRECTORY_OPTIONS and re.fullmatch(_HOST_SYSTEM_DIR, os.path.realpath(path)):
        return None
    return argument


def _replace_forwarded_host_paths(
    command: Command, settings: DriverSettings, *, tool: Syntax, list_option: str, word_option: str
) -> Command:
    """Replace the host's paths in the words that gcc forwards to another tool.

    `list_option` forwards a comma-separated list, as in -Wl,-L,DIR. `word_option` forwards one word, as in
    -Xlinker -LDIR. An option and its value may be forwarded separately, so all the words are parsed together.
    """

    def forwarded_words(argument: Argument) -> list[str]:
        """Return the words that gcc passes on to `tool` for this argument, if any."""
        if argument.option == list_option:
            return argument.value.split(",")
        if argument.option == word_option:
            return [argument.value]
        return []

    all_forwarded = []
    for argument in command.arguments:
        all_forwarded += forwarded_words(argument)
    try:
        tool_command = parse(all_forwarded, tool)
    except InvalidCommand:  # the last option's value is one of gcc's own arguments
        return command

    replacements = _replacement_words(tool_command.arguments, settings)
    arguments = []
    for argument in command.arguments:
        replaced = [next(replacements) for _ in forwarded_words(argument)]
        if not replaced:
            arguments.append(argument)
            continue
        kept = [word for word in replaced if word is not None]
        if kept:
            arguments.append(argument.with_value(",".join(kept)))
    return command.with_arguments(arguments)


def _replacement_words(arguments: Sequence[Argument], settings: DriverSettings) -> Iterator[str | None]:
    """Yield the replacement for each word of the arguments, or None for a word that is dropped."""
    for argument in arguments:
        if argument.option == INPUT:  # it may really be the value of an option that the parser does not know
            yield from argument.words
            continue
        replacement = _replace_host_path(argument, settings)
        if replacement:
            yield from replacement.words
        else:
            yield from [None] * len(argument.words)


def _with_target_cpu(command: Command, settings: DriverSettings) -> Command:
    """Return the command with the flags for the target's CPU in place of the flags for another CPU."""
    kept = [argument for argument in command.arguments if not _is_for_other_cpu(argument, settings)]
    added = []
    # A file that asks for certain instructions may not compile without them, so its own choice stands.
    kept_values = command.with_arguments(kept).values("-m")
    if settings.mcpu and not any(value.startswith(("arch=", "cpu=")) for value in kept_values):
        added.append(f"-mcpu={settings.mcpu}")
    if settings.x86_flags and not any(re.match(_ALLOWS_FMA, value) for value in command.values("-m")):
        added.append("-ffp-contract=off")
    return command.with_arguments([*parse(added, GCC).arguments, *kept])


def _is_for_other_cpu(argument: Argument, settings: DriverSettings) -> bool:
    """Return whether a flag names the host's CPU, the baseline that --cpu replaces, or x86 when translating."""
    if argument.option == "-m" and argument.value.startswith(_NATIVE_VALUES):
        return True
    flag = f"-m{argument.value}" if argument.option == "-m" else argument.words[0]
    if settings.mcpu and flag == "-march=armv8-a":
        return True
    return bool(settings.x86_flags and re.fullmatch(settings.x86_flags, flag))
