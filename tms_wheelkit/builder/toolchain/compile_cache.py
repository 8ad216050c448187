"""The compile cache: ccache, set up so that it cannot miss a change.

Its key is the preprocessed text of every pass, with the flags and the compiler. Its faster modes trust a list of
the headers that were read last time, and so miss a new header that hides another or answers __has_include.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tms_wheelkit import cache
from tms_wheelkit.builder.compiles import RECORD
from tms_wheelkit.builder.nvcc_wrapper import Words, packaged_text
from tms_wheelkit.builder.toolchain.memory import behind_gate
from tms_wheelkit.builder.toolchain.places import Places, with_plain_paths
from tms_wheelkit.runtime.host import words, write_script

# Keys of another form must never be looked up, in this cache or a remote one.
_KEY_FORM = "every-pass-1"
_SWITCH = "WHEELKIT_NO_COMPILE_CACHE"


@dataclass(frozen=True)
class Caching:
    """What all of an attempt's compilers share."""

    ccache: Path
    places: Places
    memory_gate: Path
    stand_in: Words  # in a shard


def write_cached(path: Path, compiler: Path, identity: str, caching: Caching) -> Path:
    """A script that runs `compiler` through the cache. `identity` must change whenever the compiler does."""
    ccache, places = caching.ccache, caching.places
    compiler = behind_gate(path.parent.with_name("gated") / path.name, compiler, caching.memory_gate)
    # On the command line, these beat whatever variables a project sets.
    options = (
        f"namespace={_KEY_FORM}",
        f"compiler_type={'nvcc' if path.name == 'nvcc' else 'gcc'}",
        "direct_mode=false",
        "depend_mode=false",
        "sloppiness=locale",
        "ignore_options=",
        # gcc names its own headers by their whole paths. For nvcc, write_nvcc_host sees to that.
        f"base_dir={'' if path.name == 'nvcc' else ':'.join(places.cache_spellings)}",
        "hash_dir=false",
        "disable=false",
    )
    return write_script(
        path,
        places.shell_code,
        f"cached=${{{_SWITCH}:+no}} identity={words(identity)}",
        f"record={words(places.attempt / RECORD)} temporary={words(places.plain_attempt / 'tmp')}",
        f'stand_in() {{ {words(*caching.stand_in or ["false"])} "$@"; }}',
        f'run() {{ exec {words(compiler)} "$@"; }}',
        f'run_cached() {{ exec {words(ccache, *options)} "compiler_check=string:$identity" {words(compiler)} "$@"; }}',
        packaged_text("cached.sh"),
    )


def write_nvcc_passes(path: Path, nvcc: Path, host_compiler: Path) -> Path:
    return write_script(
        path,
        f"cuda_home={words(nvcc.parent.parent)}",
        f'run_nvcc() {{ exec {words(nvcc, "-ccbin", host_compiler)} "$@"; }}',
        packaged_text("nvcc_passes.sh"),
    )


def write_nvcc_host(path: Path, gcc: Path, places: Places) -> Path:
    """Line markers name each header, and cicc copies them into -lineinfo. sed makes them relative."""
    edits = [
        rf's:^\(# [0-9]* "\){_as_pattern(name)}/:\1@UP@{relative}/:'
        for folder, relative in places.from_attempt.items()
        for name in places.spellings(folder)
    ]
    script = '"$to_attempt"'.join(map(words, ";".join(edits).split("@UP@")))
    return write_script(
        path,
        places.shell_code,
        f'run_gcc() {{ {words(gcc)} "$@"; }}',
        f'make_relative() {{ LC_ALL=C sed -i "/^# /{{"{script}";}}" "$1"; }}',
        packaged_text("nvcc_host.sh"),
    )


def write_nvlink(path: Path, places: Places) -> Path:
    """nvlink writes its -L folders into a note in its output."""
    return write_script(
        path,
        places.shell_code,
        "for argument do shift; case $argument in -L/*) path=${argument#-L}; relative; argument=-L$path ;; esac",
        '    set -- "$@" "$argument"',
        "done",
        'exec "$0-real" "$@"',
    )


def _as_pattern(text: str) -> str:
    return re.sub(r"([][.*^])", r"\\\1", text)


def write_launchers(folder: Path) -> None:
    """Many projects put a cache of their own before the compilers, which would key nvcc on one pass."""
    for name in ("ccache", "sccache"):
        write_script(folder / name, 'case $1 in -* | "") exit 0 ;; esac', 'exec "$@"')


def cache_variables(temporary: Path) -> dict[str, str]:
    return {
        "CCACHE_DIR": str(cache.section("compiled")),
        "CCACHE_CONFIGPATH": os.devnull,
        "CCACHE_TEMPDIR": str(temporary),
    }


def with_objects(variables: dict[str, str], storage: Path | None) -> dict[str, str]:
    """`storage` comes before the user's own remote storage, and also gets what the local cache already has."""
    if not storage:
        return variables
    ours = f"file://{quote(os.fsencode(with_plain_paths(str(storage))))}|layout=flat"
    both = f"{ours} {variables.get('CCACHE_REMOTE_STORAGE', '')}".strip()
    return variables | {"CCACHE_REMOTE_STORAGE": both, "CCACHE_RESHARE": "1"}


def without_other_caches(variables: dict[str, str]) -> dict[str, str]:
    """The user's CCACHE_DISABLE is meant for ours. Set for all, it stops a ccache that is called by its path."""
    return variables | {_SWITCH: "1" if variables.get("CCACHE_DISABLE") else "", "CCACHE_DISABLE": "1"}
