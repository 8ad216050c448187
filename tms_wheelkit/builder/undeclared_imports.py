"""The well-known packages that a project's setup.py imports, read from its source or from a failed build."""

import ast
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tms_wheelkit.analysis.python_syntax import parsed, top_level_imports, unguarded

_SETUP = "setup.py"
_NO_MODULE = re.compile(r"No module named '(\w+)'")


@cache
def _known() -> dict[str, str]:
    return tomllib.loads((Path(__file__).parents[1] / "data" / "build_imports.toml").read_text("utf-8"))


def setup_modules(project: Path) -> Iterator[tuple[str, ast.Module]]:
    """setup.py, and the project's own modules that it cannot do without."""
    names = [_SETUP]
    for name in names:
        if (project / name).is_file() and (tree := parsed((project / name).read_bytes())):
            yield name, tree
            for module in _sure_imports(name, tree):
                parts = module.split("/")
                packages = (f"{'/'.join(parts[:depth])}/__init__.py" for depth in range(1, len(parts) + 1))
                names += (file for file in (*packages, f"{module}.py") if file not in names and parts[0])


def _sure_imports(name: str, tree: ast.Module) -> Iterator[str]:
    """Not those that are merely tried, or made under a condition: installing one could change what is built."""
    blocks: list[ast.AST] = [tree]
    if name == _SETUP:  # whose functions are there to be called by this run
        for node in ast.walk(tree):
            is_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
            blocks += node.body if isinstance(node, ast.If) and is_main else []
        blocks += (statement for function in _called_functions(tree, blocks) for statement in function.body)
    nodes = (node for block in blocks for node in unguarded(block))
    return top_level_imports([node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)], name)


def _called_functions(tree: ast.Module, blocks: list[ast.AST]) -> list[ast.FunctionDef]:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    called, waiting = [], list(blocks)
    for block in waiting:
        for node in unguarded(block):
            if isinstance(node, ast.Call) and (function := functions.pop(getattr(node.func, "id", ""), None)):
                called.append(function)
                waiting += function.body
    return called


def imported_by_setup(project: Path) -> list[str]:
    """As requirements."""
    tops = {
        module.partition("/")[0]
        for name, tree in setup_modules(project)
        for module in _sure_imports(name, tree)
    }
    outside = (top for top in tops if not (project / f"{top}.py").exists())
    return sorted(
        _known()[top] for top in outside if top in _known() and not (project / top / "__init__.py").exists()
    )


def missing_module(error: str) -> tuple[str, str | None] | None:
    """The module that an error names, with its requirement if that is known."""
    found = _NO_MODULE.search(error)
    return (found[1], _known().get(found[1])) if found else None
