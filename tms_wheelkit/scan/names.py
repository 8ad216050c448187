"""File names that say x86_64, and folders that take CUDA to be in one place."""

import posixpath
import re
from collections.abc import Collection, Iterator

from tms_wheelkit.scan.kinds import PREPROCESSED, kind_of, names_other_system
from tms_wheelkit.scan.reach import Fault
from tms_wheelkit.scan.words import Word
from tms_wheelkit.scan.x86 import arm_is_mentioned

_PROCESSOR = re.compile(r"x86_64|amd64|x86-64(?=\.so|-linux)|(?<=linux[-_])x64")
_FILE_LIKE = re.compile(r"/|linux|\.(?:so|a|o|whl|tar|tgz|zip|deb|rpm|bin)\b", re.IGNORECASE)
_CUDA_FOLDER = re.compile(r"(?:/usr/local|/opt)/cuda(?:-[\d.]+)?(?![\w-])")
_HINTS = ("x86_64", "x86-64", "amd64", "-x64", "_x64", "/local/cuda", "/opt/cuda")
_TWINS = ("aarch64", "arm64", "sbsa")


def may_be_in(text: str) -> bool:
    return any(map(text.__contains__, _HINTS))


def faults(word: Word, neighbours: Collection[str]) -> Iterator[Fault]:
    """`neighbours` are the other strings of the same file."""
    for name in word.shown.split():
        if _is_for_x86_only(name, neighbours):
            yield Fault(
                "hard-coded-platform",
                word.file,
                word.line,
                name,
                f"has the processor written into {name}",
                _platform_fix(name, word.file),
                fatal=False,
            )
        if (folder := _CUDA_FOLDER.search(name)) and not word.fallback:
            yield Fault(
                "hard-coded-cuda-path",
                word.file,
                word.line,
                folder[0],
                f"takes CUDA to be in {folder[0]}",
                _cuda_fix(word.file),
                fatal=False,
            )


def _is_for_x86_only(name: str, neighbours: Collection[str]) -> bool:
    if not (_PROCESSOR.search(name) and _FILE_LIKE.search(name)) or _is_source(name):
        return False
    if arm_is_mentioned(name) or names_other_system(name) or re.search(r"apple|macosx|android", name):
        return False
    twins = [_PROCESSOR.sub(twin, name).split("...")[-1] or twin for twin in _TWINS]
    return not any(
        twin in text
        for text in neighbours
        if arm_is_mentioned(text)
        for twin in twins
        if arm_is_mentioned(twin)
    )


def _is_source(name: str) -> bool:
    """A source may well be named for the processor that it is written for."""
    return bool(posixpath.splitext(name)[1]) and kind_of(name) in PREPROCESSED


def _platform_fix(name: str, file: str) -> str:
    if "targets/" in name:
        return "use CUDA's include and lib64, which are links to the right target (sbsa-linux on ARM servers)"
    if file.endswith(".py"):
        if "cpython-" in name or re.search(r"linux-gnu\.so", name):
            return 'take a module\'s suffix from `sysconfig.get_config_var("EXT_SUFFIX")`'
        return "take the processor from `platform.machine()`"
    if kind_of(file) == "cmake":
        return "use `${CMAKE_SYSTEM_PROCESSOR}`, or `${CMAKE_LIBRARY_ARCHITECTURE}` for x86_64-linux-gnu"
    return "have the build supply the processor's name, or add the aarch64 name beside it"


def _cuda_fix(file: str) -> str:
    if file.endswith(".py"):
        return 'use `os.environ.get("CUDA_HOME", "/usr/local/cuda")`'
    if kind_of(file) == "cmake":
        return "use `find_package(CUDAToolkit REQUIRED)` and its targets, such as CUDA::cudart"
    return "take the folder from CUDA_HOME, and name headers and libraries without it"
