"""Choose what the action keeps in GitHub's cache, and under which keys. A repository has 10 GB for all its jobs."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.ci.action import ActionInputs
from tms_wheelkit.runtime.conda import LOCK_FILE
from tms_wheelkit.version import __version__

# Only public files are kept, since a fork's pull request can read a cache. They stay packed, at an eighth of the
# size. torch is left out: it is gigabytes, which come as fast from an index.
_TOOLCHAIN_ARCHIVES = ("*/*.conda", "*/*.tar.bz2", "*/nvidia_cuda_nvcc*.whl", "*/nvidia_nvvm*.whl")
_COMPILE_SECTIONS = ("compiled", "hints")
# ccache names its results by their long keys, and its own files by short words.
_RESULT_NAME = "?" * 20 + "*"


def toolchain_paths() -> str:
    """Return the patterns of the toolchain's downloads, one on each line, for actions/cache."""
    return "\n".join(str(cache.section("downloads") / pattern) for pattern in _TOOLCHAIN_ARCHIVES)


def toolchain_key(inputs: ActionInputs) -> str:
    """Return the toolchain's cache key, which jobs share whatever their source, Python, torch or shard."""
    chosen = [inputs[name] for name in ("command", "config", "arch", "cuda")]
    runner = [os.environ.get(name, "") for name in ("RUNNER_OS", "RUNNER_ARCH")]
    return f"tms-wheelkit-toolchain-{_digest([__version__, LOCK_FILE.read_text('utf-8'), *runner, *chosen])}"


def has_toolchain() -> bool:
    """Return whether any of the toolchain has been downloaded, so that there is something to save."""
    return any(list(cache.section("downloads").glob(pattern)) for pattern in _TOOLCHAIN_ARCHIVES)


def compiled_paths() -> str:
    """Return the directories of compile results and build hints, one on each line, for actions/cache."""
    return "\n".join(str(cache.section(name)) for name in _COMPILE_SECTIONS)


def compiled_prefix(inputs: ActionInputs) -> str:
    """Return the start of the compile results' key, which is the same for all runs that compile the same files."""
    chosen = [inputs[name] for name in ("source", "python", "torch", "gpu", "shard", "args")]
    return f"tms-wheelkit-compiled-{_digest([toolchain_key(inputs), *chosen])}-"


def compiled_key(inputs: ActionInputs) -> str:
    """Return the compile results' key, which changes whenever a file is compiled, or "" if there are no results."""
    names = sorted(path.name for path in _compile_results())
    if not names:
        return ""
    return compiled_prefix(inputs) + _digest(names)


def drop_unused_results(since: float) -> None:
    """Delete the compile results that were not used after this time, so that a saved cache does not keep growing."""
    for result in _compile_results():
        if result.stat().st_mtime < since:  # ccache touches a result when it uses it
            with suppress(PermissionError):  # a container's root may own it
                result.unlink()


def _compile_results() -> list[Path]:
    """Return the files of ccache's results."""
    return [path for path in cache.section("compiled").rglob(_RESULT_NAME) if path.is_file()]


def _digest(words: list[str]) -> str:
    """Return a short hash of a list of strings."""
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]
