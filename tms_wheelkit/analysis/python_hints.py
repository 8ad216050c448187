"""Read a wheel's Python source, without running it, for hints on how it loads libraries and imports modules.

Modules are named by their paths without a suffix, such as "demo/_C".
"""

import ast
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from tms_wheelkit.analysis.python_syntax import (
    continues_after_error,
    last_name,
    nodes_run_with,
    parse_source,
    source_of,
    top_level_imports,
    unguarded_nodes,
)
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.names import module_path
from tms_wheelkit.wheel.read import read_members

_LOAD_FUNCTIONS = {"CDLL", "PyDLL", "LoadLibrary", "load_library", "dlopen"}
_IMPORT_FUNCTIONS = {"import_module", "__import__"}
_SIGNS_OF_LOADING = (b"DLL", b"LoadLibrary", b"load_library", b"dlopen", b"pathfinder", b"LD_PRELOAD")
_LOADING_CODE = "<loading>"  # in a list of imports, this marks a statement that may load libraries
_LARGEST_PARSED = 2 * 2**20
_DATA_FILE_SUFFIXES = (".json", ".toml", ".yaml", ".yml", ".txt", ".cfg", ".ini")
_LIBRARY_NAME = re.compile(rb"lib[\w+.-]{1,200}?\.so(?:\.\d+)*")
_NAMES_A_LIBRARY = re.compile(r"[\w+]\.(so|dll|dylib)\b")
_PLACEHOLDER = re.compile(r"\{\w*\}|%[sd]")


class ModuleImport(NamedTuple):
    """Where one import statement is: its file, whether it is in a function, and whether the code can do without it."""

    file: str
    may_fail: bool = False  # the code continues without the module
    is_in_function: bool = False


@dataclass
class _LoadingFacts:
    """What the Python files that may load libraries contain. Each dict maps a string to the first file that has it."""

    calls_pathfinder: bool = False
    calls_load_library: bool = False
    sets_ld_preload: bool = False
    shares_symbols: bool = False
    binds_lazily: bool = False
    opens_unknown_name: str | None = None
    names: dict[str, str] = field(default_factory=dict)  # library names
    # Globs for names that are put together at run time.
    patterns: dict[str, str] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)  # the other short strings

    def add_file(self, file: str, nodes: list[ast.AST]) -> None:
        """Record what one Python file says about loading libraries."""
        calls = [(last_name(node.func), node) for node in nodes if isinstance(node, ast.Call)]
        called = {name for name, _ in calls}
        strings = {
            node: node.value
            for node in nodes
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
        }
        identifiers = {last_name(node) for node in nodes if isinstance(node, ast.Attribute | ast.Name)}
        self.calls_pathfinder |= "load_nvidia_dynamic_lib" in called
        self.calls_load_library |= any(name == "load_library" and not call.args for name, call in calls)
        self.sets_ld_preload |= "LD_PRELOAD" in strings.values()
        self.shares_symbols |= not identifiers.isdisjoint(("RTLD_GLOBAL", "RTLD_LAZY", "setdlopenflags"))
        self.binds_lazily |= "RTLD_LAZY" in identifiers
        if called.isdisjoint(_LOAD_FUNCTIONS):
            return

        opened = {call.args[0] for name, call in calls if name in _LOAD_FUNCTIONS and call.args}
        if "find_library" not in called and any(_is_unknown_name(argument, nodes) for argument in opened):
            self.opens_unknown_name = self.opens_unknown_name or file
        for node, text in strings.items():
            self._add_string(file, text, is_opened_as_written=node in opened)
        for each in nodes:
            if isinstance(each, ast.JoinedStr):
                self._add_pattern(file, _glob_of(each))
            elif isinstance(each, ast.Import | ast.ImportFrom):
                module = getattr(each, "module", None) or each.names[0].name
                if module.partition(".")[0] == "nvidia":
                    self.words.setdefault("nvidia", file)

    def _add_string(self, file: str, text: str, *, is_opened_as_written: bool) -> None:
        """Record a string literal: in `names` if it contains ".so", or else in `words` if it is short.

        Unless `is_opened_as_written`, a library name is also recorded as a glob, since the code may fill in parts.
        """
        name = posixpath.basename(text)
        if ".so" in name:
            self.names.setdefault(name, file)
            if not is_opened_as_written:
                any_version = "*" if name.endswith((".so", ".so.")) else ""
                self._add_pattern(file, _PLACEHOLDER.sub("*", name) + any_version)
        elif len(name) < 100:
            is_in_nvidia_package = re.match(r"nvidia($|[./]\S*$)", text)
            self.words.setdefault("nvidia" if is_in_nvidia_package else name, file)

    def _add_pattern(self, file: str, pattern: str) -> None:
        """Record a glob, if its start is specific enough to identify a library."""
        if re.match(r"lib\w\w", pattern):
            self.patterns.setdefault(pattern, file)


