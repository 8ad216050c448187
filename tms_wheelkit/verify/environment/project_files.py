"""Read the requirements of pyproject.toml and uv.lock, and say how to export other tools' files."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import uv
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tms_wheelkit import cache, process
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.resolve import requirement_without_marker
from tms_wheelkit.report.text import join_names
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.settings.text_files import read_text_file

_FROM_POETRY = "poetry export --output requirements.txt"
_FROM_PIPENV = "pipenv requirements > requirements.txt"
_FROM_CONDA = "conda run --name ENVIRONMENT python -m pip list --format=freeze > requirements.txt"
_EXPORTS = {
    "poetry.lock": _FROM_POETRY,
    "Pipfile": _FROM_PIPENV,
    "Pipfile.lock": _FROM_PIPENV,
    "environment.yml": _FROM_CONDA,
    "environment.yaml": _FROM_CONDA,
}


def refuse_other_tools_file(file: Path) -> None:
    """Raise an error for a file of Poetry, Pipenv or conda, with the command that exports it."""
    if file.name in _EXPORTS:
        raise _needs_export_error(file, _EXPORTS[file.name])


def _needs_export_error(file: Path, command: str) -> InputError:
    """Return the error for a file in another tool's format, whose fix is to export it with `command`."""
    return InputError(f"{file} is in another tool's format", fix=f"give -r the result of: {command}")


def export_uv_lock(file: Path, extras: Sequence[str], groups: Sequence[str]) -> str:
    """Return what uv would install from its lock, less the project itself, as the text of a pylock.toml."""
    read_toml(file)  # only to raise for bad TOML, with a clearer error than uv's
    options = ["--frozen", "--offline", "--no-cache", "--no-emit-project", "--format=pylock.toml"]
    options += [f"--extra={name}" for name in extras]
    options += [f"--group={name}" for name in groups]
    with cache.scratch("uv") as project:
        if file.with_name("pyproject.toml").is_file():
            project = file.parent
        else:  # use a copy, since uv would look for a project in the directories above the lock
            shutil.copy(file, project)
        result = process.capture([uv.find_uv_bin(), "export", *options], cwd=project, env=os.environ)
    if result.returncode:
        raise InputError(
            f"uv export cannot read {file}: {' '.join(result.stderr.split())}",
            fix="check --extra and --group, or lock again with uv lock",
        )
    return result.stdout


# An extra or a dependency group, as its kind and name, such as ("extra", "gpu").
_Section = tuple[str, str]
# The sections that are being expanded, the outermost first. One that includes itself is not entered again.
_Expanding = tuple[_Section, ...]


class DeclaredRequirement(NamedTuple):
    """A requirement of a pyproject.toml, not yet parsed."""

    place: str  # file:line
    text: str  # in the syntax of a requirements file
    sections: frozenset[_Section] = frozenset()  # those that it belongs to


