"""Use an idle core to compile a slow file for the Pythons that are built next, so their builds find it cached.

The command for another Python is a guess: the same command with that Python's headers. A wrong guess costs
only the idle core's time, since the result goes nowhere but the cache. A compile that is still running when
the build ends is killed with it.
"""

import fcntl
import os
from collections.abc import Iterator

from .admission import wait_for_idle_core
from .arguments import DEPENDENCY_OPTIONS, SEARCH_OPTIONS, Command
from .settings import ATTEMPT_DIR, DriverSettings

MIN_COMPILE_SECONDS = 3  # a quicker file is not worth compiling ahead


def differs_by_python(command: Command, files_read: list[str], settings: DriverSettings) -> bool:
    """Return whether a compile that read these files must run again for the Python versions built later."""
    if not settings.next_python_headers or any("Py_LIMITED_API" in word for word in command.words):
        return False
    return any(settings.python_headers in path for path in files_read)


def detach_from_build() -> None:
    """Close every file that this process inherited, so that the build does not wait for its pipes."""
    devnull = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(devnull, descriptor)
    os.closerange(3, 1024)


def commands_when_idle(command: Command, settings: DriverSettings) -> Iterator[Command]:
    """Yield the command with the headers of each Python version built later, each once a core is idle."""
    output_dir = f"{ATTEMPT_DIR}/next-pythons/{os.getpid()}"
    os.makedirs(output_dir)
    output = f"{output_dir}/{os.path.basename(command.output)}"
    command = command.without("-o", *DEPENDENCY_OPTIONS).plus("-o", output)
    with open(f"{ATTEMPT_DIR}/next-pythons/line", "w") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)  # one file at a time
        for headers in settings.next_python_headers:
            wait_for_idle_core(settings)
            yield _replace_in_search_paths(command, settings.python_headers, headers)


def _replace_in_search_paths(command: Command, old: str, new: str) -> Command:
    """Return the command with `old` replaced by `new` in each include directory."""
    arguments = []
    for argument in command.arguments:
        if argument.option in SEARCH_OPTIONS:
            argument = argument.with_value(argument.value.replace(old, new))
        arguments.append(argument)
    return command.with_arguments(arguments)
