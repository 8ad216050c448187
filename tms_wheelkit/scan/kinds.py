"""What a file's path says about it."""

import posixpath
import re
from functools import lru_cache
from typing import Literal

Kind = Literal["c", "c++", "cuda", "assembly", "header", "cmake", "python", "recipe", "template"]
COMPILED: tuple[Kind, ...] = ("c", "c++", "cuda", "assembly")
PREPROCESSED: tuple[Kind, ...] = (*COMPILED, "header")

_SUFFIXES: dict[Kind, str] = {
    "c": ".c",
    "c++": ".cc .cpp .cxx .c++ .cppm",
    "cuda": ".cu",
    "assembly": ".s .sx .asm",
    "header": ".h .hh .hpp .hxx .h++ .cuh .inl .inc .ipp .tpp .tcc .icc .def",
    "cmake": ".cmake",
    "python": ".py",
    "recipe": ".mk .mak",
    "template": ".in .cmakein .ac .am .m4 .pyx .pxd .bazel .bzl",
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_BY_NAME: dict[str, Kind] = {
    "cmakelists.txt": "cmake",
    "makefile": "recipe",
    "gnumakefile": "recipe",
    "meson.build": "recipe",
    "pyproject.toml": "recipe",
    "setup.cfg": "recipe",
}
_ASIDE = re.compile(
    r"(?:^|/)(?:(?:\w+[-_])?(?:test(?:s|ing)?|bench(?:marks?)?|examples?|samples?|fuzz\w*)|docs?|demos?|tools|scripts"
    r"|contrib|_?vendor(?:ed)?(?:[-_]\w+)?|(?:third|3rd)[-_]?party|extern(?:als?)?(?:[-_]\w+)?|_?deps|dependencies|subprojects|submodules)/",
    re.IGNORECASE,
)
_OTHER_SYSTEM = re.compile(
    r"(?<![a-z])(?:win(?:32|64|dows)?|msvc|mingw|darwin|mac(?:os)?|osx)(?![a-z])", re.I
)


@lru_cache(maxsize=65536)
def kind_of(path: str) -> Kind | None:
    name = posixpath.basename(path)
    if name.endswith(".C"):
        return "c++"
    name = name.lower()
    if name.endswith((".h.cmake", ".hpp.cmake")):
        return "template"
    suffix = posixpath.splitext(name)[1]
    # Some libraries, like the standard one, give their headers no suffix.
    return _BY_NAME.get(name) or (_BY_SUFFIX.get(suffix) if suffix or name.startswith(".") else "header")


def language_of(path: str) -> Kind:
    """What a file is compiled as. Of most headers that is not known."""
    by_suffix: dict[str, Kind] = {".hpp": "c++", ".hh": "c++", ".hxx": "c++", ".cuh": "cuda"}
    return by_suffix.get(posixpath.splitext(path)[1].lower()) or kind_of(path) or "header"


def is_aside(path: str) -> bool:
    """Whether the file is among tests, examples or bundled libraries, of which a build takes only a part."""
    return bool(_ASIDE.search(path))


def names_other_system(text: str) -> bool:
    return bool(_OTHER_SYSTEM.search(text))
