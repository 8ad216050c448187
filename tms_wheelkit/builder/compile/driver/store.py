"""Store the results of compiles and preprocessor passes under the driver's own keys."""

import os
import zlib
from contextlib import suppress
from typing import NamedTuple

from .compiler import run_program
from .settings import DRIVER_DIR, DriverSettings

NO_OP_COMPILER = "idle"  # the name of an empty script in the driver's directory
# The variables that the driver's ccache gets. Other CCACHE_ variables are meant for a project's own ccache.
_CCACHE_VARIABLES = ("CCACHE_DIR", "CCACHE_MAXSIZE", "CCACHE_RECACHE", "CCACHE_REMOTE_STORAGE")
_CCACHE_OPTIONS = ("compiler_check=none", "compiler_type=other", "direct_mode=false", "sloppiness=locale")
# `LocalStore` has 256 directories, so it keeps at most 4,096 entries. One takes up to about 150 KB, with torch.
_MAX_ENTRIES_PER_DIRECTORY = 16


class CompileCacheEntry(NamedTuple):
    """What is stored under one key."""

    content: bytes  # an object file, or the description of a preprocessor pass
    stdout: bytes = b""
    stderr: bytes = b""


class CcacheStore:
    """One key's entry in ccache, which provides local and remote storage and a size limit.

    ccache is shown a fake compile: its source is the key, its compiler does nothing, and its object file is
    the whole entry. Those files are written to `work_dir`.
    """

    def __init__(
        self, key: str, settings: DriverSettings, work_dir: str, environment: dict[str, str]
    ) -> None:
        self._key = key
        self._settings = settings
        self._work_dir = work_dir
        self._environment = environment
        self._entry_path = f"{work_dir}/result.o"

    def get(self) -> CompileCacheEntry | None:
        """Return the stored entry, or None if there is none."""
        with suppress(FileNotFoundError):
            os.unlink(self._entry_path)  # left by another key
        self._run_ccache({})
        with suppress(FileNotFoundError), open(self._entry_path, "rb") as file:
            stdout_size, stderr_size = map(int, file.readline().split())
            stdout = file.read(stdout_size)
            stderr = file.read(stderr_size)
            return CompileCacheEntry(file.read(), stdout, stderr)
        return None

    def put(self, entry: CompileCacheEntry) -> None:
        """Store an entry, in place of any earlier one."""
        with open(self._entry_path, "wb") as file:
            file.write(b"%d %d\n" % (len(entry.stdout), len(entry.stderr)))
            file.writelines([entry.stdout, entry.stderr, entry.content])
        self._run_ccache({"CCACHE_RECACHE": "1"})

    def _run_ccache(self, extra_variables: dict[str, str]) -> None:
        """Run the fake compile. On a hit ccache writes the entry's file, and on a miss it stores that file."""
        key_path = f"{self._work_dir}/key.i"
        with open(key_path, "w") as file:
            file.write(self._key)
        ccache = self._settings.ccache
        fake_compile = [f"{DRIVER_DIR}/{NO_OP_COMPILER}", "-c", key_path, "-o", self._entry_path]
        environment = self._ccache_environment() | extra_variables
        status = run_program(ccache, [ccache, *_CCACHE_OPTIONS, *fake_compile], environment).status
        if status:
            raise OSError(f"ccache ended with exit status {status}")

    def _ccache_environment(self) -> dict[str, str]:
        """Return the environment for ccache, without the configuration of a project's own ccache."""
        environment = {
            name: value
            for name, value in self._environment.items()
            if name in _CCACHE_VARIABLES or not name.startswith("CCACHE_")
        }
        environment["CCACHE_CONFIGPATH"] = "/dev/null"
        environment["CCACHE_TEMPDIR"] = self._work_dir
        if self._settings.objects:
            # The storage of --objects is asked before the user's own, and also gets each local hit.
            users_storage = environment.get("CCACHE_REMOTE_STORAGE", "")
            environment["CCACHE_REMOTE_STORAGE"] = f"{self._settings.objects} {users_storage}".strip()
            environment["CCACHE_RESHARE"] = "1"
        return environment


class LocalStore:
    """One key's entry as a plain file in ccache's directory, which is quicker to read than to start ccache.

    It is for the small entries of preprocessor passes, when no other machine needs them. ccache's size limit
    does not cover these files, so the store itself removes the ones that were used least recently.
    """

    def __init__(self, key: str, environment: dict[str, str]) -> None:
        self._folder = f"{environment['CCACHE_DIR']}/passes/{key[:2]}"
        self._path = f"{self._folder}/{key}"
        self._always_misses = "CCACHE_RECACHE" in environment

    def get(self) -> CompileCacheEntry | None:
        """Return the stored entry, or None if there is none or it is damaged."""
        if self._always_misses:
            return None
        with suppress(OSError):
            os.utime(self._path)  # mark it as used, as ccache does with its own entries
        with suppress(OSError, zlib.error), open(self._path, "rb") as file:
            return CompileCacheEntry(zlib.decompress(file.read()))
        return None

    def put(self, entry: CompileCacheEntry) -> None:
        """Store an entry's content, in place of any earlier one."""
        os.makedirs(self._folder, exist_ok=True)
        with open(f"{self._path}.{os.getpid()}", "wb") as file:
            file.write(zlib.compress(entry.content, 1))
        os.replace(file.name, self._path)
        self._remove_oldest()

    def _remove_oldest(self) -> None:
        """Keep this entry's directory within its limit, by removing the files that were used least recently."""
        paths = [f"{self._folder}/{name}" for name in os.listdir(self._folder)]
        with suppress(OSError):  # another compiler may be removing the same files
            paths.sort(key=os.path.getmtime, reverse=True)
            for path in paths[_MAX_ENTRIES_PER_DIRECTORY:]:
                os.unlink(path)


def store_for_pass(
    key: str, settings: DriverSettings, work_dir: str, environment: dict[str, str]
) -> CcacheStore | LocalStore:
    """Return the store for a preprocessor pass: ccache if other machines share the cache, else a plain file."""
    is_shared = settings.objects or "CCACHE_REMOTE_STORAGE" in environment
    if is_shared or "CCACHE_DIR" not in environment:
        return CcacheStore(key, settings, work_dir, environment)
    return LocalStore(key, environment)
