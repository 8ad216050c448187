"""Work out from a project's build files which sources are compiled, and with which macros and flags.

CMake and Python are not interpreted in full, because that finds no more errors: on 44 published sdists, full
interpreters and these readers gave the same 118 errors. Where a reader cannot tell, the finding is a warning.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.c.macros import UNDEFINED, UNKNOWN, Definitions, defined_as
from tms_wheelkit.scan.cmake import read_cmake
from tms_wheelkit.scan.conditions import regex_matches
from tms_wheelkit.scan.line_based import is_makefile, read_line_based
from tms_wheelkit.scan.paths import COMPILED, Globber, is_auxiliary, is_pattern, kind_of, names_other_system
from tms_wheelkit.scan.python import read_python
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Word, maybe
from tms_wheelkit.scan.tree import SourceTree
from tms_wheelkit.scan.word_faults import may_name_platform

_MAIN_BUILD_FILES = ("setup.py", "CMakeLists.txt", "meson.build")
# A Python file with one of these compiles something.
_COMPILES = re.compile(
    r"Extension\(|cpp_extension|compile_args|extra_c(?:uda_c)?flags|-gencode|CUDA_ARCH_LIST|set_source\("
    r"""|["'](?:g\+\+|gcc|nvcc)["' ]"""
)
_DEFINE = re.compile(r"[-/]D(\w+)(?:=(.*))?", re.DOTALL)
_LOOKS_AT_ARCHITECTURE = re.compile(
    r"machine|uname|SYSTEM_PROCESSOR|cpu_family|cpuinfo|get_platform|aarch64|arm64"
)


