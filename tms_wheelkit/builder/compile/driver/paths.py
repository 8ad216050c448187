"""Keep the random directory names of one run, and the dates of its files, out of object files and cache keys."""

import os
import re
from functools import cache

from .arguments import INPUT, SEARCH_OPTIONS, Command
from .settings import ATTEMPT_DIR, DriverSettings

# A line of preprocessed text that names a file, such as `# 1 "a.h" 1`. The groups are the text before the
# name, the name, and the text after it. The flag 1 after the name means that the file starts here.
LINE_MARKER = rb'\n(# \d+ ")([^"\\\n]*(?:\\.[^"\\\n]*)*)("[ \d]*)'


def is_below(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies in it, by their text alone. Nothing is below ""."""
    return bool(folder) and f"{path}/".startswith(f"{folder}/")


def with_stable_paths(command: Command, settings: DriverSettings) -> Command:
    """Return the command with paths to its source and headers that are the same in every run."""
    arguments = []
    for argument in command.arguments:
        is_source = argument.option == INPUT and argument.value == command.source
        if is_source or argument.option in (*SEARCH_OPTIONS, "-include"):
            argument = argument.with_value(stable_path(argument.value, settings))
        arguments.append(argument)
    return command.with_arguments(arguments)


def stable_path(path: str, settings: DriverSettings) -> str:
    """Return a path to the same file that is the same in every run, if there is one. It is usually relative."""
    cwd = os.getcwd()
    if not any(is_below(cwd, folder) for folder in (settings.source, ATTEMPT_DIR, settings.temporary)):
        return path

    for folder, link in settings.links.items():
        if is_below(path, folder) and not is_below(cwd, folder):
            path = link + path.removeprefix(folder)
    # The path of site-packages has the Python version in it, and the attempt's link to it does not.
    packages_link = f"{ATTEMPT_DIR}/packages"
    prefix, site_packages, rest = path.partition("/site-packages/")
    if site_packages and os.path.realpath(prefix + site_packages) == os.path.realpath(packages_link):
        path = f"{packages_link}/{rest}"

    for folder in (cwd, settings.source, ATTEMPT_DIR, settings.tool_cache):
        if is_below(path, folder) and is_below(cwd, folder):
            levels_up = cwd.removeprefix(folder).count("/")
            relative = "../" * levels_up + path.removeprefix(folder).lstrip("/")
            if relative.startswith(("-", "@", "=")):  # a compiler would give these a special meaning
                return f"./{relative}"
            return relative or "."
    return path


def stabilize_line_markers(preprocessed_file: str, settings: DriverSettings) -> None:
    """Put stable paths into the line markers of a preprocessed file, since nvcc copies them for -lineinfo."""
    stable_names: dict[bytes, bytes] = {}

    def rewrite(marker: re.Match[bytes]) -> bytes:
        """Return a line marker with a path that is the same in every run."""
        start, name, flags = marker.groups()
        if name not in stable_names:
            stable_names[name] = os.fsencode(stable_path(os.fsdecode(name), settings))
        return b"\n" + start + stable_names[name] + flags

    with open(preprocessed_file, "rb") as file:
        text = re.sub(LINE_MARKER, rewrite, b"\n" + file.read())
    with open(preprocessed_file, "wb") as rewritten:
        rewritten.write(text[1:])


def fix_source_dates(ptx_file: str) -> None:
    """Give each source that a PTX file names the date 1. Without one, ptxas puts the file's own in the GPU code."""
    with open(ptx_file, "rb") as file:
        text = re.sub(rb'(\n\t\.file\t\d+ ".*")(?=\n)', rb"\1, 1", file.read())
    with open(ptx_file, "wb") as rewritten:
        rewritten.write(text)


def apply_prefix_maps(text: bytes, settings: DriverSettings) -> bytes:
    """Replace this run's directories in a text with the fixed names that they have in object files.

    The random names of Python's temporary files are replaced too.
    """
    for folder, name in _encode_prefix_maps(*settings.prefix_maps.items()):
        text = text.replace(folder, name)
    if b"/tmp/tmp" in text:  # much faster than the pattern
        text = re.sub(rb"/tmp/tmp\w{8}\b", b"/tmp/random", text)
    return text


@cache
def _encode_prefix_maps(*prefix_maps: tuple[str, str]) -> list[tuple[bytes, bytes]]:
    """Return the prefix maps as bytes, with the innermost directory first."""
    return [(os.fsencode(folder), os.fsencode(name)) for folder, name in reversed(prefix_maps)]