class Pyproject:
    """The requirements of a pyproject.toml. A table of the wrong form raises TypeError, AttributeError or KeyError."""

    def __init__(self, file: Path) -> None:
        """Parse the file. Raise InputError if it is a Poetry project whose dependencies are not in [project]."""
        document = read_toml(file)
        self._file = file
        self._lines = read_text_file(file, "the project").split("\n")
        self._project = document.get("project", {})
        tools = document.get("tool", {})
        self._uv = tools.get("uv", {})
        self._sources = _with_canonical_keys(self._uv.get("sources", {}))
        dynamic = _as_list(self._project.get("dynamic", []))
        self._is_dynamic = "dependencies" in dynamic or "project" not in document
        self._has_dynamic_extras = "optional-dependencies" in dynamic
        self._extras = _with_canonical_keys(self._project.get("optional-dependencies", {}))
        self._groups = _with_canonical_keys(document.get("dependency-groups", {}))
        if "dev-dependencies" in self._uv:
            self._groups["dev"] = self._groups.get("dev", []) + _as_list(self._uv["dev-dependencies"])
        if self._is_dynamic and "poetry" in tools:
            raise _needs_export_error(file, _FROM_POETRY)
        self._is_package = "project" in document or file.with_name("setup.py").is_file()
        self.requires_python = SpecifierSet(self._project.get("requires-python", ""))

    def requirements(self, extras: Sequence[str], groups: Sequence[str]) -> Iterator[DeclaredRequirement]:
        """Yield the dependencies, with these extras and groups. If only a build can list them, yield the project."""
        needs_build = self._is_dynamic or (extras and self._has_dynamic_extras)
        if self._is_package and needs_build:
            text = self._file.absolute().parent.as_uri()
            if extras:
                text += f"[{','.join(extras)}]"
            yield DeclaredRequirement(str(self._file), text)
        else:
            yield from self._expand_list(self._project.get("dependencies", []), ())
            for extra in extras:
                yield from self._expand_named("extra", extra, ())
        for group in groups:
            yield from self._expand_named("group", group, ())

    def sections_in_use(self, extras: Sequence[str], groups: Sequence[str]) -> set[_Section]:
        """Return the extras and groups whose entries of [tool.uv.sources] hold when these ones are asked for."""
        asked_extras = set(map(canonicalize_name, extras))
        declared = list(self.requirements([], groups))
        for extra in sorted(asked_extras & self._extras.keys()):  # only a build can list the others
            declared += self._expand_named("extra", extra, ())
        sections: set[_Section] = {("extra", extra) for extra in asked_extras}
        return sections.union(*(requirement.sections for requirement in declared))

    def uv_requirements(self, key: str) -> list[DeclaredRequirement]:
        """Return the requirements under a key of [tool.uv], such as constraint-dependencies."""
        return [DeclaredRequirement(self._place_of(text), text) for text in _as_list(self._uv.get(key, []))]

    @property
    def followed_uv_keys(self) -> set[str]:
        """The keys of [tool.uv] that this class takes into account."""
        sources = (f"sources.{name}" for name in self._uv.get("sources", {}))
        return {"constraint-dependencies", "override-dependencies", *sources}

    def _expand_named(self, kind: str, name: str, expanding: _Expanding) -> Iterator[DeclaredRequirement]:
        """Yield the requirements of one extra or dependency group. `kind` is "extra" or "group"."""
        table = self._extras if kind == "extra" else self._groups
        key = canonicalize_name(name)
        if key not in table:
            fix = f"it has {join_names(table, 10)}" if table else f"leave --{kind} out"
            raise SettingsError(f"{self._file} has no {kind} {name}", fix=fix)
        if (kind, key) not in expanding:
            yield from self._expand_list(table[key], (*expanding, (kind, key)))

    def _expand_list(self, items: Any, expanding: _Expanding) -> Iterator[DeclaredRequirement]:
        """Yield the requirements of a TOML list, following included groups and the project's own extras."""
        for item in _as_list(items):
            if isinstance(item, dict):
                yield from self._expand_named("group", item["include-group"], expanding)
                continue
            place = self._place_of(item)
            requirement = parse_requirement(item)
            if not requirement:
                yield DeclaredRequirement(place, item)  # the caller reports what is wrong with it
            elif canonicalize_name(requirement.name) == canonicalize_name(self._project.get("name", "")):
                if requirement.extras and self._has_dynamic_extras:
                    extras = ",".join(sorted(requirement.extras))
                    text = f"{requirement.name}[{extras}] @ {self._file.absolute().parent.as_uri()}"
                    yield DeclaredRequirement(place, _with_marker(text, requirement.marker))
                # pip and uv pass over an extra that the project does not have.
                for extra in sorted(self._extras.keys() & map(canonicalize_name, requirement.extras)):
                    for declared in self._expand_named("extra", extra, expanding):
                        yield declared._replace(text=_with_marker(declared.text, requirement.marker))
            else:
                sections = _sections_of(expanding)
                yield DeclaredRequirement(place, item, sections)
                for text in self._url_requirements(requirement, sections):
                    yield DeclaredRequirement(place, text)

    def _url_requirements(self, requirement: Requirement, sections: frozenset[_Section]) -> Iterator[str]:
        """Yield `name @ URL` for each URL that [tool.uv.sources] gives for a requirement in these sections."""
        name = canonicalize_name(requirement.name)
        sources = self._sources.get(name, [])
        if not isinstance(sources, list):
            sources = [sources]
        for source in sources:
            url = self._source_url(name, source)
            if url and _source_applies(source, sections):
                text = f"{name}[{','.join(sorted(requirement.extras))}] @ {url}"
                text = _with_marker(text, requirement.marker)
                yield _with_marker(text, source.get("marker"))

    def _source_url(self, name: str, source: dict[str, Any]) -> str | None:
        """Return the URL that an entry of [tool.uv.sources] stands for. One that names an index has none."""
        folder = self._file.absolute().parent
        fragment = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        if "git" in source:
            url = f"git+{source['git'].removeprefix('git+')}"
            ref = source.get("rev") or source.get("tag") or source.get("branch")
            if ref:
                url += f"@{ref}"
            return url + fragment
        if "url" in source:
            return f"{source['url']}{fragment}"
        if "path" in source:
            return Path(os.path.normpath(folder / source["path"])).as_uri()
        if not source.get("workspace"):
            return None
        for pattern in _as_list(self._uv.get("workspace", {}).get("members", [])):
            relative = os.path.relpath(folder / pattern, folder)  # glob takes no absolute pattern
            for file in sorted(folder.glob(f"{relative}/pyproject.toml")):
                member_name = read_toml(file).get("project", {}).get("name", "")
                if canonicalize_name(member_name) == name:
                    return file.parent.as_uri()
        raise InputError(
            f"{self._file} takes {name} from a workspace, and lists no such member",
            fix="give -r the workspace's uv.lock",
        )

    def _place_of(self, text: str) -> str:
        """Return the `file:line` where a string first appears, or the file alone if it is not found."""
        single_quoted = f"'{text}'"
        double_quoted = '"' + text.replace('"', '\\"') + '"'
        for number, line in enumerate(self._lines, 1):
            if not line.lstrip().startswith("#") and (single_quoted in line or double_quoted in line):
                return f"{self._file}:{number}"
        return str(self._file)


