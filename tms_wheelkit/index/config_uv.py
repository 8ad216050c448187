"""Read uv's configuration files and variables, for the indexes that they name."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from tms_wheelkit import urls
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import expand_home
from tms_wheelkit.index.config_pip import PIP_TRUE_VALUES, option_name
from tms_wheelkit.index.location import DEFAULT_INDEX, IndexLocation, SourceOrigin, as_url
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.platforms import ARCHES, LOCKED_MINORS, PythonVersion
from tms_wheelkit.settings.keys import Settings, requested_arches
from tms_wheelkit.settings.sources import read_toml

_UV_INDEX_KEYS = ("default-index", "index", "index-url", "extra-index-url", "find-links")
# The uv settings that this module follows, or that cannot change what uv picks for a requirements file.
# `unfollowed_uv_settings` reports all others.
_UV_UNDERSTOOD = re.compile(
    r"""
    (default-)?index | (extra-)?index-url | find-links | no-index | index-strategy | index-.*-(username|password)
    | pip | version | github-token | unmanaged-install | no-modify-path
    | config-file | no-config | (no-)?sources | required-version | offline | (native|system)-(tls|certs)
    | (allow-)?insecure-host | keyring-provider | (https?|no)-proxy | (http|request|lock)-.*(timeout|retries)
    | (no-)?cache(-.*)? | concurrent-.* | link-mode | compile-bytecode(-timeout)? | no-(progress|wrap) | color
    | (system-|managed-|no-managed-)?python | python-(preference|downloads.*|install-.*|.*-dir)
    | system | break-system-packages | (tool|venv|publish|init|install|installer|run|internal)-.*
    | trusted-publishing | check-url | project-environment | frozen | locked | no-sync | no-dev | no-editable
    | managed | package | workspace | dev-dependencies | default-groups | dependency-groups | add-bounds
    | build-backend | (no-)?build-isolation(-package)? | extra-build-.* | config-settings(-package)?
    | build-constraint(-dependencies)? | generate-hashes | emit-.* | no-(header|annotate) | annotation-style
    """,
    re.VERBOSE,
)
# The same, for the keys of a [[tool.uv.index]] table.
_UV_INDEX_FIELDS = {
    "name",
    "url",
    "default",
    "explicit",
    "format",
    "publish-url",
    "authenticate",
    "ignore-error-codes",
    "cache-control",
}
_UV_SECTION_KEYS = {"extra", "group"}  # these limit an entry of [tool.uv.sources] to one list of requirements
_UV_TABLE_IN_PYPROJECT = re.compile(rb"(?m)^[ \t\[]*(?:tool\.)?uv[ \t]*[.\]=]")


@dataclass
class UvSettings:
    """uv's configuration, from its variables and files. In each list, earlier items override later ones."""

    tables: list[Mapping[str, Any]] = field(default_factory=list)
    indexes: list[IndexLocation] = field(default_factory=list)
    find_links: list[IndexLocation] = field(default_factory=list)
    pyproject: Path | None = None  # the file whose [tool.uv.sources] applies
    # The name and place of each setting that is not followed.
    unfollowed: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, project: Path) -> "UvSettings":
        """Read the settings that uv would use in the directory `project`."""
        uv = cls()
        uv._read_variables()
        for file in _uv_config_files(project):
            uv._read_file(file)
        if not uv.is_on("no-sources") and not uv.is_on("no-config"):
            uv.pyproject = project / "pyproject.toml"
        return uv

    def _read_variables(self) -> None:
        """Add the settings in the `UV_*` environment variables."""
        for variable, value in sorted(os.environ.items()):
            key = option_name(variable.removeprefix("UV_"))
            if variable.startswith("UV_") and not _is_understood(key, value):
                self.unfollowed.append(variable)
        for key in _UV_INDEX_KEYS:
            variable = _uv_variable(key)
            separator = "," if key == "find-links" else None
            entries = [entry for entry in os.environ.get(variable, "").split(separator) if entry]
            self._add_sources(key, entries, SourceOrigin(variable, f"take it out of {variable}"), Path())

    def _read_file(self, file: Path) -> None:
        """Add the settings in a uv.toml or a pyproject.toml."""
        top_table = _read_uv_table(file)
        with _reporting_malformed(file):
            for table in (top_table.get("pip", {}), top_table):
                self.tables.append(dict(table))
                self.unfollowed += [f"{key} in {file}" for key in _unfollowed_keys(table)]
                for key in _UV_INDEX_KEYS:
                    if key != "default-index":  # which exists only as a variable
                        self._add_sources(key, table.get(key, []), _uv_file_origin(file), file.parent)

    def _add_sources(self, key: str, entries: Any, origin: SourceOrigin, folder: Path) -> None:
        """Add the sources that one setting names. Of several indexes with the same name, only the first counts."""
        if isinstance(entries, str):
            entries = [entries]
        for entry in entries:
            source = _parse_uv_source(entry, origin, folder)
            if key == "find-links":
                self.find_links.append(source)
            elif not source.name or all(source.name != index.name for index in self.indexes):
                is_default = source.is_default or key in ("default-index", "index-url")
                self.indexes.append(source._replace(is_default=is_default))

    def value(self, key: str) -> object:
        """Return a setting's value from its variable or from the first table that has it, or else None."""
        if from_variable := os.environ.get(_uv_variable(key)):
            return from_variable
        return next((table[key] for table in self.tables if key in table), None)

    def is_on(self, key: str) -> bool:
        """Return whether a boolean setting is true."""
        return str(self.value(key)).lower() in PIP_TRUE_VALUES

    def main_indexes(self) -> list[IndexLocation]:
        """Return a list with uv's default index, or PyPI. The list is empty if the default index is explicit."""
        for index in self.indexes:
            if index.is_default:
                return [] if index.is_explicit else [index]
        return [IndexLocation(DEFAULT_INDEX, SourceOrigin(""))]

    def preferred_indexes(self) -> list[IndexLocation]:
        """Return the indexes that uv searches before its default index."""
        return [index for index in self.indexes if not index.is_default and not index.is_explicit]

    def pinned_indexes(self) -> dict[str, list[IndexLocation]]:
        """Return the indexes that [tool.uv.sources] pins each project to.

        That table, and the indexes defined beside it, apply even if a uv.toml hides the rest of pyproject.toml.
        """
        file = self.pyproject
        if not file:
            return {}
        table = _read_uv_table(file)
        pins: dict[str, list[IndexLocation]] = {}
        with _reporting_malformed(file):
            origin = _uv_file_origin(file)
            in_file = [_parse_uv_source(entry, origin, file.parent) for entry in table.get("index", [])]
            by_name = {index.name: index for index in reversed(self.indexes + in_file)}
            for package, entry in _uv_package_sources(table):
                marker = Marker(entry["marker"]) if "marker" in entry else None
                if "index" not in entry or not _may_hold_on_linux(marker):
                    continue
                if entry["index"] not in by_name:
                    raise SettingsError(
                        f"{file} takes {package} from the index {entry['index']!r}, which is not defined",
                        fix="add it as a [[tool.uv.index]]",
                    )
                index = by_name[entry["index"]]._replace(marker=marker)
                for kind in _UV_SECTION_KEYS & entry.keys():
                    index = index._replace(section=(kind, canonicalize_name(entry[kind])))
                pins.setdefault(canonicalize_name(package), []).append(index)
        return pins


