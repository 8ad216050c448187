"""What a project's build files say: which sources are compiled, with which macros and flags."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from tms_wheelkit.scan import kinds, names, x86
from tms_wheelkit.scan.c.macros import UNDEFINED, UNKNOWN, Meanings, defined_as
from tms_wheelkit.scan.cmake.read import read_cmake
from tms_wheelkit.scan.globs import Globber, is_pattern
from tms_wheelkit.scan.python.read import read_python
from tms_wheelkit.scan.reach import ALWAYS, NEVER, Reach, maybe
from tms_wheelkit.scan.recipes import read_recipe
from tms_wheelkit.scan.tree import Tree
from tms_wheelkit.scan.words import GAP, Word

_COMPILES = re.compile(
    r"Extension\(|cpp_extension|compile_args|extra_c(?:uda_c)?flags|-gencode|CUDA_ARCH_LIST|set_source\("
    r"""|["'](?:g\+\+|gcc|nvcc)["' ]"""
)
_DEFINE = re.compile(r"[-/]D(\w+)(?:=(.*))?", re.DOTALL)
_LOOKS_AT_PROCESSOR = re.compile(
    r"machine|uname|SYSTEM_PROCESSOR|cpu_family|cpuinfo|get_platform|aarch64|arm64"
)


class BuildFiles:
    def __init__(self, tree: Tree) -> None:
        self.unread: dict[str, str] = {}
        self._tree = tree
        self._has_main_build = any(
            path in tree.texts for path in ("setup.py", "CMakeLists.txt", "meson.build")
        )
        self._scripts = [path for path in tree.of_kind("python") if self._is_script(path)]
        self._drivers = [*self._scripts, *tree.of_kind("cmake", "recipe")]
        self.words = [*self._python_words(), *self._cmake_words(), *self._recipe_words()]
        self.words = [self._tied_to_sources(word) if word.for_sources else word for word in self.words]
        self._definitions: dict[str, list[tuple[Reach, str]]] = defaultdict(list)
        for word in self.words:
            if match := _DEFINE.fullmatch(word.text):
                self._definitions[match[1]].append((word.reach, "1" if match[2] is None else match[2]))

    def _tied_to_sources(self, word: Word) -> Word:
        compiled = (
            self.source_reach(path) if path in self._tree.texts else ALWAYS for path in word.for_sources
        )
        return word._replace(reach=word.reach.within(max(compiled)))

    def _is_script(self, path: str) -> bool:
        if self._has_main_build and kinds.is_aside(path):
            return False
        return posixpath.basename(path) == "setup.py" or bool(_COMPILES.search(self._tree.texts[path]))

    def _python_words(self) -> Iterator[Word]:
        for path in self._tree.of_kind("python"):
            text = self._tree.texts[path]
            is_script = path in self._scripts
            if not is_script and (kinds.is_aside(path) or not names.may_be_in(text)):
                continue
            is_main = path == "setup.py" or (not self._has_main_build and not kinds.is_aside(path))
            reach = ALWAYS if is_main or not is_script else maybe(f"the build may not run {path}")
            try:
                words = read_python(path, text, reach)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                self.unread[path] = f"this Python cannot parse it ({error})"
                continue
            # Other Python compiles nothing: only the binaries that it names matter.
            yield from (
                word
                for word in words
                if is_script or names.may_be_in(word.text) or x86.arm_is_mentioned(word.text)
            )

    def _cmake_words(self) -> list[Word]:
        python_side = [path for path in ("setup.py", "pyproject.toml") if path in self._tree.texts]
        try:
            words, whole = read_cmake(self._tree, self._names_in(python_side))
        except RecursionError:
            words, whole = [], False
        if not whole:
            self.unread["CMakeLists.txt"] = "its commands are too many or too deeply nested to follow"
        return words

    def _recipe_words(self) -> Iterator[Word]:
        texts = self._tree.texts

        for path in self._tree.of_kind("recipe"):
            is_make = not path.endswith(("meson.build", ".toml", ".cfg"))
            is_main = "/" not in path and not (is_make and self._has_main_build)
            if is_main or not (kinds.is_aside(path) or x86.is_mentioned(path)):
                yield from read_recipe(
                    path, texts[path], ALWAYS if is_main else maybe(f"the build may not use {path}")
                )

    def _names_in(self, paths: Iterable[str]) -> set[str]:
        found = {name for path in paths for name in re.findall(r"\w+", self._tree.texts[path])}
        return found | {name[1:] for name in found if name.startswith("D")}

    @cached_property
    def _templated(self) -> set[str]:
        return self._names_in(self._tree.of_kind("template"))

    @cached_property
    def _mentioned(self) -> set[str]:
        return self._names_in(self._drivers)

    def has_flag(self, flag: str) -> Reach:
        return max((word.reach for word in self.words if flag in word.text), default=NEVER)

    def macro(self, name: str) -> Meanings | None:
        """What the build defines `name` as; None if it knows nothing of it."""
        if name in self._templated:
            return UNKNOWN
        if name not in self._definitions:
            return UNKNOWN if name in self._mentioned else None
        given = [(reach, value) for reach, value in self._definitions[name] if reach.possible]
        meanings = UNDEFINED if not any(reach.certain for reach, _ in given) else frozenset()
        return meanings.union(*(defined_as(None if GAP in value else value) for _, value in given))

    @cached_property
    def _named(self) -> dict[str, Reach]:
        """The sources that the build files name, by their paths or by patterns."""
        globber = Globber(self._tree.of_kind(*kinds.COMPILED))
        named: dict[str, Reach] = {}
        for word in self.words:
            if kinds.kind_of(word.text) not in kinds.COMPILED:
                continue
            paths, is_exact = _meant_by(word, globber)
            for path in paths:
                is_open = not is_exact or (is_pattern(word.text) and self._may_be_picked_out(path))
                reach = word.reach.given(None if is_open else True, f"{word.file} may not mean this file")
                if is_exact or reach.possible:
                    named[path] = max(named.get(path, NEVER), reach)
        return named

    @cached_property
    def _looks_at_processor(self) -> bool:
        return any(_LOOKS_AT_PROCESSOR.search(self._tree.texts[path]) for path in self._drivers)

    def _may_be_picked_out(self, path: str) -> bool:
        return kinds.names_other_system(path) or (self._looks_at_processor and x86.is_mentioned(path))

    def names_source(self, path: str) -> bool:
        return path in self._named

    @cached_property
    def _compiled_folders(self) -> set[str]:
        return {posixpath.dirname(path) for path, reach in self._named.items() if reach.certain}

    def source_reach(self, path: str) -> Reach:
        """Whether a file that no other includes is compiled."""
        if path in self._named:
            return self._named[path]
        if not self._drivers:
            return ALWAYS
        if kinds.kind_of(path) == "header" and self._named:
            return maybe(f"no source includes {path}")
        folder, name = posixpath.split(path)
        is_optional = kinds.is_aside(path) or self._may_be_picked_out(path) or name.lower().endswith(".asm")
        # Among named sources, a plain neighbour is taken to be found by means that were not followed.
        is_neighbour = (
            folder in self._compiled_folders
            and not x86.is_mentioned(name)
            and name.partition(".")[0] not in self._mentioned
        )
        if is_optional or (self._named and not is_neighbour):
            return maybe(f"no build file clearly names {path}")
        return ALWAYS


def _meant_by(word: Word, globber: Globber) -> tuple[list[str], bool]:
    """The files that a word may mean, and whether it surely means all of them."""
    text = word.text.replace("\\", "/")
    if GAP not in text:
        # CMake's names start at the project's top; the others' at their own folder, or at the top.
        for folder in ("",) if text.startswith("/") else (posixpath.dirname(word.file), ""):
            if found := globber.matching(posixpath.normpath(posixpath.join(folder, text.lstrip("/")))):
                return found, True
    tail = posixpath.normpath(text).replace("../", "").lstrip("/")
    tail = tail.removeprefix(GAP).lstrip("/") if tail.startswith(f"{GAP}/") else tail
    if not re.search(r"\w.*\.|/", tail):  # a bare suffix, as in f"{name}.c"
        return [], False
    found = globber.matching(tail, anywhere=True)
    return found, GAP not in tail and (len(found) == 1 or ("/" in tail and is_pattern(tail)))
