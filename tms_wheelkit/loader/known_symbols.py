"""What the machine's libraries, the driver and each CPython define. scripts/list_symbols.py reads that."""

import json
import re
import zlib
from functools import cache
from pathlib import Path

from tms_wheelkit.platforms import Glibc, PythonVersion

DATA = Path(__file__).parent.parent / "data" / "symbols"
PYTHON_NAME = re.compile(r"_?P[yY]")
LIBC, LIBSTDCXX, LIBGCC = "libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"
LIBCUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# The table has these under libc, since every Python process has them.
_PARTS_OF_LIBC = re.compile(r"ld-linux|linux-vdso|lib(m|dl|rt|util|pthread)\.so")
# Each is in every Python process, where glibc still has it apart.
IN_EVERY_PYTHON = re.compile(r"ld-linux|linux-vdso|lib(c|m|dl|util|pthread)\.so")
_LINKED_BY = {LIBSTDCXX: (LIBGCC, "libm.so.6"), "librt.so.1": ("libpthread.so.0",)}
_OFTEN_LINKED = re.compile(r"lib(m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z)\.so")
# A driver may be newer than the headers that were read. No table is kept of the desktop's libraries.
_OWN_PREFIXES = (
    (re.compile(r"libcuda\.so"), re.compile(r"cu[A-Z]")),
    (re.compile(r"libnvidia-ml\.so"), re.compile(r"nvml")),
    (re.compile(r"libGL\.so|lib(X11|Xext|Xrender|ICE|SM)\.so"), re.compile(r"_*(gl|X|x|Ice|Sm|DPMS|uuid)")),
    (re.compile(r"libg(lib|object|thread)-2\.0\.so"), re.compile(r"_*(g_|glib_|pcre|ffi_)")),
)


@cache
def _rows(name: str) -> dict[str, str]:
    rows: dict[str, str] = json.loads(zlib.decompress((DATA / f"{name}.json.gz").read_bytes(), wbits=31))
    return rows


@cache
def _table(name: str) -> dict[str, frozenset[str]]:
    return {key: frozenset(names.split()) for key, names in _rows(name).items()}


def library_defining(symbol: str) -> str | None:
    """The soname of the machine's library, or the driver's, that is known to define a symbol."""
    libraries = _table("libraries")
    first = (LIBC, LIBGCC, *libraries)
    return next((soname for soname in first if symbol in libraries[soname]), None)


def defines(soname: str, symbol: str) -> bool | None:
    """Whether linking one of the machine's libraries brings a symbol. None for a library that is not known."""
    libraries = _table("libraries")
    soname = LIBC if _PARTS_OF_LIBC.match(soname) else soname
    if symbol in libraries.get(soname, ()) or (soname == LIBSTDCXX and symbol in libraries[LIBGCC]):
        return True
    for names, prefix in _OWN_PREFIXES:
        if names.match(soname):
            return bool(prefix.match(symbol))
    return False if soname in libraries else None


@cache
def late_in_glibc() -> dict[str, tuple[Glibc, str]]:
    """Map each symbol that some glibc's Python process lacks to the first glibc where it does not.

    With that comes the library that had the symbol before, such as librt.so.1, or else an empty name.
    """
    late = {}
    for key, names in _rows("late-in-glibc").items():
        minor, _, library = key.partition(" ")
        late.update(dict.fromkeys(names.split(), ((2, int(minor)), library)))
    return late


def may_bring(soname: str, other: str) -> bool:
    """Tell whether loading one of the machine's libraries, or one that is not known, may load another."""
    if soname == other or other in _LINKED_BY.get(soname, ()):
        return True
    is_known = _PARTS_OF_LIBC.match(soname) or (
        soname in _table("libraries") and soname not in (LIBCUDA, NVML)
    )
    return not is_known and bool(_OFTEN_LINKED.match(other))


@cache
def python_symbols(python: PythonVersion) -> frozenset[str] | None:
    """None for a Python that was not read."""
    names = _rows("pythons").get(str(python))
    return None if names is None else frozenset(names.split())


def is_pythons(symbol: str) -> bool:
    """Whether any CPython defines it."""
    return bool(PYTHON_NAME.match(symbol)) and symbol in _of_any_python()


@cache
def _of_any_python() -> frozenset[str]:
    return frozenset().union(*_table("pythons").values(), *_table("stable-abi").values())


@cache
def stable_since(symbol: str) -> int | None:
    """The minor version that added a symbol to the stable ABI."""
    return next((int(minor) for minor, names in _table("stable-abi").items() if symbol in names), None)
