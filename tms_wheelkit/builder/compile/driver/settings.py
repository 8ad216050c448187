"""The settings that the driver reads, and the record files in which it reports what it did."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

# These two are right only in the copy of this package that lies in an attempt's directory.
DRIVER_DIR = os.path.dirname(__file__)
ATTEMPT_DIR = os.path.dirname(DRIVER_DIR)
# The Python code that a launcher script runs. Its first argument is the attempt's directory.
ENTRY_POINT = "sys.path.append(sys.argv.pop(1)); from driver.main import main; main()"
SETTINGS_FILE = "settings.json"

# The subdirectory of the attempt that holds the record files.
RECORDS = "records"
# The record files, each with what one line of it holds.
OUTCOMES = "outcomes"  # a word, such as "compiled" or "reused", and a source file
COMMANDS = "commands"  # a command, as the compiler got it
PEAKS = "peaks"  # a compiler's peak memory in bytes, and its source file
SEEN = "seen"  # in a shard: an object that the build asked for, as JSON
NEEDED = "needed"  # in a shard: the mark of an object for which a stub was not enough
BEGAN = "began"  # no lines: the file's date is the start of the build


class DriverSettings(NamedTuple):
    """What the driver is told about a build. All paths are as the build sees them."""

    source: str = ""  # the real path of the project's copy
    temporary: str = ""  # the real path of TMPDIR

    # Flags.
    gcc_flags: Sequence[str] = ()  # added after the project's flags
    cuda_home: str = ""  # if set, it replaces the host's CUDA, and the host's system directories are dropped
    mcpu: str = ""  # the value of -mcpu, for --cpu
    x86_flags: str = ""  # for --translate-x86: a pattern for the flags to drop
    gpus: Sequence[str] = ()  # such as "90" and "100a"
    ptx: Sequence[str] = ()  # the GPUs that also get PTX
    is_cuda_13: bool = False  # or later. Not every GPU driver for CUDA 12 unpacks code compressed for size.
    has_device_runtime: bool = True
    host_compiler: str = ""  # if set, it replaces the project's -ccbin

    # Directories that differ from run to run. A container has none.
    tool_cache: str = ""  # the real path of tms-wheelkit's cache
    links: Mapping[str, str] = {}  # each directory, with a path to it that is the same in every run
    prefix_maps: Mapping[str, str] = {}  # each directory, with its name in object files; outermost first

    # The compile cache.
    ccache: str = ""  # the path of ccache, or "" if the cache is off
    identity: str = ""  # a hash of the driver's own code
    pinned_compilers: str = ""  # a directory whose name fixes its contents, so its files need no hashing
    objects: str = ""  # the URL of ccache's storage for --objects
    python_headers: str = ""  # the end of the path to this Python's headers
    next_python_headers: Sequence[str] = ()  # the same for each Python that is built next

    # Limits on how many compilers run at once.
    cores: int = 1
    jobs: int = 0  # 0 means no limit
    memory: int = 0  # the bytes that all compilers share
    usual_memory: int = 0  # the estimate for a file of which nothing is known
    least_cuda_memory: int = 0  # the lowest estimate for a .cu file that has not been measured
    nvcc_threads: int = 1

    # Shards. `stubs.py` explains stubs and marks.
    stub_compiler: str = ""  # a gcc that does not go through the driver; "" outside a shard
    is_survey: bool = False  # whether every object that is not in `compiled` gets a stub
    stops_at_nvcc: bool = False  # whether the first real call of nvcc fails, to end the survey
    compiled: Sequence[str] = ()  # the marks of the objects to compile
    left_to_others: Sequence[str] = ()  # the marks of the objects that other shards compile


def read_settings() -> DriverSettings:
    """Read the settings that `compile/install.py` wrote beside this file."""
    with open(f"{DRIVER_DIR}/{SETTINGS_FILE}", "rb") as file:
        return DriverSettings(**json.load(file))


def record_path(name: str) -> str:
    """Return the path of a record file."""
    return f"{ATTEMPT_DIR}/{RECORDS}/{name}"


def add_record(name: str, line: str) -> None:
    """Append a line to a record file. A failure is ignored, so that the compile continues."""
    with suppress(OSError), open(record_path(name), "ab") as file:
        file.write(os.fsencode(f"{line}\n"))
