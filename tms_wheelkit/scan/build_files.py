"""What a project's build files say: which sources are compiled, with which macros and flags."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.c.macros import UNDEFINED, UNKNOWN, Meanings, defined_as
from tms_wheelkit.scan.cmake import read_cmake
from tms_wheelkit.scan.paths import COMPILED, Globber, is_aside, is_pattern, kind_of, names_other_system
from tms_wheelkit.scan.python import read_python
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Truth, Word, maybe, undecided
from tms_wheelkit.scan.reader import Place, Reader, matches
from tms_wheelkit.scan.tree import Tree
from tms_wheelkit.scan.word_faults import may_name_platform

_COMPILES = re.compile(
    r"Extension\(|cpp_extension|compile_args|extra_c(?:uda_c)?flags|-gencode|CUDA_ARCH_LIST|set_source\("
    r"""|["'](?:g\+\+|gcc|nvcc)["' ]"""
)
_DEFINE = re.compile(r"[-/]D(\w+)(?:=(.*))?", re.DOTALL)
_LOOKS_AT_ARCHITECTURE = re.compile(
    r"machine|uname|SYSTEM_PROCESSOR|cpu_family|cpuinfo|get_platform|aarch64|arm64"
)


class BuildFiles:
    def __init__(self, tree: Tree) -> None:
        self.unread: dict[str, str] = {}
        self._tree = tree
        self._has_main_build = any(
            path in tree.texts for path in ("setup.py", "CMakeLists.txt", "meson.build")
        )
        self._scripts = set(filter(self._is_script, tree.of_kind("python")))
        self._drivers = [*self._scripts, *tree.of_kind("cmake", "recipe")]
        words = [*self._python_words(), *self._cmake_words(), *self._recipe_words()]
        self._removals = [word for word in words if word.removed and word.reach.possible]
        gone = {
            (word.file, word.text): word.reach for word in sorted(self._removals, key=lambda one: one.reach)
        }
        patterns = [word for word in self._removals if word.removed == "pattern"]
        for flag in (word for word in words if word.text.startswith("-m")):
            if found := [
                one.reach for one in patterns if one.file == flag.file and matches(one.text, flag.text)
            ]:
                gone[flag.file, flag.text] = max(found)
        self.words = [
            word._replace(reach=_unless(word.reach, gone.get((word.file, word.text), NEVER)))
            for word in words
            if not word.removed
        ]
        self.words = [self._tied_to_sources(word) if word.for_sources else word for word in self.words]
        self._definitions: dict[str, list[tuple[Reach, str]]] = defaultdict(list)
        for word in self.words:
            if match := _DEFINE.fullmatch(word.text):
                self._definitions[match[1]].append((word.reach, "1" if match[2] is None else match[2]))

    def _tied_to_sources(self, word: Word) -> Word:
        unknown = maybe("it is given to sources that may not be compiled")
        compiled = max(
            self.source_reach(path) if path in self._tree.texts else unknown for path in word.for_sources
        )
        reach = word.reach.given(
            None if word.text.startswith("-D") else True, "it is defined for some sources only"
        )
        return word._replace(reach=reach.within(compiled))

    def _is_script(self, path: str) -> bool:
        if self._has_main_build and is_aside(path):
            return False
        return posixpath.basename(path) == "setup.py" or bool(_COMPILES.search(self._tree.texts[path]))

    def _python_words(self) -> Iterator[Word]:
        for path in self._tree.of_kind("python"):
            text = self._tree.texts[path]
            is_script = path in self._scripts
            if not is_script and (is_aside(path) or not may_name_platform(text)):
                continue
            is_main = path == "setup.py" or (not self._has_main_build and not is_aside(path))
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
                if is_script or may_name_platform(word.text) or x86.arm_is_mentioned(word.text)
            )

    def _cmake_words(self) -> list[Word]:
        python_side = [path for path in ("setup.py", "pyproject.toml") if path in self._tree.texts]
        try:
            return read_cmake(self._tree, self._names_in(python_side))
        except RecursionError:
            self.unread["CMakeLists.txt"] = "its commands are too deeply nested to follow"
            return []

    def _recipe_words(self) -> Iterator[Word]:
        for path in self._tree.of_kind("recipe"):
            is_main = "/" not in path and not (_is_makefile(path) and self._has_main_build)
            if is_main or not (is_aside(path) or x86.is_mentioned(path)):
                reach = ALWAYS if is_main else maybe(f"the build may not use {path}")
                try:
                    yield from _read_recipe(path, self._tree.texts[path], reach)
                except RecursionError:
                    self.unread[path] = "its conditions are too deeply nested to follow"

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
        globber = Globber(self._tree.of_kind(*COMPILED))
        named: dict[str, Reach] = {}
        removed: dict[str, Reach] = {}
        for word in self._removals:
            if word.removed == "pattern":
                paths = [path for path in self._tree.of_kind(*COMPILED) if matches(word.text, f"/{path}")]
            else:
                paths = _meant_by(word, globber)[0]
            removed |= {path: max(word.reach, removed.get(path, NEVER)) for path in paths}
        for word in self.words:
            if kind_of(word.text) not in COMPILED:
                continue
            paths, is_exact = _meant_by(word, globber)
            for path in paths:
                is_open = not is_exact or (is_pattern(word.text) and self._may_be_picked_out(path))
                reach = word.reach.given(None if is_open else True, f"{word.file} may not mean this file")
                if is_pattern(word.text):
                    reach = _unless(reach, removed.get(path, NEVER))
                if is_exact or reach.possible:
                    named[path] = max(named.get(path, NEVER), reach)
        return named

    @cached_property
    def _looks_at_architecture(self) -> bool:
        return any(_LOOKS_AT_ARCHITECTURE.search(self._tree.texts[path]) for path in self._drivers)

    def _may_be_picked_out(self, path: str) -> bool:
        return names_other_system(path) or (self._looks_at_architecture and x86.is_mentioned(path))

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
        if kind_of(path) == "header" and self._named:
            return maybe(f"no source includes {path}")
        folder, name = posixpath.split(path)
        is_optional = is_aside(path) or self._may_be_picked_out(path) or name.lower().endswith(".asm")
        # Among named sources, a plain neighbour is taken to be found by means that were not followed.
        is_neighbour = (
            folder in self._compiled_folders
            and not x86.is_mentioned(name)
            and name.partition(".")[0] not in self._mentioned
        )
        if is_optional or (self._named and not is_neighbour):
            return maybe(f"no build file clearly names {path}")
        return ALWAYS


