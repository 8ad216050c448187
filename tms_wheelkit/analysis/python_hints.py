"""What a wheel's Python says about loading libraries, read without running it."""

import ast
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from tms_wheelkit.analysis.python_syntax import (
    goes_on,
    last_name,
    parsed,
    run_with,
    source_of,
    top_level_imports,
    unguarded,
)
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.names import module_path
from tms_wheelkit.wheel.read import read_members

_LOADERS = {"CDLL", "PyDLL", "LoadLibrary", "load_library", "dlopen"}
_WORTH_PARSING = (b"DLL", b"LoadLibrary", b"load_library", b"dlopen", b"pathfinder", b"LD_PRELOAD")
_LOADING = "<loading>"  # among imports, where code that may load libraries stands
_LARGEST_PARSED = 2 * 2**20
_TABLES = (".json", ".toml", ".yaml", ".yml", ".txt", ".cfg", ".ini")
_LIBRARY_NAME = re.compile(rb"lib[\w+.-]{1,200}?\.so(?:\.\d+)*")
_PLACEHOLDER = re.compile(r"\{\w*\}|%[sd]")


class ModuleImport(NamedTuple):
    file: str
    may_fail: bool = False  # the code goes on without the module
    is_in_function: bool = False


@dataclass
class _Loading:
    """Each mapping leads to the file that has the key."""

    calls_pathfinder: bool = False
    calls_load_library: bool = False
    sets_ld_preload: bool = False
    shares_symbols: bool = False
    names: dict[str, str] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # globs for the names that are put together
    words: dict[str, str] = field(default_factory=dict)  # the other short strings


