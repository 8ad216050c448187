"""What a project's own files say about building it, read once and without running anything."""

from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.errors import InputError
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.wheel.metadata import Fields

_WITHOUT_PYPROJECT = ("setuptools>=40.8.0",)  # as pip and build assume


@dataclass(frozen=True)
class Project:
    folder: Path  # the original or a patched copy of it, which is only ever read
    build_requires: tuple[str, ...]
    requires_python: str | None
    # None where only its build can tell.
    name: str | None = None
    version: Version | None = None


def read_project(folder: Path) -> Project:
    pyproject, metadata = folder / "pyproject.toml", folder / "PKG-INFO"
    document = read_toml(pyproject) if pyproject.is_file() else {}
    fields = Fields(metadata.read_bytes()) if metadata.is_file() else None

    def stated(key: str) -> str | None:
        if isinstance(table := document.get("project"), dict) and key.lower() in table:
            return str(table[key.lower()])
        return fields.value(key) if fields else None

    name = stated("Name")
    return Project(
        folder,
        _build_requires(document.get("build-system")),
        stated("Requires-Python"),
        canonicalize_name(name) if name else None,
        _version(stated("Version")),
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