def _sections_of(expanding: _Expanding) -> frozenset[_Section]:
    """Return the sections that a requirement belongs to. As in uv: the extra that lists it, and the group asked for."""
    extra = [section for section in expanding[-1:] if section[0] == "extra"]
    group = [section for section in expanding[:1] if section[0] == "group"]
    return frozenset(extra + group)


def _source_applies(source: dict[str, Any], sections: frozenset[_Section]) -> bool:
    """Return whether an entry of [tool.uv.sources] holds for a requirement that belongs to these sections."""
    kinds = source.keys() & {"extra", "group"}
    return all((kind, canonicalize_name(source[kind])) in sections for kind in kinds)


def _as_list(value: Any) -> list[Any]:
    """Return a TOML list. Anything else raises TypeError, so that a text is not taken for a list of letters."""
    if not isinstance(value, list):
        raise TypeError(f"{value!r} is not a list")
    return value


def _with_canonical_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a table with its keys normalized like package names."""
    return {canonicalize_name(name): value for name, value in table.items()}


def _with_marker(text: str, marker: Marker | str | None) -> str:
    """Return a requirement's text with a marker added to any that it has. Invalid text is returned unchanged."""
    requirement = parse_requirement(text)
    if not (marker and requirement):
        return text
    if requirement.marker:
        marker = f"({requirement.marker}) and ({marker})"
    url = f" @ {requirement.url}" if requirement.url else ""
    return f"{requirement_without_marker(requirement)}{url} ; {marker}"