def _unless(reach: Reach, removal: Reach) -> Reach:
    return reach.given(False if removal.certain else None if removal.possible else True, removal.doubt)


def _meant_by(word: Word, globber: Globber) -> tuple[list[str], bool]:
    """The files that a word may mean, and whether it surely means all of them."""
    text = word.text.replace("\\", "/")
    if GAP not in text:
        # A name starts at its file's directory or at the project's top, for which a leading slash stands.
        for folder in ("",) if text.startswith("/") else (posixpath.dirname(word.file), ""):
            if found := globber.matching(posixpath.normpath(posixpath.join(folder, text.lstrip("/")))):
                return found, True
    tail = posixpath.normpath(text).replace("../", "").lstrip("/")
    tail = tail.removeprefix(GAP).lstrip("/") if tail.startswith(f"{GAP}/") else tail
    if not re.search(r"\w.*\.|/", tail):  # a bare suffix, as in f"{name}.c"
        return [], False
    found = globber.matching(tail, anywhere=True)
    return found, GAP not in tail and (len(found) == 1 or ("/" in tail and is_pattern(tail)))


_CONDITIONAL = re.compile(r"\s*(?:(else\s+|el)?(if(?:n?eq|n?def)?)\b(.*)|(else)\b|(endif)\b)")
_COMMENT = re.compile(r"""(?:[^#"']|"[^"]*"|'[^']*'|["'])*""")
_MAKE_REFERENCE = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}")
_ONLY_TRIED = re.compile(r"(?:has|supported)_(?:multi_)?argument|\.compiles\(|cc-option|\$\(filter|\becho\b")
_SHELL_TEST = re.compile(r"(?:^|[;&|@])\s*(?:if|case)\s")
_CHOICE = re.compile(r"(\$\(if\s[^()]*\)|\s\?\s.*)")  # Make's $(if a,b,c), and Meson's a ? b : c
_BUILD_TABLE = re.compile(r"tool\.(?:setuptools|scikit-build|meson-python|py-build-cmake)|build_ext|bdist")
_BUILD_KEY = re.compile(r"(?i)sources|args|flags|define|[-_]dirs|plat[-_]name|architectures")