class PythonHints:
    """Files are read on first use, since most wheels never raise the question."""

    def __init__(self, inventory: Inventory, only: Callable[[str], bool] = lambda name: True) -> None:
        self._inventory = inventory
        self._only = only
        self._is_imported: dict[str, bool] = {}
        self._imports_by_file: dict[str, list[str]] = {}

    @property
    def calls_pathfinder(self) -> bool:
        return self._loading.calls_pathfinder

    @property
    def calls_load_library(self) -> bool:
        """`X.load_library()`: the convention by which a package of libraries loads them."""
        return self._loading.calls_load_library

    @property
    def sets_ld_preload(self) -> bool:
        return self._loading.sets_ld_preload

    @property
    def shares_symbols(self) -> bool:
        """Whether it loads something with RTLD_GLOBAL or lazily, so that symbols may come from anywhere."""
        return self._loading.shares_symbols

    @property
    def file_searching_nvidia(self) -> str | None:
        """A file that loads libraries and looks into the `nvidia` package."""
        return self._loading.words.get("nvidia")

    def file_naming(self, library: str, *, loosely: bool = False) -> str | None:
        """A file that loads libraries and has this one's name or, `loosely`, builds such a name."""
        if not loosely and not self._may_name(library):
            return None
        loading, stem = self._loading, library.partition(".so")[0]
        if library in loading.names or not loosely:
            return loading.names.get(library)
        matching = (file for pattern, file in loading.patterns.items() if fnmatchcase(library, pattern))
        return next(matching, None) or loading.words.get(stem) or loading.words.get(stem.removeprefix("lib"))

    def _may_name(self, library: str) -> bool:
        """Searching bytes is a hundred times as fast as parsing them."""
        return any(library.encode() in text for text in (*self._loaders.values(), *self._tables.values()))

    def imports(self, package: str) -> bool:
        if package not in self._is_imported:
            name = package.encode()
            statement = re.compile(rb"(?m)^[ \t]*(?:import|from) +%s\b" % re.escape(name))
            sources = (source for source in self._sources.values() if name in source)
            self._is_imported[package] = any(map(statement.search, sources))
        return self._is_imported[package]

    def imported_before(self, path: str) -> Iterator[str]:
        """What the packages around a file import, as paths without a suffix, before they come to the file."""
        return takewhile(module_path(path).__ne__, self._imported_around(path))

    def is_imported_with_package(self, path: str) -> bool:
        return module_path(path) in self._imported_around(path)

    def is_imported_first(self, package: str, path: str) -> bool:
        """Whether the wheel imports another package, and does not come to its own module `path` sooner."""
        itself = module_path(path)
        for module in self._imported_around(path):
            if module == itself or module.partition("/")[0] == package:
                return module != itself
        return self.imports(package)

    def may_load_before(self, path: str) -> bool:
        """False where a package imports its module `path` before any code that loads libraries is reached."""
        itself = module_path(path)
        return next((m for m in self._imported_around(path) if m in (itself, _LOADING)), None) != itself

    def imports_of_module(self, path: str) -> list[ModuleImport]:
        """Every statement that imports one of the wheel's extension modules."""
        module = module_path(path)
        package, _, name = module.rpartition("/")
        if f"{module}/__init__.py" in self._sources or name in self._names_bound_in(f"{package}/__init__.py"):
            return []
        return [
            place
            for file, source in self._sources.items()
            if name.encode() in source and (tree := self._tree(file))
            for statement, place in _import_statements(tree, ModuleImport(file))
            if module in top_level_imports([statement], file)
        ]

    def opener_at_import(self, path: str) -> str | None:
        """A file that opens this library whenever its package is imported, and cannot go on without it."""
        name = posixpath.basename(path)
        for file, source in self._loaders.items():
            if name.encode() in source and (tree := self._tree(file)) and name in _opened_at_import(tree):
                package = file.partition("/")[0]
                if file == package or file.removesuffix(".py").removesuffix("/__init__") in self._imports_of(
                    package
                ):
                    return file
        return None

    def _imported_around(self, path: str) -> Iterator[str]:
        folders = path.split("/")[:-1]
        for depth in range(1, len(folders) + 1):
            yield from self._imports_of("/".join(folders[:depth]))

    def _imports_of(self, package: str) -> Iterator[str]:
        """In order, with those of the wheel's own Python modules in their place. Parses no further than asked."""
        found: set[str] = set()
        pending = [package]
        while pending:
            if (module := pending.pop()) not in found:
                found.add(module)
                yield module
                for file in (f"{module}.py", f"{module}/__init__.py"):
                    pending += reversed(self._direct_imports(file))

    def _direct_imports(self, path: str) -> list[str]:
        if path not in self._imports_by_file:
            tree = self._tree(path)
            found = self._imports_by_file[path] = []
            for statement in tree.body if tree else ():
                if path in self._loaders and any(isinstance(n, ast.Call) for n in ast.walk(statement)):
                    found.append(_LOADING)
                found += top_level_imports([statement], path)
        return self._imports_by_file[path]

    def _names_bound_in(self, path: str) -> set[str]:
        nodes = _nodes(self._sources.get(path, b""))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        renamed = {
            node.asname
            for node in nodes
            if isinstance(node, ast.alias) and node.asname and node.asname != node.name
        }
        return (
            defined
            | renamed
            | {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        )

    def _tree(self, path: str) -> ast.Module | None:
        source = self._sources.get(path)
        return parsed(source) if source and b"import" in source else None

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        return self._read(lambda name: name.endswith(".py") and self._only(name))

    def _read(self, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
        damaged = {defect.file for defect in self._inventory.defects}
        wanted = [
            member
            for member in self._inventory.members
            if is_wanted(member.name) and member.size <= _LARGEST_PARSED and member.name not in damaged
        ]
        sources = read_members(self._inventory, wanted) if wanted else ()
        return {member.installed_path: source for member, source in sources}

    def surely_imported(self, package: str) -> set[str]:
        """What a package cannot be imported without: unlike elsewhere, not what it merely tries."""
        pending, found = [package], {package}
        for module in pending:
            for file in (f"{module}.py", f"{module}/__init__.py"):
                nodes = unguarded(tree) if (tree := self._tree(file)) else ()
                sure: list[ast.stmt] = [
                    each for each in nodes if isinstance(each, ast.Import | ast.ImportFrom)
                ]
                pending += (new := set(top_level_imports(sure, file)) - found)
                found |= new
        return found - {package}

    @cached_property
    def _loaders(self) -> dict[str, bytes]:
        """The Python files that may load libraries."""
        return {
            name: text for name, text in self._sources.items() if any(word in text for word in _WORTH_PARSING)
        }

    @cached_property
    def _tables(self) -> dict[str, bytes]:
        """The data files that those mention, where the libraries' names may stand."""
        mentioned = {name for text in self._loaders.values() for name in _file_names(text)}
        return self._read(lambda name: name.endswith(_TABLES) and posixpath.basename(name) in mentioned)

    @cached_property
    def _loading(self) -> _Loading:
        loading = _Loading()
        for name, source in self._loaders.items():
            _study(name, _nodes(source), loading)
        for path, text in self._tables.items():
            if reader := loading.words.get(posixpath.basename(path)):
                for library in _LIBRARY_NAME.findall(text):
                    loading.names.setdefault(library.decode(), reader)
        return loading


def _file_names(source: bytes) -> Iterator[str]:
    """The ends of string literals, from the last slash on."""
    pieces = re.split(rb"[\"'/]", source)
    return (piece.decode(errors="replace") for piece in pieces if len(piece) < 100 and b"." in piece)


def _import_statements(node: ast.AST, place: ModuleImport) -> Iterator[tuple[ast.stmt, ModuleImport]]:
    pending = [(node, place)]
    while pending:
        node, place = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node, place
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            place = place._replace(is_in_function=True)
        elif goes_on(node) or (isinstance(node, ast.If) and "TYPE_CHECKING" in source_of(node.test)):
            place = place._replace(may_fail=True)
        children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        pending += ((child, place) for child in reversed(children))


def _opened_at_import(tree: ast.Module) -> set[str]:
    """The file names in the arguments of a module's sure calls to a loader, and in the variables that those use."""
    nodes = run_with(tree, [tree])
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    calls = (node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in _LOADERS)
    used = [part for call in calls for argument in call.args[:1] for part in ast.walk(argument)]
    for part in used:
        if isinstance(part, ast.Name):
            for assignment in [each for each in assignments if last_name(each.targets[0]) == part.id]:
                assignments.remove(assignment)
                used += ast.walk(assignment.value)
    return {posixpath.basename(str(part.value)) for part in used if isinstance(part, ast.Constant)}


def _nodes(source: bytes) -> list[ast.AST]:
    """Where the file's syntax is newer than this Python's, the nodes of the lines that parse alone."""
    if tree := parsed(source):
        return list(ast.walk(tree))
    lines = (parsed(line.strip().removeprefix(b"return ")) for line in source.splitlines())
    return [node for line in lines if line for node in ast.walk(line)]


def _study(file: str, nodes: list[ast.AST], loading: _Loading) -> None:
    calls = [(last_name(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    called = {name for name, _ in calls}
    texts = {n: n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    flags = {last_name(node) for node in nodes if isinstance(node, ast.Attribute | ast.Name)}
    loading.calls_pathfinder |= "load_nvidia_dynamic_lib" in called
    loading.calls_load_library |= any(name == "load_library" and not call.args for name, call in calls)
    loading.sets_ld_preload |= "LD_PRELOAD" in texts.values()
    loading.shares_symbols |= not flags.isdisjoint(("RTLD_GLOBAL", "RTLD_LAZY", "setdlopenflags"))
    if called.isdisjoint(_LOADERS):
        return
    opened_as_written = {call.args[0] for name, call in calls if name in _LOADERS and call.args}
    for node, text in texts.items():
        name = posixpath.basename(text)
        if ".so" in name:
            loading.names.setdefault(name, file)
            if node not in opened_as_written:
                any_version = "*" if name.endswith((".so", ".so.")) else ""
                _note_pattern(_PLACEHOLDER.sub("*", name) + any_version, file, loading)
        elif len(name) < 100:
            loading.words.setdefault("nvidia" if re.match(r"nvidia($|[./]\S*$)", text) else name, file)
    for each in nodes:
        if isinstance(each, ast.JoinedStr):
            parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in each.values)
            _note_pattern(posixpath.basename("".join(parts)), file, loading)
        elif isinstance(each, ast.Import | ast.ImportFrom):
            module = getattr(each, "module", None) or each.names[0].name
            if module.partition(".")[0] == "nvidia":
                loading.words.setdefault("nvidia", file)


def _note_pattern(pattern: str, file: str, loading: _Loading) -> None:
    if re.match(r"lib\w\w", pattern):
        loading.patterns.setdefault(pattern, file)
