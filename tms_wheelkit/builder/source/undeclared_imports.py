"""Find the well-known packages that a build imports without declaring them, from its setup.py or its failure."""

import ast
import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit.analysis.python_syntax import (
    nodes_run_with,
    parse_source,
    source_of,
    top_level_imports,
    unguarded_nodes,
)
from tms_wheelkit.files import DATA

_SETUP_PY = "setup.py"
_NO_MODULE = re.compile(r"No module named '(\w+)'")
# These Python packages ship their own CMake configuration files.
_NO_CMAKE_PACKAGE = re.compile(r"package configuration file provided by ['\"](Torch|pybind11|nanobind)['\"]")


class SetupModule(NamedTuple):
    """setup.py, or one of the project's modules that it imports."""

    tree: ast.Module
    imports: list[str]  # what it always imports, as paths without a suffix


class MissingModule(NamedTuple):
    """A module that a failed build could not import."""

    name: str
    requirement: str | None  # the package that has it, if that is known


@cache
def _known_modules() -> dict[str, str]:
    """Return the requirement for each well-known module."""
    return tomllib.loads((DATA / "build_imports.toml").read_text("utf-8"))


def requirement_for_module(module: str) -> str | None:
    """Return the requirement that installs a well-known module, or None for any other module."""
    return _known_modules().get(module)


def setup_modules(project: Path) -> Iterator[SetupModule]:
    """Yield setup.py, and the project's own modules that it always imports, directly or not."""
    queue = [_SETUP_PY]
    for name in queue:
        file = project / name
        tree = parse_source(file.read_bytes()) if file.is_file() else None
        if not tree:
            continue
        imports = list(_unconditional_imports(name, tree))
        yield SetupModule(tree, imports)
        for module in imports:
            queue += [path for path in _files_run_by_import(module) if path not in queue]


def _files_run_by_import(module: str) -> list[str]:
    """Return the files that importing a module such as a/b may run: a/__init__.py, a/b/__init__.py and a/b.py."""
    parts = module.split("/")
    if not parts[0]:
        return []
    packages = ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return [f"{package}/__init__.py" for package in packages] + [f"{module}.py"]


def _unconditional_imports(name: str, tree: ast.Module) -> Iterator[str]:
    """Yield what a module always imports.

    An import in a `try` or under a condition is left out, because installing it could change what is built.
    """
    nodes: Iterable[ast.AST] = unguarded_nodes(tree)
    if name == _SETUP_PY:
        # setup.py is run as a script, so its `__main__` blocks and the functions that it calls count too.
        roots: list[ast.AST] = [tree]
        for node in ast.walk(tree):
            if isinstance(node, ast.If) and "__main__" in source_of(node.test):
                roots += node.body
        nodes = nodes_run_with(tree, roots)
    return top_level_imports([node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)], name)


def requirements_for_setup_imports(project: Path) -> list[str]:
    """Return the requirements for the well-known modules that setup.py imports and the project does not have."""
    names: set[str] = set()
    for module in setup_modules(project):
        names.update(path.partition("/")[0] for path in module.imports)
    requirements = []
    for name in names & _known_modules().keys():
        is_own = (project / f"{name}.py").exists() or (project / name / "__init__.py").exists()
        if not is_own:
            requirements.append(_known_modules()[name])
    return sorted(requirements)


def may_import(project: Path, package: str) -> bool:
    """Return whether setup.py imports a package anywhere, even in a `try` or under a condition."""
    statement = re.compile(rf"(?m)^\s*(?:import|from) {package}\b")
    return any(statement.search(source_of(module.tree)) for module in setup_modules(project))


def missing_module(error: str) -> MissingModule | None:
    """Return the module whose absence a Python or CMake error reports."""
    if match := _NO_CMAKE_PACKAGE.search(error):
        name = match[1].lower()
    elif match := _NO_MODULE.search(error):
        name = match[1]
    else:
        return None
    return MissingModule(name, requirement_for_module(name))
