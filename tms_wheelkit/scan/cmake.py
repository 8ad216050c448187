"""Read the words of a project's CMake files, following `include` and `add_subdirectory`."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.collector import (
    NON_BUILDING_CALL,
    VARIABLE_REFERENCE,
    WordCollector,
    WordHolder,
    WordPosition,
)
from tms_wheelkit.scan.conditions import Value, names_other_platform
from tms_wheelkit.scan.paths import Globber, is_auxiliary, names_other_system
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Truth, Word, doubt_about, maybe
from tms_wheelkit.scan.tree import SourceTree

_TOKEN = re.compile(
    r"""\#\[(=*)\[.*?\]\1\] | \#[^\n]*
      | \[(=*)\[(?P<bracket>.*?)\]\2\]
      | "(?P<quoted>(?:[^"\\]++|\\.)*+)"
      | (?P<plain>[()] | (?:[^\s()\#"\\]++|\\.|"[^"\n]*+")++)""",
    re.DOTALL | re.VERBOSE,
)
# CMake's own variables in a release build for aarch64 Linux with GCC.
_TARGET_VALUES: dict[str, Value] = {
    **dict.fromkeys(("CMAKE_SYSTEM_PROCESSOR", "CMAKE_HOST_SYSTEM_PROCESSOR"), "aarch64"),
    **dict.fromkeys(("CMAKE_SYSTEM_NAME", "CMAKE_HOST_SYSTEM_NAME"), "Linux"),
    **dict.fromkeys(("CMAKE_C_COMPILER_ID", "CMAKE_CXX_COMPILER_ID"), "GNU"),
    **dict.fromkeys(("UNIX", "LINUX", "CMAKE_COMPILER_IS_GNUCC", "CMAKE_COMPILER_IS_GNUCXX", "ON"), "1"),
    **dict.fromkeys(("CMAKE_OSX_ARCHITECTURES", "CMAKE_GENERATOR_PLATFORM", "OFF"), ""),
    "CMAKE_SIZEOF_VOID_P": "8",
    "CMAKE_BUILD_TYPE": "Release",
}
# Variables that CMake, FindCUDA or torch read without being told to.
_READ_BY_CMAKE = re.compile(
    r"CMAKE_(?!REQUIRED)\w+_(?:FLAGS(?:_RELEASE)?|ARCHITECTURES|COMPILER|PATH)|CUDA_(?:NVCC_FLAGS|TOOLKIT_ROOT_DIR)"
    r"|CUDAToolkit_ROOT|(?:ENV\{)?TORCH_CUDA_ARCH_LIST\}?"
)
# Commands whose arguments surely go into the build.
_BUILDING_COMMAND = re.compile(
    r"add_(?:library|executable|compile_\w+|definitions|link_options)|target_\w+|(?:include|link)_directories"
    r"|link_libraries|set_(?:\w+_)?propert(?:y|ies)|\w+_add_(?:module|library|executable)"
)
# Only a toolchain file does this.
_SETS_SYSTEM = re.compile(r"(?i)set\s*\(\s*CMAKE_SYSTEM_NAME\b")
_SETS_PROJECT_VARIABLE = re.compile(r"(?i:\b(?:set|option)\s*\()\s*(?!CMAKE_|CUDA)(\w+)")
# One word of an argument, which may hold a list or a command line.
_WORD = re.compile(r'(?:\$\w*\{(?:[^{}]|\{[^{}]*\})*\}|[^\s;"\\<>$]|\\(?!["\n]))+')
# The start of a generator expression that always gives its value in such a build.
_SURE_EXPRESSION = re.compile(r"\$<(?=\$<|COMPILE_LANGUAGE:|BUILD_INTERFACE:|CONFIG:Release|\w+_ID:GNU)")
_PLAIN_WORD = Word("", "", 0)


class CMakeArgument(NamedTuple):
    """One argument of a CMake command."""

    text: str
    line: int
    quoted: bool


class _OuterScope(NamedTuple):
    """The function and variables to go back to at the end of a function or a file."""

    function: WordHolder | None
    holders: ChainMap[str, WordHolder]


def read_cmake(tree: SourceTree, set_outside: Collection[str]) -> list[Word]:
    """Return the flags, paths and other strings in all CMake files. `set_outside` names variables Python may pass."""
    return _CMakeReader(tree, set_outside).read()


class _CMakeReader:
    """Walks the commands of a project's CMake files, and reports them to a WordCollector."""

    def __init__(self, tree: SourceTree, set_outside: Collection[str]) -> None:
        """Start the project's CMake variables empty, except `set_outside`: Python may pass any value for those."""
        self._texts = {path: tree.texts[path] for path in tree.of_kind("cmake")}
        self._globber = Globber(self._texts)
        # Names of directories that Python, or a command that is not followed, may build.
        self._mentioned_folders = set(set_outside)
        # The project's own variables start empty, unless the Python build may pass them.
        variables = _SETS_PROJECT_VARIABLE.findall("\n".join(self._texts.values()))
        empty = {name: "" for name in variables if name not in set_outside}
        self._collector = WordCollector(ALWAYS, empty | _TARGET_VALUES)
        self._read_at_level: dict[str, int] = {}  # for each file, the surest reach that it was read with
        self._functions: dict[str, WordHolder] = {}
        self._set_by_functions: set[str] = set()  # these variables may change at any time
        self._path = ""  # the file that is being read
        self._folder = ""  # its CMAKE_CURRENT_SOURCE_DIR
        self._in_macro = False

    def read(self) -> list[Word]:
        """Read the top CMakeLists.txt, then each file it did not lead to. Return their flags, paths and strings."""
        for path in sorted(self._texts, key=lambda path: (_is_module(path), path.count("/"))):
            is_toolchain_file = _is_module(path) and _SETS_SYSTEM.search(self._texts[path])
            if path in self._read_at_level or is_toolchain_file:
                continue
            self._collector.reach = self._reach_of_unreferenced(path)
            self._collector.set_value("CMAKE_SOURCE_DIR", f"/{posixpath.dirname(path)}")
            self._read_file(path, is_folder=True)
        return self._collector.finish()

    def _reach_of_unreferenced(self, path: str) -> Reach:
        """Return how surely the build uses a CMake file that no file read so far leads to."""
        is_first = not self._read_at_level
        if is_first and not is_auxiliary(path):
            return ALWAYS
        if x86.is_mentioned(path) or names_other_system(path):
            return NEVER
        # Python, or a command that was not followed, may still build it.
        is_mentioned = posixpath.basename(posixpath.dirname(path)) in self._mentioned_folders
        if is_first or is_mentioned or not is_auxiliary(path):
            return maybe(f"no other CMake file clearly uses {path}")
        return NEVER

    def _read_file(self, path: str, *, is_folder: bool) -> None:
        """Read a file, unless it was read before at least as surely. `is_folder` gives it its own variable scope."""
        collector = self._collector
        if self._read_at_level.get(path, -1) >= collector.reach.level:
            return
        self._read_at_level[path] = collector.reach.level
        outer_path, outer_folder = self._path, self._folder
        self._path = path
        if is_folder:
            self._folder = posixpath.dirname(path)
            collector.holders = collector.holders.new_child()
        with collector.block(may_not_run=is_folder, catches_exit=True):
            reach = collector.reach
            depth = len(collector.blocks)
            scopes = [_OuterScope(collector.function, collector.holders)]
            for name, arguments in parse_cmake(self._texts[path]):
                source_dir = None if collector.function else f"/{self._folder}"
                collector.set_value("CMAKE_CURRENT_SOURCE_DIR", source_dir)
                collector.set_value("CMAKE_CURRENT_LIST_DIR", f"/{posixpath.dirname(path)}")
                is_unmatched = name.startswith(("else", "end")) and len(collector.blocks) <= depth
                if not is_unmatched:
                    self._read_command(name, arguments, scopes)
            collector.function, collector.holders = scopes[0]
            collector.reach = reach
            # These count at a directory's end only, so flags that were set for a probe and then restored do not.
            for name, holder in collector.holders.maps[0].items():
                if _READ_BY_CMAKE.fullmatch(name):
                    collector.add_use(holder, WordPosition(ALWAYS if is_folder else NEVER))
        if is_folder:
            collector.holders = collector.holders.parents
        self._path, self._folder = outer_path, outer_folder

    def _read_command(self, name: str, arguments: list[CMakeArgument], scopes: list[_OuterScope]) -> None:
        """Read one command. Those that control the flow are handled here, and the others are passed on."""
        collector = self._collector
        texts = [argument.text for argument in arguments]
        match name, texts:
            case "if" | "while", _:
                truth = collector.truth_of(self._condition_text(arguments))
                collector.open_block(truth, f"{name}({' '.join(texts)})")
            case "elseif", _:
                collector.next_branch(self._condition_text(arguments), f"{name}({' '.join(texts)})")
            case "else", _:
                collector.next_branch()
            case "function" | "macro", _:
                collector.open_block()
                scopes.append(_OuterScope(collector.function, collector.holders))
                function = texts[0].lower() if texts else ""
                collector.function = self._functions.setdefault(function, WordHolder(reach_if_unused=NEVER))
                collector.values = ChainMap({}, _TARGET_VALUES)  # the callers' values are not known
                collector.holders = collector.holders.new_child()
                self._in_macro = name == "macro"
            case "endif" | "endforeach" | "endwhile" | "endfunction" | "endmacro", _:
                collector.close_block(may_not_run=name != "endif", catches_exit=name != "endif")
                if name in ("endfunction", "endmacro") and len(scopes) > 1:
                    collector.function, collector.holders = scopes.pop()
                    self._in_macro = False
            case "return" | "continue" | "break", _:
                collector.exit_branch()
            case "add_subdirectory" | "include", [target, *_]:
                for expanded in collector.expand(target):
                    self._follow(expanded, is_folder=name == "add_subdirectory")
            case "option" | "set" | "unset", [variable, *_]:
                self._read_set(variable, arguments[1:], is_option=name == "option")
            case _:
                self._read_other_command(name, arguments)

    def _read_set(self, name: str, arguments: list[CMakeArgument], *, is_option: bool) -> None:
        """Read `set`, `unset` or `option` for the variable `name`. `arguments` are those after the name."""
        collector = self._collector
        texts = [argument.text for argument in arguments]
        is_default = is_option or "CACHE" in texts
        if is_option:
            expansions = collector.expand(";".join(texts[1:]))  # the first is the help text
        else:
            end = texts.index("CACHE") if is_default else len(texts)
            expansions = collector.expand(";".join(texts[:end]))
            self._assign(name, arguments[:end], is_default=is_default)
        if self._in_macro or "PARENT_SCOPE" in texts or (collector.function and is_default):
            self._set_by_functions.add(name)
        if not is_default or collector.values.get(name) == "" or "FORCE" in texts or "INTERNAL" in texts:
            is_plain = len(expansions) == 1 and "$" not in expansions[0]
            is_known = is_plain and name not in self._set_by_functions
            collector.set_value(name, expansions[0] if is_known else None)

    def _read_other_command(self, name: str, arguments: list[CMakeArgument]) -> None:
        """Read a command that changes a variable in a known way, or else read it as a call."""
        collector = self._collector
        match name, [argument.text for argument in arguments]:
            case "list" | "string", ["APPEND" | "PREPEND" | "INSERT", variable, *_]:
                self._assign(variable, arguments[2:], keeps_old=True)
            case "string", ["TOLOWER" | "TOUPPER" | "STRIP", text, variable]:
                collector.set_value(variable, collector.expand(text)[0])
            case "list", ["REMOVE_ITEM", _, *_]:
                self._add_words(arguments[2:], WordPosition(), _PLAIN_WORD._replace(removed="text"))
            case "list", ["FILTER", _, "EXCLUDE", "REGEX", pattern]:
                removal = Word(pattern, self._path, arguments[0].line, removed="pattern")
                collector.add_word(removal, WordPosition())
            case (
                ("list", ["FILTER" | "REMOVE_AT", variable, *_])
                | ("string", ["REPLACE", _, _, variable, *_])
                | ("string", ["REGEX", "REPLACE", _, _, variable, *_])
            ):
                self._assign(variable, [], keeps_old=None)
            case "file", ["GLOB", variable, *_]:
                self._assign(variable, arguments[2:])
            case "file", ["GLOB_RECURSE", variable, *_]:
                self._assign(variable, [_as_recursive_glob(pattern) for pattern in arguments[2:]])
            case "foreach", [variable, *_]:
                self._start_foreach(variable, arguments[1:])
            case "project", [project, *_]:
                collector.set_value("PROJECT_SOURCE_DIR", f"/{self._folder}")
                collector.set_value(f"{project}_SOURCE_DIR", f"/{self._folder}")
            case _:
                self._read_call(name, arguments)

    def _start_foreach(self, variable: str, items: list[CMakeArgument]) -> None:
        """Open a `foreach` loop, and treat its variable as holding all the items at once."""
        self._collector.open_block()
        texts = tuple(item.text for item in items)
        if texts[:2] == ("IN", "LISTS"):
            items = [item._replace(text=f"${{{item.text}}}") for item in items]
        self._assign(variable, items)
        is_literal = not re.search(r"\$|RANGE|LISTS", "".join(texts))
        self._collector.set_value(variable, texts if is_literal else None)

    def _condition_text(self, arguments: Sequence[CMakeArgument]) -> str:
        """Return an `if` command's arguments as text for the evaluator, with variables bare and strings quoted."""
        terms = [""]
        for text, _, quoted in arguments:
            previous = terms[-1]
            is_variable = text in self._collector.values
            is_string = quoted or previous == "MATCHES" or (previous.endswith("EQUAL") and not is_variable)
            if reference := VARIABLE_REFERENCE.fullmatch(text):
                terms.append(reference[1])
            elif "{" in text:
                terms.append("?")
            elif is_string:
                terms.append('"' + text.replace('"', "") + '"')
            else:
                terms.append(text)
        return " ".join(terms)

    def _assign(
        self,
        name: str,
        arguments: Sequence[CMakeArgument],
        *,
        keeps_old: Truth = False,
        is_default: bool = False,
    ) -> None:
        """Store `arguments` in a variable. `keeps_old` tells whether its earlier contents stay.

        With `is_default`, the value is only a default, which an earlier one may override.
        """
        collector = self._collector
        doubt = f"it depends on how {name} is used"
        # Where one of CMake's own variables matters, _read_file records a use. It cannot do so inside a function.
        is_read_unseen = collector.function and _READ_BY_CMAKE.fullmatch(name)
        needs_a_use = name.startswith("CMAKE_") and not is_read_unseen
        holder = WordHolder(reach_if_unused=NEVER if needs_a_use else maybe(doubt))
        may_be_overridden = name in self._set_by_functions or (is_default and name in collector.holders)
        reach = maybe(doubt) if may_be_overridden else ALWAYS
        self._add_words(arguments, WordPosition(reach, holder, context=name, fallback=is_default))
        if is_default or any(f"${{{name}}}" in argument.text for argument in arguments):
            keeps_old = True
        collector.rebind(name, holder, keeps_old=keeps_old)
        if keeps_old is not False and not is_default:
            collector.set_value(name, None)

    def _follow(self, target: str, *, is_folder: bool) -> None:
        """Read the file that `add_subdirectory(target)` or `include(target)` names, if the project has it."""
        path = posixpath.normpath(posixpath.join(f"/{self._folder}", target)).lstrip("/")
        if is_folder:
            path = posixpath.join(path, "CMakeLists.txt")
        elif path not in self._texts and GAP not in target:
            # It names a module. CMAKE_MODULE_PATH is not tracked, so take the nearest file of that name.
            modules = self._globber.matching(f"{target}.cmake", anywhere=True)
            path = max(modules, key=lambda module: len(posixpath.commonprefix([module, path])), default="")
        if path in self._texts:
            self._read_file(path, is_folder=is_folder)
        elif self._collector.reach.possible:
            self._mentioned_folders.add(posixpath.basename(target))

    def _read_call(self, name: str, arguments: Sequence[CMakeArgument]) -> None:
        """Collect a call's arguments. They count as surely used only if it is one of CMake's commands that build."""
        collector = self._collector
        texts = [argument.text for argument in arguments]
        collector.add_use(self._functions.get(name), WordPosition())
        position = WordPosition(context=name, fallback=name.startswith("find_"))
        if name in self._functions or not _BUILDING_COMMAND.fullmatch(name):
            is_x86_probe = bool(NON_BUILDING_CALL.search(name)) and x86.probe_needs_x86(" ".join(texts))
            builds_nothing = is_x86_probe or name == "message" or name.startswith(("check_", "try_"))
            doubt = f"it depends on what {name}() does with it"
            position = position.only_if(False if builds_nothing else None, doubt)
            if name not in ("message", "mark_as_advanced"):
                self._set_results(texts, "" if is_x86_probe else None)
        if collector.reach.possible and name.startswith(("fetchcontent_", "externalproject_", "cpm")):
            self._mentioned_folders.update(re.split("[/;]", ";".join(texts)))
        if name == "set_source_files_properties" or texts[:1] == ["SOURCE"]:
            self._read_source_properties(arguments, position)
        else:
            self._add_words(arguments, position)

    def _set_results(self, texts: Sequence[str], value: Value) -> None:
        """Give `value` to each argument that could name a variable, since a call may put its result in any."""
        for text in texts:
            if text.isidentifier() and text not in _TARGET_VALUES:
                self._collector.set_value(text, value)

    def _read_source_properties(self, arguments: Sequence[CMakeArgument], position: WordPosition) -> None:
        """Collect flags that are set for some sources only. Naming a source there does not compile it."""
        paths = []
        properties: Sequence[CMakeArgument] = []
        for index, argument in enumerate(arguments):
            if argument.text.startswith("PROPERT"):
                properties = arguments[index:]
                break
            path = posixpath.join(self._folder, *self._collector.expand(argument.text)[:1])
            if not path.endswith("SOURCE"):
                paths.append(posixpath.normpath(path).lstrip("/"))
        self._add_words(properties, position, _PLAIN_WORD._replace(for_sources=tuple(paths)))

    def _add_words(
        self, arguments: Sequence[CMakeArgument], outer: WordPosition, prototype: Word = _PLAIN_WORD
    ) -> None:
        """Split `arguments` into single flags, paths and names, and record each with `prototype`'s other fields."""
        keyword = ""  # the last argument in capitals, such as PRIVATE or COMPILE_DEFINITIONS
        for text, line, _ in arguments:
            position = outer.inside(f"{keyword} CUDA" if ":CUDA>" in text else keyword)
            if text.isupper() and text.isidentifier():
                keyword = text
            if "$<" in text:
                position = position.only_if(_generator_expression_applies(text), doubt_about(text))
                text = re.sub(r"\$<\w*:?|>:", lambda mark: " " * len(mark[0]), text)
            offset = 0
            for word in _WORD.finditer(text):
                line += text.count("\n", offset, word.start())
                offset = word.start()
                self._add_word(prototype._replace(text=word[0], file=self._path, line=line), position)

    def _add_word(self, word: Word, position: WordPosition) -> None:
        """Record one flag, path or name with its variables filled in, and record the use of those variables."""
        collector = self._collector
        for name in VARIABLE_REFERENCE.findall(word.text):
            collector.add_use(collector.holders.get(name), position)
        template = re.sub(r"\$\w+\{[^{}]*\}", GAP, word.text)  # $ENV{NAME}
        if "definitions" in position.context.lower() and not template.startswith("-"):
            template = f"-D{template}"
        for text in collector.expand_word(template):
            collector.add_word(word._replace(text=text), position)


def _is_module(path: str) -> bool:
    """Return whether a CMake file is a .cmake file, and not a CMakeLists.txt."""
    return path.lower().endswith(".cmake")


def _as_recursive_glob(pattern: CMakeArgument) -> CMakeArgument:
    """Return a pattern of GLOB_RECURSE as a plain glob: src/*.c becomes src/**/*.c."""
    folder, slash, name = pattern.text.rpartition("/")
    return pattern._replace(text=f"{folder}{slash}**/{name}")


def _generator_expression_applies(text: str) -> Truth:
    """Return whether an argument such as `$<condition:value>` gives its value on aarch64 Linux."""
    condition = text.rpartition(">:")[0]
    names = re.findall(r"\w+", condition)
    if any(map(names_other_platform, names)) and not re.search("NOT|OR:|IF:|GNU", condition):
        return False
    if text.count("$<") == len(_SURE_EXPRESSION.findall(text)):
        return True
    return None


def parse_cmake(text: str) -> Iterator[tuple[str, list[CMakeArgument]]]:
    """Parse a CMake file, and yield each command's name in lower case, with its arguments."""
    name = ""
    arguments: list[CMakeArgument] = []  # the first is the opening parenthesis
    depth = 0  # of parentheses
    open_expressions = 0  # a generator expression may go on over several arguments
    line = 1
    offset = 0
    for match in _TOKEN.finditer(text):
        if match[0].startswith("#"):
            continue
        newlines = text.count("\n", offset, match.start())
        line += newlines
        offset = match.start()
        plain = match["plain"]
        if plain == "(":
            depth += 1
        elif plain == ")":
            depth -= 1
        if depth <= 0:
            if plain == ")" and depth == 0:
                yield name.lower(), arguments[1:]
            name = plain or ""
            arguments = []
            depth = open_expressions = 0
            continue
        word = plain or match["quoted"] or match["bracket"] or ""
        if open_expressions:
            space = "\n" * newlines or " "
            arguments[-1] = arguments[-1]._replace(text=arguments[-1].text + space + word)
        else:
            arguments.append(CMakeArgument(word, line, quoted=not plain))
        open_expressions = max(0, open_expressions + word.count("$<") - word.count(">"))
