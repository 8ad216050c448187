"""Read what a project's own files say about building it, without running any of its code."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.python_syntax import last_name, parse_source, source_of
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.source.undeclared_imports import requirements_for_setup_imports, setup_modules
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.contents import parse_requirement, project_urls
from tms_wheelkit.index.repository import repository_from_urls
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.wheel.metadata import MetadataFields

_DEFAULT_BUILD_REQUIRES = ("setuptools>=40.8.0",)  # as pip and build assume
_SETUPTOOLS_BACKENDS = ("setuptools", "setuptools.build_meta", "setuptools.build_meta:__legacy__")
_SETUP_REQUIRES = re.compile(r"setup[-_]requires|fetch_build_egg")


@dataclass(frozen=True, kw_only=True)
class Project:
    """What is known about a project before it is built."""

    folder: Path  # the original or a patched copy, which is only read
    build_requires: tuple[str, ...]
    requires_python: str | None
    # Those of `build_requires` that the project does not declare, and that were added for its imports.
    undeclared: tuple[str, ...] = ()
    # The requirements for the well-known packages that its setup.py imports.
    setup_imports: tuple[str, ...] = ()
    # Whether its backend is setuptools' own, and it uses no setup_requires.
    is_plain_setuptools: bool = False
    # What its wheel will require, as far as its files state that literally.
    requires: tuple[str, ...] = ()
    # The bounds of its torch requirement. They hold for the build too, because an extension works only with
    # the torch that it was built with.
    torch_bounds: str = ""
    name: str | None = None  # None if only the build can tell
    version: Version | None = None  # None if only the build can tell
    repository: str | None = None  # the URL in an sdist's metadata
    memory_per_compiler: int | None = None  # in bytes, from its recipe

    def with_undeclared(self, requirements: Iterable[str]) -> "Project":
        """Return the project with these added to its build requirements, as undeclared ones.

        A package that is declared is added again only if the requirement has a bound. That is the case
        when the package's newest release has lost the imported module.
        """
        declared = _package_names(self.build_requires)
        new = []
        for line in requirements:
            requirement = Requirement(line)
            if requirement_name(requirement) in declared and not requirement.specifier:
                continue
            if line == TORCH:
                line += self.torch_bounds
            if line not in self.build_requires:
                new.append(line)
        return replace(self, build_requires=(*self.build_requires, *new), undeclared=(*self.undeclared, *new))

    def undeclared_except(self, users_requirements: Iterable[str]) -> tuple[str, ...]:
        """Return the undeclared build requirements, except for the packages that the user has named."""
        named = _package_names(users_requirements)
        return tuple(line for line in self.undeclared if requirement_name(Requirement(line)) not in named)


def _package_names(lines: Iterable[str]) -> set[str]:
    """Return the normalized names in the valid requirements."""
    return {requirement_name(requirement) for requirement in map(parse_requirement, lines) if requirement}


def read_project(folder: Path) -> Project:
    """Read a project from its pyproject.toml, its PKG-INFO and its setup.py, whichever of these it has."""
    pyproject, pkg_info = folder / "pyproject.toml", folder / "PKG-INFO"
    document = read_toml(pyproject) if pyproject.is_file() else {}
    metadata = MetadataFields(pkg_info.read_bytes()) if pkg_info.is_file() else None
    project_table = _table(document, "project")
    build_system = _table(document, "build-system")
    backend = build_system.get("build-backend", "setuptools")
    runs_setup_py = str(backend).startswith("setuptools")

    def declared(field: str) -> str | None:
        """Return a metadata field from the [project] table, or else from PKG-INFO."""
        if field.lower() in project_table:
            return str(project_table[field.lower()])
        return metadata.value(field) if metadata else None

    name, version = declared("Name"), declared("Version")
    if runs_setup_py:
        name = name or _setup_string(folder, "name")
        version = version or _setup_string(folder, "version")
    requires_dist = metadata.values("Requires-Dist") if metadata else []
    is_stock_backend = backend in _SETUPTOOLS_BACKENDS and "backend-path" not in build_system
    return Project(
        folder=folder,
        build_requires=_build_requires(document.get("build-system")),
        requires_python=declared("Requires-Python"),
        name=canonicalize_name(name) if name else None,
        version=_parse_version(version),
        setup_imports=tuple(requirements_for_setup_imports(folder)) if runs_setup_py else (),
        requires=tuple(requires_dist or _declared_dependencies(project_table, folder)),
        torch_bounds=_torch_bounds(requires_dist),
        repository=repository_from_urls(project_urls(metadata)) if metadata else None,
        is_plain_setuptools=is_stock_backend and not _uses_setup_requires(folder),
    )


def _table(document: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a table of pyproject.toml, or an empty one if it is missing or is no table."""
    table = document.get(name)
    return table if isinstance(table, dict) else {}


