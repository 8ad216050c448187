"""What a wheel's Python says about loading libraries, read without running it."""

import ast
import posixpath
import re
import warnings
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_members

_LOADERS = {"CDLL", "PyDLL", "LoadLibrary", "load_library", "dlopen"}
_WORTH_PARSING = (b"DLL", b"LoadLibrary", b"load_library", b"dlopen", b"pathfinder")
_LARGEST_PARSED = 2 * 2**20


@dataclass
class _Loading:
    calls_pathfinder: bool = False
    calls_load_library: bool = False
    names: dict[str, str] = field(default_factory=dict)  # library name to the file that has it
    patterns: dict[str, str] = field(default_factory=dict)  # the same for f-strings, as globs


class PythonHints:
    """Files are read on first use, since most wheels never raise the question."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    @property
    def calls_pathfinder(self) -> bool:
        return self._loading.calls_pathfinder

    @property
    def calls_load_library(self) -> bool:
        """`X.load_library()`: the convention by which a package of libraries loads them."""
        return self._loading.calls_load_library

    def file_naming(self, library: str, *, loosely: bool = False) -> str | None:
        """A file that loads libraries and has this one's name or, `loosely`, builds such a name."""
        patterns = self._loading.patterns.items() if loosely else ()
        matching = (file for pattern, file in patterns if fnmatchcase(library, pattern))
        return self._loading.names.get(library) or next(matching, None)

    def imports(self, package: str) -> bool:
        statement = re.compile(rb"^[ \t]*(?:import|from) +%b\b" % re.escape(package.encode()), re.MULTILINE)
        return any(
            package.encode() in source and statement.search(source) for source in self._sources.values()
        )

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        damaged = {defect.file for defect in self._inventory.defects}
        wanted = [
            member
            for member in self._inventory.members
            if member.name.endswith(".py") and member.size <= _LARGEST_PARSED and member.name not in damaged
        ]
        return {member.name: source for member, source in read_members(self._inventory, wanted)}

    @cached_property
    def _loading(self) -> _Loading:
        loading = _Loading()
        for name, source in self._sources.items():
            if any(word in source for word in _WORTH_PARSING):
                _study(name, _nodes(source), loading)
        return loading


def _nodes(source: bytes) -> list[ast.AST]:
    """Where the file's syntax is newer than this Python's, the nodes of the lines that parse alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if tree := _parsed(source):
            return list(ast.walk(tree))
        lines = (_parsed(line.strip().removeprefix(b"return ")) for line in source.splitlines())
        return [node for line in lines if line for node in ast.walk(line)]


def _parsed(source: bytes) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _study(file: str, nodes: list[ast.AST], loading: _Loading) -> None:
    calls = [(_last_name(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    called = {name for name, _ in calls}
    loading.calls_pathfinder |= "load_nvidia_dynamic_lib" in called
    loading.calls_load_library |= any(name == "load_library" and not call.args for name, call in calls)
    if called.isdisjoint(_LOADERS):
        return
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and ".so" in node.value:
            loading.names.setdefault(posixpath.basename(node.value), file)
        elif isinstance(node, ast.JoinedStr):
            parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
            if re.match(r"lib\w\w", pattern := posixpath.basename("".join(parts))):
                loading.patterns.setdefault(pattern, file)


def _last_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
