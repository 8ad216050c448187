"""What a project's own files say about building it, read once and without running anything."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.builder.undeclared_imports import imported_by_setup
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.wheel.metadata import Fields

_WITHOUT_PYPROJECT = ("setuptools>=40.8.0",)  # as pip and build assume


@dataclass(frozen=True)
class Project:
    folder: Path  # the original or a patched copy of it, which is only ever read
    build_requires: tuple[str, ...]
    requires_python: str | None
    undeclared: tuple[str, ...] = ()  # those of the build requirements that were added for its imports
    setup_imports: tuple[str, ...] = ()  # as requirements
    torch_bounds: str = (
        ""  # an extension serves only the torch that it was built with, so these hold for that too
    )
    # None where only its build can tell.
    name: str | None = None
    version: Version | None = None
    memory_per_compiler: int | None = None  # in bytes, from its recipe

    def with_undeclared(self, requirements: Iterable[str]) -> "Project":
        """A declared package is not added again, unless its newest release has lost the module."""
        declared = {name_of(each) for each in map(parse_requirement, self.build_requires) if each}
        new = [
            line
            for line in (TORCH + self.torch_bounds if each == TORCH else each for each in requirements)
            if line not in self.build_requires
            and (name_of(Requirement(line)) not in declared or line.startswith("setuptools<"))
        ]
        return replace(self, build_requires=(*self.build_requires, *new), undeclared=(*self.undeclared, *new))


def read_project(folder: Path) -> Project:
    pyproject, metadata = folder / "pyproject.toml", folder / "PKG-INFO"
    document = read_toml(pyproject) if pyproject.is_file() else {}
    fields = Fields(metadata.read_bytes()) if metadata.is_file() else None

    def stated(key: str) -> str | None:
        if isinstance(table := document.get("project"), dict) and key.lower() in table:
            return str(table[key.lower()])
        return fields.value(key) if fields else None

    name = stated("Name")
    system = document.get("build-system")
    backend = system.get("build-backend", "setuptools") if isinstance(system, dict) else "setuptools"
    imported = imported_by_setup(folder) if str(backend).startswith("setuptools") else []
    lines = fields.values("Requires-Dist") if fields else []
    torches = [each for each in map(parse_requirement, lines) if each and name_of(each) == TORCH]
    bounds = ",".join(str(each.specifier) for each in torches if each.specifier and not each.marker)
    return Project(
        folder,
        _build_requires(system),
        stated("Requires-Python"),
        name=canonicalize_name(name) if name else None,
        version=_version(stated("Version")),
        setup_imports=tuple(imported),
        torch_bounds=bounds,
    )


def _build_requires(table: object) -> tuple[str, ...]:
    if table is None:
        return _WITHOUT_PYPROJECT
    requires = table.get("requires") if isinstance(table, dict) else None
    if not isinstance(requires, list) or not all(isinstance(line, str) for line in requires):
        raise InputError(
            "the project's [build-system] has no list of requirements",
            fix='give it one, such as requires = ["setuptools"]',
        )
    return tuple(requires)


def _version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
