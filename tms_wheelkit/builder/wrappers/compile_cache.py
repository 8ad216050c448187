"""The compile cache: ccache, set up so that it cannot miss a change.

Its key is the preprocessed text of every pass, with the flags and the compiler. Its faster modes trust a list of
the headers that were read last time, and so miss a new header that hides another or answers __has_include.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from urllib.parse import quote

from tms_wheelkit.builder.compiles import RECORD
from tms_wheelkit.builder.nvcc_wrapper import Words, packaged_text
from tms_wheelkit.builder.wrappers.memory import behind_gate
from tms_wheelkit.builder.wrappers.view import AS_HERE, View
from tms_wheelkit.platforms import Arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.cpus import Cpu
from tms_wheelkit.runtime.host import words, write_script
from tms_wheelkit.session import Session

# Keys of another form must never be looked up, in this cache or a remote one.
_KEY_FORM = "every-pass-2"
SWITCH = "WHEELKIT_NO_COMPILE_CACHE"


@dataclass(frozen=True, kw_only=True)
class Caching:
    """What all of an attempt's compilers share."""

    ccache: PurePath
    attempt: Path
    temporary: PurePath
    places: str  # shell code that sets `attempt`, `source` and `here`, and defines `relative`
    moving_folders: tuple[str, ...] = ()  # gcc's own headers lie below these, which differ between machines
    memory_gate: Words
    stub: Words  # in a shard
    view: View = AS_HERE


def provision_build_tools(arch: Arch, session: Session) -> Path:
    """The prefix of ccache, make and pkgconf, as programs for `arch`."""
    return conda.prefix("build-tools", conda.package_set("build-tools", arch, arch), session)


def write_cached(path: Path, compiler: Path, identity: str, caching: Caching) -> Path:
    """A script that runs `compiler` through the cache. The shell word `identity` must change when the compiler does."""
    view = caching.view
    compiler = behind_gate(path.parent.with_name("gated") / path.name, compiler, caching.memory_gate, view)
    # On the command line, these beat whatever variables a project sets.
    options = (
        f"namespace={_KEY_FORM}",
        f"compiler_type={'nvcc' if path.name == 'nvcc' else 'gcc'}",
        "direct_mode=false",
        "depend_mode=false",
        "sloppiness=locale",
        "ignore_options=",
        # gcc names its own headers by their whole paths. For nvcc, nvcc_host.sh sees to that.
        f"base_dir={'' if path.name == 'nvcc' else ':'.join(caching.moving_folders)}",
        "hash_dir=false",
        "disable=false",
    )
    ccache, run = view.words(caching.ccache, *options), view.words(compiler)
    return write_script(
        path,
        caching.places,
        f"cached=${{{SWITCH}:+no}} identity={identity}",
        f"record={view.words(caching.attempt / RECORD)} temporary={words(caching.temporary)}",
        f'stub() {{ {view.words(*caching.stub or ["false"])} "$@"; }}',
        f'run() {{ exec {run} "$@"; }}',
        f'run_cached() {{ exec {ccache} "compiler_check=string:$identity" {run} "$@"; }}',
        packaged_text("cached.sh"),
    )


def nvcc_identity(tools: str, cpu: Cpu | None, x86_headers: Path | None, *, orders_text: bool) -> str:
    """With all that changes the flags of nvcc's parts, which are not among nvcc's."""
    scripts = "".join(map(packaged_text, ("gcc.sh", "nvcc_host.sh", "nvcc_part.sh")))
    more = [*([cpu.mcpu] if cpu else []), *([x86_headers.name] if x86_headers else [])]
    return words(" ".join([tools, str(orders_text), hashlib.sha256(scripts.encode()).hexdigest(), *more]))


def write_nvcc_passes(path: Path, cuda_home: str, command: str) -> Path:
    """Both are shell code. The host compiler that `command` runs must be behind nvcc_host.sh."""
    return write_script(
        path,
        f"cuda_home={cuda_home}",
        f'run_nvcc() {{ exec {command} "$@"; }}',
        packaged_text("nvcc_passes.sh"),
    )


def cache_variables(results: PurePath, temporary: PurePath) -> dict[str, str]:
    return {"CCACHE_DIR": str(results), "CCACHE_CONFIGPATH": "/dev/null", "CCACHE_TEMPDIR": str(temporary)}


def with_objects(variables: dict[str, str], storage: str | None) -> dict[str, str]:
    """`storage` comes before the user's own remote storage, and also gets what the local cache already has."""
    if not storage:
        return variables
    both = f"file://{quote(os.fsencode(storage))}|layout=flat {variables.get('CCACHE_REMOTE_STORAGE', '')}"
    return variables | {"CCACHE_REMOTE_STORAGE": both.strip(), "CCACHE_RESHARE": "1"}


def without_other_caches(variables: dict[str, str]) -> dict[str, str]:
    """The user's CCACHE_DISABLE is meant for ours. Set for all, it stops a ccache that is called by its path."""
    return variables | {SWITCH: "1" if variables.get("CCACHE_DISABLE") else "", "CCACHE_DISABLE": "1"}