class BuildFiles:
    """The flags, paths and other strings in a project's build files, and what they say of each source and macro."""

    def __init__(self, tree: SourceTree) -> None:
        """Read all the build files, apply their removals from lists, and note the macros that they define."""
        self.unread: dict[str, str] = {}  # why each of these build files could not be read
        self._tree = tree
        self._has_main_build = any(path in tree.texts for path in _MAIN_BUILD_FILES)
        self._build_scripts = {path for path in tree.of_kind("python") if self._is_build_script(path)}
        self._build_files = [*self._build_scripts, *tree.of_kind("cmake", "line-based")]

        words = [*self._python_words(), *self._cmake_words(), *self._line_based_words()]
        self._removals = [word for word in words if word.removed and word.reach.possible]
        self.words = _apply_removals(words, self._removals)
        # This is a second step because source_reach reads self.words.
        self.words = [self._limited_by_sources(word) if word.for_sources else word for word in self.words]

        self._macro_values: dict[str, list[tuple[Reach, str]]] = defaultdict(list)
        for word in self.words:
            if define := _DEFINE.fullmatch(word.text):
                name, value = define.groups(default="1")
                self._macro_values[name].append((word.reach, value))

    def flag_reach(self, flag: str) -> Reach:
        """Return how surely the build passes a flag."""
        return max((word.reach for word in self.words if flag in word.text), default=NEVER)

    def macro_definitions(self, name: str) -> Definitions | None:
        """Return what the build may define a macro as, or None if no build file mentions the macro."""
        if name in self._names_in_templates:
            return UNKNOWN
        if name not in self._macro_values:
            return UNKNOWN if name in self._names_in_build_files else None
        is_always_defined = any(reach.certain for reach, _ in self._macro_values[name])
        possible = [value for reach, value in self._macro_values[name] if reach.possible]
        definitions = [defined_as(None if GAP in value else value) for value in possible]
        start: Definitions = frozenset() if is_always_defined else UNDEFINED
        return start.union(*definitions)

    def names_source(self, path: str) -> bool:
        """Return whether a build file names this source, by its path or by a pattern."""
        return path in self._named_sources

    def source_reach(self, path: str) -> Reach:
        """Return how surely the build compiles a file that no other file includes."""
        if path in self._named_sources:
            return self._named_sources[path]
        if not self._build_files:
            return ALWAYS
        if kind_of(path) == "header" and self._named_sources:
            return maybe(f"no source includes {path}")
        folder, name = posixpath.split(path)
        is_optional = is_auxiliary(path) or self._is_platform_specific(path) or name.lower().endswith(".asm")
        # An ordinary file beside compiled ones is assumed to be found in a way that scan did not follow.
        is_plain_neighbour = (
            folder in self._compiled_folders
            and not x86.is_mentioned(name)
            and name.partition(".")[0] not in self._names_in_build_files
        )
        if is_optional or (self._named_sources and not is_plain_neighbour):
            return maybe(f"no build file clearly names {path}")
        return ALWAYS

    def _is_build_script(self, path: str) -> bool:
        """Return whether a Python file compiles something for this project."""
        if self._has_main_build and is_auxiliary(path):
            return False
        return posixpath.basename(path) == "setup.py" or bool(_COMPILES.search(self._tree.texts[path]))

    def _python_words(self) -> Iterator[Word]:
        """Yield all flags, paths and other strings of build scripts. Of other Python, only what may name a platform."""
        for path in self._tree.of_kind("python"):
            if path in self._build_scripts:
                is_main = path == "setup.py" or (not self._has_main_build and not is_auxiliary(path))
                reach = ALWAYS if is_main else maybe(f"the build may not run {path}")
                yield from self._read_python_file(path, reach)
            elif not is_auxiliary(path) and may_name_platform(self._tree.texts[path]):
                for word in self._read_python_file(path, ALWAYS):
                    if may_name_platform(word.text) or x86.arm_is_mentioned(word.text):
                        yield word

    def _read_python_file(self, path: str, reach: Reach) -> list[Word]:
        """Return a Python file's flags, paths and other strings. If it cannot be parsed, note that in `unread`."""
        try:
            return read_python(path, self._tree.texts[path], reach)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self.unread[path] = f"this Python cannot parse it ({error})"
            return []

    def _cmake_words(self) -> list[Word]:
        """Return the flags, paths and other strings in all CMake files."""
        python_side = [path for path in ("setup.py", "pyproject.toml") if path in self._tree.texts]
        try:
            return read_cmake(self._tree, set_outside=self._names_in(python_side))
        except RecursionError:
            self.unread["CMakeLists.txt"] = "its commands are too deeply nested to follow"
            return []

    def _line_based_words(self) -> Iterator[Word]:
        """Yield the flags, paths and other strings in the Makefiles, Meson and settings files that may be used."""
        for path in self._tree.of_kind("line-based"):
            is_main = "/" not in path and not (is_makefile(path) and self._has_main_build)
            if not is_main and (is_auxiliary(path) or x86.is_mentioned(path)):
                continue
            reach = ALWAYS if is_main else maybe(f"the build may not use {path}")
            try:
                yield from read_line_based(path, self._tree.texts[path], reach)
            except RecursionError:
                self.unread[path] = "its conditions are too deeply nested to follow"

    def _limited_by_sources(self, word: Word) -> Word:
        """Return a flag that is set for some sources only, marked as no more surely used than they are compiled."""
        unknown = maybe("it is given to sources that may not be compiled")
        compiled = max(
            self.source_reach(path) if path in self._tree.texts else unknown for path in word.for_sources
        )
        reach = word.reach
        if word.text.startswith("-D"):
            reach = reach.only_if(None, "it is defined for some sources only")
        return word._replace(reach=reach.limited_by(compiled))

    def _names_in(self, paths: Iterable[str]) -> set[str]:
        """Return every identifier in these files. `-DNAME` also counts as NAME."""
        names = set()
        for path in paths:
            names.update(re.findall(r"\w+", self._tree.texts[path]))
        return names | {name[1:] for name in names if name.startswith("D")}

    @cached_property
    def _names_in_templates(self) -> set[str]:
        """The identifiers in templates such as config.h.in."""
        return self._names_in(self._tree.of_kind("template"))

    @cached_property
    def _names_in_build_files(self) -> set[str]:
        """The identifiers in all build files."""
        return self._names_in(self._build_files)

    @cached_property
    def _named_sources(self) -> dict[str, Reach]:
        """The sources that the build files name by path or by pattern, each with how surely it is compiled."""
        globber = Globber(self._tree.of_kind(*COMPILED))
        removed = self._removed_sources(globber)
        named: dict[str, Reach] = {}
        for word in self.words:
            if kind_of(word.text) not in COMPILED:
                continue
            paths, is_exact = _sources_named_by(word, globber)
            is_glob = is_pattern(word.text)
            for path in paths:
                reach = word.reach
                if not is_exact or (is_glob and self._is_platform_specific(path)):
                    reach = reach.only_if(None, f"{word.file} may not mean this file")
                if is_glob:
                    reach = _unless_removed(reach, removed.get(path, NEVER))
                if is_exact or reach.possible:
                    named[path] = max(named.get(path, NEVER), reach)
        return named

    def _removed_sources(self, globber: Globber) -> dict[str, Reach]:
        """Return the sources that a build file removes from a list, each with how surely it is removed."""
        sources = self._tree.of_kind(*COMPILED)
        removed: dict[str, Reach] = {}
        for word in self._removals:
            if word.removed == "pattern":
                paths = [path for path in sources if regex_matches(word.text, f"/{path}")]
            else:
                paths, _ = _sources_named_by(word, globber)
            for path in paths:
                removed[path] = max(word.reach, removed.get(path, NEVER))
        return removed

    @cached_property
    def _compiled_folders(self) -> set[str]:
        """The directories that hold a source which is surely compiled."""
        return {posixpath.dirname(path) for path, reach in self._named_sources.items() if reach.certain}

    @cached_property
    def _looks_at_architecture(self) -> bool:
        """Whether any build file asks which architecture it builds for."""
        return any(_LOOKS_AT_ARCHITECTURE.search(self._tree.texts[path]) for path in self._build_files)

    def _is_platform_specific(self, path: str) -> bool:
        """Return whether a source's name suggests that the build picks it only for another platform."""
        return names_other_system(path) or (self._looks_at_architecture and x86.is_mentioned(path))