def _torch_bounds(requires_dist: Iterable[str]) -> str:
    """Return the version bounds that the requirements put on torch on every platform, such as ">=2.4"."""
    bounds = []
    for requirement in map(parse_requirement, requires_dist):
        if (
            requirement
            and requirement_name(requirement) == TORCH
            and requirement.specifier
            and not requirement.marker
        ):
            bounds.append(str(requirement.specifier))
    return ",".join(bounds)


def _uses_setup_requires(folder: Path) -> bool:
    """Return whether setup.py or setup.cfg may ask setuptools to fetch further build requirements."""
    texts = [source_of(module.tree) for module in setup_modules(folder)]
    setup_cfg = folder / "setup.cfg"
    if setup_cfg.is_file():
        texts.append(setup_cfg.read_text("utf-8", "replace"))
    return any(map(_SETUP_REQUIRES.search, texts))


def _declared_dependencies(project_table: dict[str, Any], folder: Path) -> list[str]:
    """Return the dependencies in pyproject.toml, or else setup.py's install_requires."""
    lines = project_table.get("dependencies") or _setup_argument(folder, "install_requires")
    return list(map(str, lines)) if isinstance(lines, list | tuple) else []


def _setup_string(folder: Path, argument: str) -> str | None:
    """Return an argument of setup() if it is a literal string."""
    value = _setup_argument(folder, argument)
    return value if isinstance(value, str) else None


def _setup_argument(folder: Path, argument: str) -> object:
    """Return the literal that setup.py passes to setup(), directly or through a variable that is set once."""
    setup_py = folder / "setup.py"
    tree = parse_source(setup_py.read_bytes()) if setup_py.is_file() else None
    if not tree:
        return None
    nodes = list(ast.walk(tree))
    values: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Call) and last_name(node.func) == "setup":
            values += [keyword.value for keyword in node.keywords if keyword.arg == argument]
    if len(values) == 1 and isinstance(values[0], ast.Name):
        # A suffix that is appended makes another version, but a list that grows still has its first items.
        values = _assigned_values(nodes, values[0].id, count_additions=argument == "version")
    if len(values) != 1:
        return None
    try:
        return ast.literal_eval(values[0])
    except (ValueError, TypeError, RecursionError):
        return None


def _assigned_values(nodes: Iterable[ast.AST], variable: str, *, count_additions: bool) -> list[ast.expr]:
    """Return the expressions that are assigned to a variable and, if asked, those that += adds to it."""
    values = []
    for node in nodes:
        match node:
            case ast.Assign(targets=[target, *_]) if last_name(target) == variable:
                values.append(node.value)
            case ast.AugAssign(target=target) if count_additions and last_name(target) == variable:
                values.append(node.value)
    return values


def _build_requires(build_system: object) -> tuple[str, ...]:
    """Return the requirements in the [build-system] table, or the default if there is no such table."""
    if build_system is None:
        return _DEFAULT_BUILD_REQUIRES
    requires = build_system.get("requires") if isinstance(build_system, dict) else None
    if not isinstance(requires, list) or not all(isinstance(line, str) for line in requires):
        raise InputError(
            "the project's [build-system] has no list of requirements",
            fix='give it one, such as requires = ["setuptools"]',
        )
    return tuple(requires)


def _parse_version(text: str | None) -> Version | None:
    """Parse a version, or return None if it is missing or invalid."""
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