def _is_makefile(path: str) -> bool:
    return not path.endswith(("meson.build", ".toml", ".cfg"))


def _read_recipe(path: str, text: str, reach: Reach) -> Iterator[Word]:
    """A Makefile, meson.build, pyproject.toml or setup.cfg, line by line."""
    is_settings, is_make = path.endswith((".toml", ".cfg")), _is_makefile(path)
    reader = Reader(reach, {})
    table = key = ""
    truth: Truth = True
    unfinished = 0  # above 0 while the statement that `truth` is about goes on in the next line
    for number, whole in enumerate(text.split("\n"), 1):
        line = code[0] if "#" in whole and (code := _COMMENT.match(whole)) else whole
        assigned = re.match(r"\s*(?:export\s+)?([\w.-]+)\s*([?:+]?)=", line)
        branch = _CONDITIONAL.match(line)
        if is_settings:  # only the tables that configure a build
            if heading := re.fullmatch(r"\s*\[+([\w.\"' -]+)\]+\s*", line):
                table = heading[1]
            key = assigned[1] if assigned else "" if heading else key
            builds = bool(_BUILD_TABLE.match(table) and _BUILD_KEY.search(f"{table} {key}"))
            if not builds:
                continue
            truth = None if "overrides" in table else True
        elif unfinished > 0 and not (branch and not is_make):
            unfinished = line.endswith("\\") if is_make else unfinished + _brackets_opened(line)
        elif branch and not (is_make and branch[2] == "if") and not line.rstrip().endswith("\\"):
            unfinished = 0
            condition = _recipe_condition(branch[2], branch[3]) if branch[2] else "1"
            if branch[2] and not branch[1]:
                reader.open(reader.holds(condition), line)
            elif reader.blocks:
                reader.close() if branch[5] else reader.otherwise(condition, line)
            continue
        else:
            truth, unfinished = _statement_counts(line, assigned[1] if assigned else "", is_make=is_make)
        context = f"{assigned[1] if assigned else ''}{' nvcc' if 'nvcc' in line.lower() else ''}"
        place = Place(context=context, fallback=bool(assigned and assigned[2] == "?"))
        place = place.given(truth, "it depends on how this setting is used")
        if not is_settings and _ONLY_TRIED.search(line):
            place = place.given(False, "")
        for index, part in enumerate(_CHOICE.split(_MAKE_REFERENCE.sub(GAP, line))):
            own = place.given(None, undecided(line)) if index % 2 else place
            for word in re.findall(r"""[^\s"'\[\]();]+""", part):
                word = re.sub(r"^[A-Z_]+[+:?]?=(?=.)", "", word.strip(","))
                reader.add(Word(word, path, number), own)
    return reader.words()


def _statement_counts(line: str, variable: str, *, is_make: bool) -> tuple[Truth, int]:
    """Whether the words of a statement that starts here count, and above 0 if that holds for the next line too."""
    if not is_make and (tried := _ONLY_TRIED.search(line)):
        return False, _brackets_opened(line[tried.start() :])
    is_for_x86 = x86.is_mentioned(variable or "".join(re.findall(r"^[^=\t:]*:", line)))
    if is_for_x86 or (is_make and _SHELL_TEST.search(line)):
        return None, line.endswith("\\") if is_make else _brackets_opened(line)
    return True, 0


def _brackets_opened(code: str) -> int:
    code = re.sub("'''|'[^']*'", "", code)
    return sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))


def _recipe_condition(keyword: str, text: str) -> str:
    """Make's tests, in the words of the other languages."""
    is_negated = keyword.startswith("ifn")
    if keyword.endswith("eq"):
        is_negated ^= bool(re.search(r"\(\s*,|,\s*\)\s*$", text))  # compared with nothing
        names = re.findall(r"\w+", re.sub(r"\$[({](?:\w+|shell [^()]*)[)}]|\$\(\w+", "", text))
        text = text.partition(",")[0].replace("$", "") if names == ["1"] else f"? in {names}"
    return f"not ({text})" if is_negated else text