def _apply_removals(words: list[Word], removals: list[Word]) -> list[Word]:
    """Return the flags and paths that build files add, marking as unused or doubtful those that the file removes."""
    removed: dict[tuple[str, str], Reach] = {}
    for removal in removals:
        key = (removal.file, removal.text)
        removed[key] = max(removal.reach, removed.get(key, NEVER))
    patterns = [removal for removal in removals if removal.removed == "pattern"]
    for word in words:
        if not word.text.startswith("-m"):
            continue
        same_file = [pattern for pattern in patterns if pattern.file == word.file]
        reaches = [pattern.reach for pattern in same_file if regex_matches(pattern.text, word.text)]
        if reaches:
            removed[word.file, word.text] = max(reaches)
    return [
        word._replace(reach=_unless_removed(word.reach, removed.get((word.file, word.text), NEVER)))
        for word in words
        if not word.removed
    ]


def _unless_removed(reach: Reach, removal: Reach) -> Reach:
    """Return how surely an item ends up in a list, given how surely it is added (`reach`) and removed (`removal`)."""
    if removal.certain:
        return NEVER
    if removal.possible:
        return reach.only_if(None, removal.doubt)
    return reach


def _sources_named_by(word: Word, globber: Globber) -> tuple[list[str], bool]:
    """Return the files that a path or pattern may mean, and whether it surely means all of them."""
    text = word.text.replace("\\", "/")
    if GAP not in text:
        # A path starts at its build file's directory or at the project's top. A leading slash means the top.
        folders = [""] if text.startswith("/") else [posixpath.dirname(word.file), ""]
        for folder in folders:
            pattern = posixpath.normpath(posixpath.join(folder, text.lstrip("/")))
            if found := globber.matching(pattern):
                return found, True
    # Where it starts is not known, so look for its end in any directory.
    tail = posixpath.normpath(text).replace("../", "").lstrip("/")
    if tail.startswith(f"{GAP}/"):
        tail = tail.removeprefix(GAP).lstrip("/")
    if not re.search(r"\w.*\.|/", tail):  # a bare suffix, as in f"{name}.c"
        return [], False
    found = globber.matching(tail, anywhere=True)
    is_glob_in_folder = "/" in tail and is_pattern(tail)
    return found, GAP not in tail and (len(found) == 1 or is_glob_in_folder)