class PythonHints:
    """Answers questions about a wheel's Python source. Files are read on first use, since most runs ask nothing."""

    def __init__(self, inventory: Inventory, only: Callable[[str], bool] = lambda name: True) -> None:
        """`only` chooses, by member name, the Python files to read."""
        self._inventory = inventory
        self._only = only
        self._is_imported: dict[str, bool] = {}
        self._imports_by_file: dict[str, list[str]] = {}

    # How the code loads libraries.

    @property
    def calls_pathfinder(self) -> bool:
        """Whether the code loads NVIDIA's libraries with cuda.pathfinder."""
        return self._facts.calls_pathfinder

    @property
    def calls_load_library(self) -> bool:
        """Whether the code calls `X.load_library()`, the convention by which a package of libraries loads them."""
        return self._facts.calls_load_library

    @property
    def sets_ld_preload(self) -> bool:
        """Whether the code names the variable LD_PRELOAD."""
        return self._facts.sets_ld_preload

    @property
    def shares_symbols(self) -> bool:
        """Whether the code loads something with RTLD_GLOBAL or lazily, so that symbols may come from anywhere."""
        return self._facts.shares_symbols

    @property
    def binds_lazily(self) -> bool:
        """Whether the code uses RTLD_LAZY, so that a missing function fails only when it is called."""
        return self._facts.binds_lazily

    @property
    def file_searching_nvidia(self) -> str | None:
        """A Python file that loads libraries and refers to the `nvidia` package."""
        return self._facts.words.get("nvidia")

    @property
    def file_opening_unknown_name(self) -> str | None:
        """A Python file that opens a library whose name is known only at run time."""
        return self._facts.opens_unknown_name

    def file_naming(self, library: str, *, loosely: bool = False) -> str | None:
        """Return a Python file that loads libraries and has this library's name.

        With `loosely`, a file that could put the name together from parts counts too.
        """
        if not loosely:
            # Searching the bytes first is a hundred times as fast as parsing them.
            texts = (*self._loading_sources.values(), *self._data_files.values())
            if not any(library.encode() in text for text in texts):
                return None
            return self._facts.names.get(library)
        facts = self._facts
        if library in facts.names:
            return facts.names[library]
        for pattern, file in facts.patterns.items():
            if fnmatchcase(library, pattern):
                return file
        stem = library.partition(".so")[0]
        return facts.words.get(stem) or facts.words.get(stem.removeprefix("lib"))

    @cached_property
    def library_names(self) -> set[str]:
        """The libraries that the code may open by name, or look for with ctypes.util.find_library."""
        names = set(self._facts.names)
        for source in self._sources.values():
            if b"find_library" in source:
                names.update(f"lib{stem}.so" for stem in _find_library_arguments(_all_nodes(source)))
        return names

    def opener_at_import(self, path: str) -> str | None:
        """Return a Python file that opens the library `path` whenever its package is imported, and fails without it."""
        name = posixpath.basename(path)
        for file, source in self._loading_sources.items():
            if name.encode() not in source:
                continue
            tree = self._syntax_tree(file)
            if not tree or name not in _opened_at_import(tree, _LOAD_FUNCTIONS):
                continue
            package = file.partition("/")[0]
            module = file.removesuffix(".py").removesuffix("/__init__")
            if file == package or module in self._transitive_imports(package):
                return file
        return None

    # What text the code contains.

    def has_file(self, path: str) -> bool:
        """Return whether the wheel has a Python file with this installed path."""
        return path in self._sources

    def mentions(self, word: str) -> bool:
        """Return whether any Python file contains this text."""
        return any(word.encode() in source for source in self._sources.values())

    def completes_name(self, start: str) -> bool:
        """Return whether a string has `start` followed by something computed, as f"libx_ffmpeg{version}" has."""
        computed = re.compile(re.escape(start.encode()) + rb"""[._-]?(\{|%[sd(]|["']\s*\+)""")
        return bool(start) and any(map(computed.search, self._sources.values()))

    # What the code imports, and in which order.

    def imports(self, package: str) -> bool:
        """Return whether any Python file has an import statement for this package."""
        if package not in self._is_imported:
            name = package.encode()
            statement = re.compile(rb"(?m)^[ \t]*(?:from +|import +(?:[\w. ]+, *)*)%s\b" % re.escape(name))
            sources = (source for source in self._sources.values() if name in source)
            self._is_imported[package] = any(map(statement.search, sources))
        return self._is_imported[package]

    def imported_before(self, path: str) -> Iterator[str]:
        """Yield the modules that the parent packages of the file `path` import before they import that file."""
        itself = module_path(path)
        for module in self._imports_of_parents(path):
            if module == itself:
                return
            yield module

    def is_imported_with_package(self, path: str) -> bool:
        """Return whether importing a parent package of the module `path` also imports that module."""
        return module_path(path) in self._imports_of_parents(path)

    def is_imported_first(self, package: str, path: str) -> bool:
        """Return whether the wheel imports `package`, and does not import its own module `path` before that."""
        itself = module_path(path)
        for module in self._imports_of_parents(path):
            if module == itself:
                return False
            if module.partition("/")[0] == package:
                return True
        return self.imports(package)

    def may_load_before(self, path: str) -> bool:
        """Return whether code that loads libraries may run before the module `path` is imported."""
        itself = module_path(path)
        for module in self._imports_of_parents(path):
            if module == itself:
                return False
            if module == _LOADING_CODE:
                return True
        return True

    def imports_of_module(self, path: str) -> list[ModuleImport]:
        """Return, for each statement that imports the extension module `path`, where it is and whether it may fail."""
        module = module_path(path)
        package, _, name = module.rpartition("/")
        # If a package or a variable has the same name, the statements import that instead.
        if f"{module}/__init__.py" in self._sources or name in self._names_bound_in(f"{package}/__init__.py"):
            return []
        imports = []
        for file, source in self._sources.items():
            tree = self._syntax_tree(file) if name.encode() in source else None
            if not tree:
                continue
            for statement, context in _import_statements(tree, file):
                if module in top_level_imports([statement], file):
                    imports.append(context)
        return imports

    def is_asked_for_by_name(self, path: str) -> bool:
        """Return whether the code names this exact file, in an import or as a library that it always opens."""
        return bool(self.imports_of_module(path) or self.opener_at_import(path))

    def imported_in_place_of(self, path: str) -> set[str]:
        """Return the modules in the other branches of each `if` or `try` that imports the module `path`."""
        module = module_path(path)
        others: set[str] = set()
        for file in dict.fromkeys(each.file for each in self.imports_of_module(path)):
            tree = self._syntax_tree(file)
            if not tree:
                continue
            for branches in _branches(ast.walk(tree)):
                imported = [_imports_in_block(branch, file) for branch in branches]
                if any(module in modules for modules in imported):
                    others.update(*(modules for modules in imported if module not in modules))
        if others and module in self.surely_imported(path.partition("/")[0]):
            return set()
        return others

    def needs_one_of(self, paths: Sequence[str]) -> bool:
        """Return whether importing the package always opens or imports at least one of these files."""
        package = paths[0].partition("/")[0]
        modules = {module_path(path) for path in paths}
        names = {posixpath.basename(each) for each in (*paths, *modules)}
        for module in (package, *self.surely_imported(package)):
            for file in _files_of_module(module):
                tree = self._syntax_tree(file)
                if tree and (_opens_one_of(tree, names) or _every_branch_imports_one_of(tree, file, modules)):
                    return True
        return False

    def surely_imported(self, package: str) -> set[str]:
        """Return the modules that a package cannot be imported without. Imports that may fail do not count."""
        found = {package}
        queue = [package]
        for module in queue:
            for file in _files_of_module(module):
                tree = self._syntax_tree(file)
                if not tree:
                    continue
                statements: list[ast.stmt] = [
                    node for node in unguarded_nodes(tree) if isinstance(node, ast.Import | ast.ImportFrom)
                ]
                new = set(top_level_imports(statements, file)) - found
                found |= new
                queue += new
        return found - {package}

    def _imports_of_parents(self, path: str) -> Iterator[str]:
        """Yield what each parent package of a file imports, in order, from the outermost package inwards."""
        folders = path.split("/")[:-1]
        for depth in range(1, len(folders) + 1):
            yield from self._transitive_imports("/".join(folders[:depth]))

    def _transitive_imports(self, package: str) -> Iterator[str]:
        """Yield a package and all that importing it imports, in order. Files are parsed only as they are reached."""
        seen: set[str] = set()
        pending = [package]
        while pending:
            module = pending.pop()
            if module in seen:
                continue
            seen.add(module)
            yield module
            for file in _files_of_module(module):
                pending += reversed(self._direct_imports(file))

    def _direct_imports(self, path: str) -> list[str]:
        """Return the modules that a file imports at its top level, with _LOADING_CODE where it may load libraries."""
        if path not in self._imports_by_file:
            tree = self._syntax_tree(path)
            statements = tree.body if tree else []
            may_load = path in self._loading_sources
            imports = []
            for statement in statements:
                if may_load and any(isinstance(node, ast.Call) for node in ast.walk(statement)):
                    imports.append(_LOADING_CODE)
                imports += top_level_imports([statement], path)
            self._imports_by_file[path] = imports
        return self._imports_by_file[path]

    def _names_bound_in(self, path: str) -> set[str]:
        """Return the names that a file binds with `def`, `class`, an assignment, or `import ... as` another name."""
        names = set()
        for node in _all_nodes(self._sources.get(path, b"")):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.alias) and node.asname and node.asname != node.name:
                names.add(node.asname)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
        return names

    # Reading the files.

    def _syntax_tree(self, path: str) -> ast.Module | None:
        """Parse a Python file. Return None if it is absent, imports nothing, or cannot be parsed."""
        source = self._sources.get(path)
        return parse_source(source) if source and b"import" in source else None

    def _read_members(self, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """Return the contents of the wanted members by installed path, skipping those that are large or damaged."""
        damaged = {defect.file for defect in self._inventory.defects}
        wanted = [
            member
            for member in self._inventory.members
            if is_wanted(member.name) and member.size <= _LARGEST_PARSED and member.name not in damaged
        ]
        if not wanted:
            return {}
        return {member.installed_path: text for member, text in read_members(self._inventory, wanted)}

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        """The wheel's Python files, by installed path."""
        return self._read_members(lambda name: name.endswith(".py") and self._only(name))

    @cached_property
    def _loading_sources(self) -> dict[str, bytes]:
        """The Python files that may load libraries."""
        return {
            path: source
            for path, source in self._sources.items()
            if any(sign in source for sign in _SIGNS_OF_LOADING)
        }

    @cached_property
    def _data_files(self) -> dict[str, bytes]:
        """The data files named in the Python files that may load libraries, since they may list those libraries."""
        mentioned = {name for source in self._loading_sources.values() for name in _file_names_in(source)}
        return self._read_members(
            lambda name: name.endswith(_DATA_FILE_SUFFIXES) and posixpath.basename(name) in mentioned
        )

    @cached_property
    def _facts(self) -> _LoadingFacts:
        """The library names and other clues in the Python files that may load libraries, and in their data files."""
        facts = _LoadingFacts()
        for path, source in self._loading_sources.items():
            facts.add_file(path, _all_nodes(source))
        for path, text in self._data_files.items():
            python_file = facts.words.get(posixpath.basename(path))
            if python_file:
                for library in _LIBRARY_NAME.findall(text):
                    facts.names.setdefault(library.decode(), python_file)
        return facts


def _files_of_module(module: str) -> tuple[str, str]:
    """Return the two paths that a Python module's source can have."""
    return f"{module}.py", f"{module}/__init__.py"


def _file_names_in(source: bytes) -> Iterator[str]:
    """Yield the pieces of source, between quotes and slashes, that could be file names."""
    pieces = re.split(rb"[\"'/]", source)
    return (piece.decode(errors="replace") for piece in pieces if len(piece) < 100 and b"." in piece)


def _all_nodes(source: bytes) -> list[ast.AST]:
    """Return every node of a file. If its syntax is too new for this Python, use the lines that parse alone."""
    tree = parse_source(source)
    if tree:
        return list(ast.walk(tree))
    nodes: list[ast.AST] = []
    for line in source.splitlines():
        tree = parse_source(line.strip().removeprefix(b"return "))
        if tree:
            nodes += ast.walk(tree)
    return nodes


def _import_statements(root: ast.AST, file: str) -> Iterator[tuple[ast.stmt, ModuleImport]]:
    """Yield every import statement under a node, with whether it is in a function and whether it may fail."""
    pending = [(root, ModuleImport(file))]
    while pending:
        node, context = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node, context
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            context = context._replace(is_in_function=True)
        elif continues_after_error(node) or (
            isinstance(node, ast.If) and "TYPE_CHECKING" in source_of(node.test)
        ):
            context = context._replace(may_fail=True)
        children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        pending += ((child, context) for child in reversed(children))


def _branches(nodes: Iterable[ast.AST]) -> Iterator[list[list[ast.stmt]]]:
    """Yield, for each `if` and `try` among these nodes, its blocks of which only one runs to its end."""
    for node in nodes:
        if isinstance(node, ast.If):
            yield [node.body, node.orelse]
        elif isinstance(node, ast.Try):
            yield [node.body, *(handler.body for handler in node.handlers)]


def _imports_in_block(block: list[ast.stmt], file: str) -> set[str]:
    """Return the modules that a block imports anywhere, even in a function or under a condition."""
    statements = [statement for node in block for statement, _ in _import_statements(node, file)]
    return set(top_level_imports(statements, file))


def _every_branch_imports_one_of(tree: ast.Module, file: str, modules: set[str]) -> bool:
    """Return whether a file has a top-level `if` or `try` that imports one of these modules in each branch."""
    for branches in _branches(tree.body):
        if all(modules & _imports_in_block(branch, file) for branch in branches):
            return True
    return False


def _opens_one_of(tree: ast.Module, names: set[str]) -> bool:
    """Return whether importing a file always calls a load or import function with one of these names."""
    for pattern in _opened_at_import(tree, _LOAD_FUNCTIONS | _IMPORT_FUNCTIONS):
        is_specific = len(pattern.strip("*.").removesuffix(".so")) > 2
        if is_specific and any(fnmatchcase(name, pattern.lstrip(".")) for name in names):
            return True
    return False


def _opened_at_import(tree: ast.Module, functions: set[str]) -> set[str]:
    """Return the file names, or globs for them, that a module always passes to these functions when imported."""
    nodes = nodes_run_with(tree, [tree])
    calls = [node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in functions]
    first_arguments = [call.args[0] for call in calls if call.args]
    return set(_names_in_expressions(first_arguments, nodes))


def _is_unknown_name(argument: ast.expr, nodes: Sequence[ast.AST]) -> bool:
    """Return whether an argument is computed, and no string that goes into it looks like a library's name."""
    if isinstance(argument, ast.Constant):
        return False
    return not any(_NAMES_A_LIBRARY.search(name) for name in _names_in_expressions([argument], nodes))


def _names_in_expressions(expressions: Iterable[ast.AST], nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yield the file names in these expressions and in the variables that they use, with * for a computed part."""
    unvisited = [node for node in nodes if isinstance(node, ast.Assign)]
    parts = [part for expression in expressions for part in ast.walk(expression)]
    for part in parts:  # the list grows as variables are followed
        if isinstance(part, ast.Name):
            assignments = [each for each in unvisited if last_name(each.targets[0]) == part.id]
            for assignment in assignments:
                unvisited.remove(assignment)
                parts += ast.walk(assignment.value)
        elif isinstance(part, ast.Constant):
            yield _PLACEHOLDER.sub("*", posixpath.basename(str(part.value)))
        elif isinstance(part, ast.JoinedStr):
            yield _glob_of(part)


def _glob_of(f_string: ast.JoinedStr) -> str:
    """Return the file name that an f-string ends in, with * for each computed part."""
    parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in f_string.values)
    return posixpath.basename("".join(parts))


def _find_library_arguments(nodes: list[ast.AST]) -> list[str]:
    """Return the names that a file passes to find_library. If one is computed, return all the file's constants."""
    function_names = {"find_library"}
    for node in nodes:
        if isinstance(node, ast.alias) and node.name == "find_library" and node.asname:
            function_names.add(node.asname)
    arguments: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Call) and last_name(node.func) in function_names:
            arguments += [*node.args, *node.keywords]
    are_all_literals = all(isinstance(argument, ast.Constant) for argument in arguments)
    candidates = arguments if are_all_literals else nodes
    return [str(node.value) for node in candidates if isinstance(node, ast.Constant)]
