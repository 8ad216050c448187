"""Runs a project's CMake files for an aarch64 target, and yields the words that reach a build rule."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from functools import cache

from tms_wheelkit.scan import kinds, x86
from tms_wheelkit.scan.cmake import commands, conditions, syntax
from tms_wheelkit.scan.cmake.rules import Rules, is_rule
from tms_wheelkit.scan.cmake.syntax import Command
from tms_wheelkit.scan.cmake.variables import ROOT, UNKNOWN, UNSET, Value, Variables
from tms_wheelkit.scan.globs import Globber
from tms_wheelkit.scan.reach import ALWAYS, NEVER, Reach, maybe, undecided
from tms_wheelkit.scan.tree import Tree
from tms_wheelkit.scan.words import GAP, Word

_ASSIGNMENT = re.compile(r"(?i:\b(?:set|option)\s*\(|\b(?:list|string)\s*\(\s*APPEND\s)\s*(\w+)")
_SILENT = ("message", "cmake_minimum_required", "cmake_policy", "mark_as_advanced", "set_tests_properties")
_MOST_COMMANDS = 200_000
_DEEPEST_CALL = 24


def read_cmake(tree: Tree, set_outside: Collection[str]) -> tuple[list[Word], bool]:
    """The words, and whether all was read. `set_outside` has the variables that the Python build may pass."""
    reader = _Reader(tree, set_outside)
    files = sorted(tree.of_kind("cmake"), key=lambda path: (path.lower().endswith(".cmake"), path.count("/")))
    for path in files:
        if path in reader.visited or re.search(r"(?i)set\s*\(\s*CMAKE_SYSTEM_NAME\b", tree.texts[path]):
            continue
        if kinds.is_aside(path) or reader.visited:
            # It can still be built, by a command that was not followed or from Python.
            name = posixpath.basename(posixpath.dirname(path))
            is_used = (
                not reader.visited
                or name in set_outside
                or name in reader.unfollowed
                or not kinds.is_aside(path)
            )
            is_used = is_used and not x86.is_mentioned(path) and not kinds.names_other_system(path)
            reader.start(path, maybe(f"no other CMake file clearly uses {path}") if is_used else NEVER)
        else:
            reader.start(path, ALWAYS)
    return list(reader.rules.words), reader.commands_left > 0


class _Reader:
    def __init__(self, tree: Tree, set_outside: Collection[str]) -> None:
        cmake_text = "\n".join(tree.texts[path] for path in tree.of_kind("cmake"))
        # A name that occurs only where it is set is read by nothing.
        self.rules = Rules(set(re.findall(r"\w+", _ASSIGNMENT.sub("", cmake_text))))
        self.visited: set[str] = set()
        self.unfollowed: set[str] = set()  # names given to commands that may build another folder
        self.commands_left = _MOST_COMMANDS
        self._tree = tree
        self._globber = Globber(tree.texts)
        self._parse = cache(lambda path: syntax.parse(path, tree.texts[path]))
        own = set(_ASSIGNMENT.findall(cmake_text))
        self._own = {
            name for name in own if name not in set_outside and not name.startswith(("CMAKE_", "CUDA"))
        }
        self._variables = Variables(self._own.__contains__)
        self._functions: dict[str, Command] = {}
        self._exports: set[str] = set()  # what the running function or folder has set for its caller
        self._depth = 0

    def start(self, path: str, reach: Reach) -> None:
        # What the parent of a stray file has set is not known.
        self._variables = Variables(self._own.__contains__ if reach.certain else lambda name: False)
        self._variables.values["CMAKE_SOURCE_DIR"] = Value(_folder(path))
        self._enter_folder(path, reach)

    def _enter_folder(self, path: str, reach: Reach) -> None:
        def body() -> None:
            self._variables.values["CMAKE_CURRENT_SOURCE_DIR"] = Value(_folder(path))
            self._enter_file(path, reach)
            self.rules.use_variables(self._variables.values, reach)

        self._in_own_scope(body)

    def _in_own_scope(self, body: Callable[[], object]) -> None:
        outer, outer_exports = self._variables, self._exports
        self._variables, self._exports = outer.copy(), set()
        body()
        outer.values |= {name: self._variables.get(name) for name in self._exports}
        self._variables, self._exports = outer, outer_exports

    def _enter_file(self, path: str, reach: Reach) -> None:
        if self._depth > _DEEPEST_CALL or (path in self.visited and not reach.possible):
            return
        self.visited.add(path)
        outer = self._variables.get("CMAKE_CURRENT_LIST_DIR")
        self._variables.values["CMAKE_CURRENT_LIST_DIR"] = Value(_folder(path))
        self._depth += 1
        self._run(self._parse(path), reach)
        self._depth -= 1
        self._variables.values["CMAKE_CURRENT_LIST_DIR"] = outer

    def _run(self, block: Iterable[Command], reach: Reach) -> Reach:
        """Run commands, and return the reach of what follows them."""
        kept = None
        for command in block:
            self.commands_left -= 1
            if self.commands_left < 0:
                break
            if command.name == "if":
                after = self._choose(command, reach)
            elif command.name in ("return", "continue", "break"):
                after = NEVER
            else:
                after = reach
                self._step(command, reach)
            if reach.possible and not after.possible:
                kept, self._variables = self._variables, self._variables.copy()
            reach = after
        self._variables = kept or self._variables
        return reach

    def _choose(self, command: Command, reach: Reach) -> Reach:
        before, rest = self._variables, reach
        outcomes: list[tuple[Variables, Reach]] = []
        doubt = undecided(str(command))
        for branch in (command, *command.alternatives):
            truth = branch.name == "else" or conditions.evaluate(branch.arguments, before)
            here = rest.given(truth, undecided(str(branch)))
            self._variables = before.copy()
            after = self._run(branch.body, here)
            if here.possible:
                outcomes.append((self._variables, after))
            rest = NEVER if truth else here if truth is None else rest
        if rest.possible:
            outcomes.append((before, rest))
        self._variables = outcomes[0][0] if len(outcomes) == 1 else before
        if len(outcomes) > 1:
            before.join([variables for variables, _ in outcomes], doubt)
        going_on = [after for _, after in outcomes if after.possible]
        if len(outcomes) > 1 and len(going_on) == len(outcomes):
            return reach
        return max(going_on, default=NEVER)

    def _step(self, command: Command, reach: Reach) -> None:
        if command.name in _SILENT:
            return
        values = [self._variables.expand([argument], command.file) for argument in command.arguments]
        names = [value.text or "" for value in values]
        if command.name in ("function", "macro"):
            self._functions["".join(names[:1]).lower()] = command
        elif command.name in self._functions:
            self._call(self._functions[command.name], values, reach)
        elif command.name in ("foreach", "while"):
            self._loop(command, values, reach)
        elif command.name in ("add_subdirectory", "include") and values:
            self._follow(command.name, values[0], reach)
        else:
            try:
                self._variables.values |= self._compute(command, names, values, reach)
            except IndexError:  # too few arguments, which CMake itself refuses
                return

    def _compute(
        self, command: Command, names: list[str], values: list[Value], reach: Reach
    ) -> commands.Results:
        name, variables = command.name, self._variables
        folder = variables.text("${CMAKE_CURRENT_SOURCE_DIR}")
        if name in ("set", "list") or names[:1] == ["GLOB"]:
            self.rules.emit(commands.joined(values[1:]).words, NEVER, name)  # named, even if never used
        simple: dict[str, Callable[[], commands.Results]] = {
            "set": lambda: self._set(names, values),
            "unset": lambda: {names[0]: UNSET},
            "list": lambda: commands.run_list(names, values, variables),
            "string": lambda: commands.run_string(names, values, variables),
            "option": lambda: commands.run_option(names, variables),
            "execute_process": lambda: commands.run_process(names),
            "project": lambda: dict.fromkeys(("PROJECT_SOURCE_DIR", f"{names[0]}_SOURCE_DIR"), Value(folder)),
        }
        if name in simple:
            return simple[name]()
        if name == "file" and names[0].startswith("GLOB"):
            found = commands.run_glob(names, values, folder, self._globber)
            self.rules.emit(found[names[1]].words, NEVER, name)
            return found
        if re.match(r"check_|try_(?:compile|run)", name):
            return commands.run_probe(name, names, variables)
        if reach.possible and name.startswith(("fetchcontent_", "externalproject_", "cpm")):
            self.unfollowed.update(re.split(r"[/;]", ";".join(names)))
        self.rules.use(command.name, values, reach, folder)
        return {} if is_rule(name) else commands.outputs(names)

    def _set(self, names: list[str], values: list[Value]) -> commands.Results:
        end = next(
            (index for index, name in enumerate(names) if name in ("CACHE", "PARENT_SCOPE")), len(names)
        )
        value = commands.joined(values[1:end]) if end > 1 else UNSET
        if end < len(names):
            self._exports.add(names[0])
        old = self._variables.get(names[0])
        is_default = "CACHE" in names and "FORCE" not in names and "INTERNAL" not in names
        if is_default:
            value = value._replace(words=tuple(word._replace(fallback=True) for word in value.words))
            if old != UNSET:
                return {names[0]: Value(GAP, value.words)} if old == UNKNOWN else {}
        return {names[0]: value}

    def _call(self, function: Command, values: list[Value], reach: Reach) -> None:
        def body() -> None:
            parameters = [argument.text for argument in function.arguments[1:]]
            given = dict(zip(parameters, values, strict=False))
            given |= {f"ARGV{index}": value for index, value in enumerate(values)}
            given |= {"ARGN": commands.joined(values[len(parameters) :]), "ARGV": commands.joined(values)}
            given["ARGC"] = Value(str(len(values)))
            hidden = {name: self._variables.get(name) for name in given}
            self._variables.values |= given
            self._run(function.body, reach)
            self._variables.values |= {name: old for name, old in hidden.items() if name not in self._exports}

        self.rules.emit(commands.joined(values).words, NEVER, "")
        if self._depth > _DEEPEST_CALL or not reach.possible:
            return
        if any(
            inner.name == "cmake_parse_arguments" for inner in function.body
        ):  # where they go is not followed
            doubt = f"it depends on what {function.arguments[0].text}() does with it"
            self.rules.emit(commands.joined(values).words, reach.given(None, doubt), "")
        self._depth += 1
        body() if function.name == "macro" else self._in_own_scope(body)
        self._depth -= 1

    def _loop(self, command: Command, values: list[Value], reach: Reach) -> None:
        names = [value.text or "" for value in values]
        items = (
            [self._variables.get(name) for name in names[3:]] if names[1:3] == ["IN", "LISTS"] else values[1:]
        )
        words = [word for word in commands.joined(items).words if word.text not in ("IN", "ITEMS")]
        counted = (
            command.name == "foreach" and "RANGE" not in names and 0 < len(words) <= 64 and reach.possible
        )
        rounds = [Value(word.text, (word,)) for word in words] if counted else [Value(GAP, tuple(words))]
        for item in rounds:
            before = self._variables
            self._variables = before.copy()
            self._variables.values["".join(names[:1])] = item
            here = (
                item.words[0].reach.within(reach) if counted else reach.given(None, undecided(str(command)))
            )
            self._run(command.body, here)
            if not counted or here != reach:
                before.join([before.copy(), self._variables], here.doubt)
                self._variables = before

    def _follow(self, command: str, target: Value, reach: Reach) -> None:
        folder = self._variables.text("${CMAKE_CURRENT_SOURCE_DIR}")
        for word in target.words:
            path = posixpath.normpath(posixpath.join(folder, word.text)).removeprefix(f"{ROOT}/")
            here = word.reach.within(reach)
            if command == "add_subdirectory":
                if (lists := f"{path}/CMakeLists.txt") in self._tree.texts:
                    self._enter_folder(lists, here)
                elif here.possible:
                    self.unfollowed.add(posixpath.basename(path))
                continue
            modules = (
                [path]
                if path in self._tree.texts
                else self._globber.matching(f"{word.text}.cmake", anywhere=True)
            )
            if modules and GAP not in word.text:
                self._enter_file(max(modules, key=lambda one: len(posixpath.commonprefix([one, path]))), here)


def _folder(path: str) -> str:
    return posixpath.dirname(f"{ROOT}/{path}")
