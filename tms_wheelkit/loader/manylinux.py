"""What a manylinux tag lets a wheel expect of the machine, according to auditwheel's policy data."""

import importlib.util
import json
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.platforms import LOADERS, Arch, Glibc, parse_manylinux_tag

DEFAULT_GLIBC: Glibc = (2, 28)
# These come with glibc, but the policies do not list them.
_LOADER_PARTS = frozenset({*LOADERS.values(), "linux-vdso.so.1"})


def tag_for(glibc: Glibc, arch: str) -> str:
    """Return the manylinux platform tag for a glibc version and an architecture."""
    return f"manylinux_{glibc[0]}_{glibc[1]}_{arch}"


@cache
def _policies() -> dict[Glibc, dict[str, Any]]:
    """Return auditwheel's manylinux policies by glibc version, oldest first."""
    # The file is found without importing auditwheel, which would slow every start.
    spec = importlib.util.find_spec("auditwheel")
    assert spec and spec.origin
    policies = json.loads((Path(spec.origin).parent / "policy" / "manylinux-policy.json").read_bytes())
    by_glibc = {}
    for policy in policies:
        tag = parse_manylinux_tag(policy["name"])
        if tag:
            glibc, _ = tag
            by_glibc[glibc] = policy
    return dict(sorted(by_glibc.items()))


@cache
def system_libraries() -> frozenset[str]:
    """Return the libraries that a manylinux wheel may expect on any machine."""
    return _LOADER_PARTS.union(*(policy["lib_whitelist"] for policy in _policies().values()))


@cache
def _glibc_needed_for(version: str, arch: Arch) -> Glibc | None:
    """Return the glibc of the oldest manylinux that has a symbol version, such as GLIBCXX_3.4.30.

    Return None for a kind of version that no policy covers.
    """
    family, _, number = version.partition("_")
    offered = {}
    for glibc, policy in _policies().items():
        offered[glibc] = policy["symbol_versions"].get(arch, {}).get(family) or ()
    oldest = next((glibc for glibc, numbers in offered.items() if number in numbers), None)
    match = re.fullmatch(r"GLIBC_(\d+)\.(\d+)(?:\.\d+)?", version)
    if match:
        # A policy may promise more than its number: manylinux_2_17 has GLIBC_2.18 on aarch64.
        named = int(match[1]), int(match[2])
        return min(named, oldest or named)
    if oldest:
        return oldest
    # A version above all those of the newest policy needs a still newer manylinux.
    major, minor = max(offered)
    known = [_numeric(each) for each in offered[major, minor]]
    if known and _numeric(number) > max(known):
        return major, minor + 1
    return None


def _numeric(number: str) -> tuple[int, ...]:
    """Return a dotted version as a tuple of numbers. Empty for other text."""
    return tuple(map(int, number.split("."))) if re.fullmatch(r"\d+(\.\d+)*", number) else ()


def newest_system_need(elf: Elf, arch: Arch, bundled: Collection[str]) -> tuple[Glibc, str] | None:
    """Return the manylinux glibc that a file needs at least, and the symbol version that makes it so.

    Only system libraries that are not `bundled` count. Return None if the file needs no version of them.
    """
    needs = []
    for library, versions in elf.version_needs.items():
        if library not in system_libraries() or library in bundled:
            continue
        for version in versions:
            glibc = _glibc_needed_for(version, arch)
            if glibc:
                needs.append((glibc, version))
    return max(needs, default=None)