def pins_that_may_hold(
    pins: Mapping[str, list[IndexLocation]], settings: Settings, sections: Collection[tuple[str, str]] | None
) -> tuple[dict[str, list[IndexLocation]], frozenset[str]]:
    """Return uv's pins of projects to indexes that apply to some requested architecture and Python.

    Also return the projects with a pin that may not apply to all of them. `sections` are the selected extras and
    groups, or None if the run selects none and may need any.
    """
    targets = product(requested_arches(settings) or ARCHES, settings.python or [PythonVersion.running()])
    environments = [marker_environment(Platform(arch, python)) for arch, python in targets]
    kept: dict[str, list[IndexLocation]] = {}
    unsure = set()
    for name, indexes in pins.items():
        for index in indexes:
            holds = {not index.marker or index.marker.evaluate(each) for each in environments}
            is_unselected = index.section and sections is not None and index.section not in sections
            if is_unselected or not any(holds):
                continue
            kept.setdefault(name, []).append(index)
            if not all(holds) or (index.section and sections is None):
                unsure.add(name)
    return kept, frozenset(unsure)


def _uv_package_sources(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each entry of uv's `sources` table with its package's name. A package may have several entries."""
    for package, entries in table.get("sources", {}).items():
        if isinstance(entries, list):
            for entry in entries:
                yield package, entry
        else:
            yield package, entries


def _is_understood(key: str, value: object) -> bool:
    """Return whether a uv setting is followed here, is harmless, or is turned off."""
    is_empty = value in ("", [], {})
    is_off = key.startswith("no-") and value in (False, "0", "false")
    return is_empty or is_off or bool(_UV_UNDERSTOOD.fullmatch(key))


def _unfollowed_keys(table: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys in a table of uv's settings that may change what uv installs, and are not followed here."""
    yield from (key for key, value in table.items() if not _is_understood(key, value))
    for index in table.get("index", []):
        if isinstance(index, dict):
            yield from (f"index.{key}" for key in index if key not in _UV_INDEX_FIELDS)
    for package, entry in _uv_package_sources(table):
        if "index" not in entry:
            yield f"sources.{package}"


def _uv_variable(key: str) -> str:
    """Return the name of the environment variable for a uv setting."""
    return "UV_" + re.sub(r"[^A-Z0-9]", "_", key.upper())


def _uv_file_origin(file: Path) -> SourceOrigin:
    """Return the origin of the sources that one of uv's configuration files names."""
    how_to_remove = "take it out of that file"
    if not os.environ.get("UV_CONFIG_FILE"):
        how_to_remove += ", or set UV_NO_CONFIG=1"
    return SourceOrigin(str(file), how_to_remove)


def _parse_uv_source(entry: Any, origin: SourceOrigin, folder: Path) -> IndexLocation:
    """Parse one of uv's sources, which is a table, a URL or `name=URL`, and add the login from uv's variables."""
    if isinstance(entry, str):
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        entry = {"name": named[1], "url": named[2]} if named else {"url": entry}
    url = as_url(entry["url"], folder)
    name = entry.get("name", "")

    username = os.environ.get(_uv_variable(f"index-{name}-username"), "")
    password = os.environ.get(_uv_variable(f"index-{name}-password"), "")
    if name and (username or password) and urls.is_http(url):
        login = f"{quote(username, safe='')}:{quote(password, safe='')}"
        url = urls.without_credentials(url).replace("://", f"://{login}@", 1)

    # uv knows that PyTorch's index answers 403 for a project that it lacks.
    is_pytorch = (urlsplit(url).hostname or "").endswith("pytorch.org")
    default_codes = [403] if is_pytorch else []
    return IndexLocation(
        url=url,
        origin=origin,
        name=name,
        is_default=bool(entry.get("default")),
        is_explicit=bool(entry.get("explicit")),
        is_flat=entry.get("format") == "flat",
        absent_codes=tuple(entry.get("ignore-error-codes", default_codes)),
    )


def _may_hold_on_linux(marker: Marker | None) -> bool:
    """Return whether a marker is true on Linux for at least one supported architecture and Python."""
    platforms = (Platform(arch, PythonVersion(minor)) for arch, minor in product(ARCHES, LOCKED_MINORS))
    return not marker or any(marker.evaluate(marker_environment(platform)) for platform in platforms)


def _uv_config_files(project: Path) -> list[Path]:
    """Return the configuration files that uv would read: the project's, the user's and the system's."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [Path(chosen).absolute()]
    if os.environ.get("UV_NO_CONFIG", "").lower() in PIP_TRUE_VALUES:
        return []
    if os.name == "nt":
        user_folder = os.environ.get("APPDATA", "")
        system_folders = [os.environ.get("PROGRAMDATA", "C:/ProgramData")]
    else:
        user_folder = os.environ.get("XDG_CONFIG_HOME") or str(expand_home("~/.config"))
        system_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
        system_folders.append("/etc")

    project_files = []
    for folder in (project, *project.parents):
        project_files += [folder / "uv.toml", folder / "pyproject.toml"]
    user_files = [Path(user_folder, "uv/uv.toml")]
    system_files = [Path(folder, "uv/uv.toml") for folder in system_folders]
    found = []
    for candidates in (project_files, user_files, system_files):
        if first := next(filter(_has_uv_settings, candidates), None):
            found.append(first)
    return found


def _has_uv_settings(file: Path) -> bool:
    """Return whether the file is a uv.toml that can be read, or a pyproject.toml that mentions uv.

    The file is not parsed, because a pyproject.toml without uv settings does not have to be valid.
    """
    try:
        text = file.read_bytes()
    except OSError:
        return False
    return file.name != "pyproject.toml" or bool(_UV_TABLE_IN_PYPROJECT.search(text))


def _read_uv_table(file: Path) -> Any:
    """Return uv's settings in a file: all of a uv.toml, or the [tool.uv] table of a pyproject.toml."""
    if file.name != "pyproject.toml":
        return read_toml(file)
    if not _has_uv_settings(file):
        return {}
    with _reporting_malformed(file):
        return read_toml(file).get("tool", {}).get("uv", {})


@contextmanager
def _reporting_malformed(file: Path) -> Iterator[None]:
    """Turn the exceptions that malformed uv settings cause into a SettingsError that names the file."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SettingsError(
            f"uv's index settings in {file} are malformed", fix="correct them; each index needs a url"
        ) from None
