"""Work out which indexes and find-links locations to search.

Flags come first, then pip's variables and configuration files, and then uv's.
"""

import configparser
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit import net, urls
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import expand_home
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import FileRow, FileRule, Platform
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.platforms import ARCHES, LOCKED_MINORS, PythonVersion, host_arch
from tms_wheelkit.settings.keys import Settings, only_flags, requested_arches, with_values
from tms_wheelkit.settings.placeholders import PLACEHOLDER, fill_placeholders, placeholder_values
from tms_wheelkit.settings.sources import read_toml

# Stands for PyPI. Its address comes from distlib, which a run with a warm cache then need not import.
DEFAULT_INDEX = "default"
_PIP_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}
# The values that pip reads as true.
PIP_TRUE_VALUES = ("1", "y", "yes", "t", "true", "on")
_DEFAULT_TIMEOUT = 20.0
_DEFAULT_RETRIES = 4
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


class SourceOrigin(NamedTuple):
    """The setting that names an index or a find-links location, for use in error messages."""

    name: str  # a flag, a variable or a file
    how_to_remove: str = ""  # advice on how to run without that source


@dataclass(frozen=True, kw_only=True)
class IndexSources(net.NetworkOptions):
    """Where to look for packages, and the rules for choosing among them.

    URLs are kept as the user gave them, so they may hold credentials.
    """

    indexes: tuple[str, ...] = field(repr=False)  # the main index first
    find_links: tuple[str, ...] = field(repr=False)
    # From uv. The first of these indexes that has a project hides all other indexes for that project.
    preferred: tuple[str, ...] = field(repr=False, default=())
    # From uv. The only indexes in which each of these projects is looked for.
    pinned: Mapping[str, tuple[str, ...]] = field(repr=False, default_factory=dict, hash=False)
    # The pinned projects whose index depends on an extra, a group or a marker that this run leaves open.
    unsure_pins: frozenset[str] = frozenset()
    flat: frozenset[str] = field(repr=False, default=frozenset())  # indexes that are laid out like find-links
    only_versions: tuple[tuple[str, Version], ...] = ()  # projects of which one version hides all others
    # For each of uv's indexes, the HTTP statuses other than 404 after which uv goes on to the next index.
    absent_codes: Mapping[str, tuple[int, ...]] = field(repr=False, default_factory=dict, hash=False)
    revalidates: bool = False  # even a page that was cached a moment ago is checked with its server
    by_uv: bool = False  # uv's settings name an index
    # A requirements file's rules, by project or for EVERY_PROJECT. Empty unless such a file is being resolved.
    rules: Mapping[str, FileRule] = field(repr=False, default_factory=dict, hash=False)
    # The files of the projects that a lock file or a URL names. These projects are not looked up anywhere.
    explicit_files: Mapping[str, Sequence[FileRow]] = field(repr=False, default_factory=dict, hash=False)
    # The requirement that replaces every package's requirement on a project. None drops the requirement.
    overrides: Mapping[str, Requirement | None] = field(repr=False, default_factory=dict, hash=False)
    # The setting that names each URL.
    origins: Mapping[str, SourceOrigin] = field(repr=False, default_factory=dict, compare=False)


@dataclass
class RequirementsFileIndexes:
    """The index options in a requirements file. Each source is a pair of its URL and its `file:line`."""

    # The last -i, which replaces all earlier indexes.
    main: list[tuple[str, str]] = field(default_factory=list)
    extra: list[tuple[str, str]] = field(default_factory=list)
    find_links: list[tuple[str, str]] = field(default_factory=list)
    no_index: bool = False
    trusted_hosts: list[str] = field(default_factory=list)


class _Source(NamedTuple):
    """One index or find-links location. The fields after `origin` are set only by uv's settings."""

    url: str
    origin: SourceOrigin
    name: str = ""
    is_default: bool = False  # it replaces PyPI
    is_explicit: bool = False  # it is searched only for the projects that are pinned to it
    is_flat: bool = False
    absent_codes: tuple[int, ...] = ()
    marker: Marker | None = None  # where a pin to it holds
    section: tuple[str, str] | None = None  # the ("extra", name) or ("group", name) that a pin to it is for


def index_address(index: str) -> str:
    """Return an index's URL, with PyPI's address in place of DEFAULT_INDEX."""
    if index != DEFAULT_INDEX:
        return index
    # Imported here because it is slow to import, and a run with a warm cache never needs it.
    import distlib.index  # type: ignore[import-untyped]

    return urljoin(str(distlib.index.DEFAULT_INDEX), "/simple/")


def has_placeholders(settings: Settings) -> bool:
    """Return whether an index or find-links URL in the settings has a placeholder, such as `{cuda}`."""
    addresses = (settings.index_url or "", *settings.extra_index_url, *settings.find_links)
    return any(PLACEHOLDER.search(address) for address in addresses)


def read_sources(
    settings: Settings,
    project: Path | None = None,
    target: Mapping[str, str] | None = None,
    file_indexes: RequirementsFileIndexes | None = None,
) -> IndexSources:
    """Combine the settings, a requirements file's options, and pip's and uv's configuration into `IndexSources`.

    Placeholders in URLs take their values from `target`, or else from the first target that the settings name.
    uv's files are looked for from `project`, or else from the working directory.
    """
    if has_placeholders(settings):
        settings = _fill_placeholders(settings, {**_first_target(settings), **(target or {})})
    file = file_indexes or RequirementsFileIndexes()
    pip, pip_origins = pip_options()
    main, extra = _main_and_extra_indexes(settings, file, pip, pip_origins)
    links = _sources_from_pip("find-links", pip, pip_origins)
    no_index = settings.no_index or file.no_index or pip.get("no-index", "").lower() in PIP_TRUE_VALUES

    # uv's settings count only if nothing else has decided on the main index.
    uv = _UvSettings()
    if not main and not no_index:
        uv = _UvSettings.read((project or Path()).absolute())
    if not links:
        links += uv.find_links
    links += _sources_from_flag("--find-links", settings.find_links)
    links += _sources_from_file(file.find_links)

    if no_index or uv.is_on("no-index"):
        main, extra = [], []
        uv = _UvSettings()
    elif not main:
        main = uv.main_indexes()
    preferred = uv.preferred_indexes()
    pins = uv.pinned_indexes()

    all_sources = main + preferred + extra + links
    for pinned_to in pins.values():
        all_sources += pinned_to
    # Only -r with a pyproject.toml selects among its extras and groups.
    sections = None
    if pins and project and file_indexes:
        sections = _selected_sections(project / "pyproject.toml", settings)
    held_pins, unsure_pins = _pins_that_may_hold(pins, settings, sections)
    if str(uv.value("index-strategy")).startswith("unsafe-"):
        # Under these strategies no index hides another.
        extra = preferred + extra
        preferred = []
    flat_indexes = [index for index in main + extra if index.is_flat]
    trusted_hosts = pip.get("trusted-host", "").split() + file.trusted_hosts
    return IndexSources(
        indexes=_existing_urls([index for index in main + preferred + extra if not index.is_flat]),
        find_links=_existing_urls(links + flat_indexes),
        preferred=_existing_urls(preferred),
        pinned={name: _existing_urls(indexes) for name, indexes in held_pins.items()},
        unsure_pins=unsure_pins,
        flat=frozenset(source.url for source in all_sources if source.is_flat),
        absent_codes={index.url: index.absent_codes for index in preferred},
        revalidates=bool(settings.baseline or settings.skip_published),
        by_uv=bool(uv.indexes or pins),
        # Reversed, so that the first setting to name a URL wins.
        origins={
            source.url: source.origin for source in reversed(all_sources) if source.url != DEFAULT_INDEX
        },
        proxy=pip.get("proxy") or None,
        cert=_pip_path(pip, "cert"),
        client_cert=_pip_path(pip, "client-cert"),
        trusted_hosts=tuple(host.lower() for host in trusted_hosts),
        timeout=_pip_number(pip, "timeout", _DEFAULT_TIMEOUT) or _DEFAULT_TIMEOUT,
        retries=int(_pip_number(pip, "retries", _DEFAULT_RETRIES)),
        offline=settings.offline,
    )


def _selected_sections(pyproject: Path, settings: Settings) -> set[tuple[str, str]]:
    """Return the extras and groups that the settings name, and the project's extras that those require."""
    document = read_toml(pyproject)
    project = document.get("project", {})
    tables = {
        "extra": project.get("optional-dependencies", {}),
        "group": document.get("dependency-groups", {}),
    }
    lists = {(kind, canonicalize_name(name)): table[name] for kind, table in tables.items() for name in table}
    selected = [("extra", canonicalize_name(name)) for name in settings.extra]
    selected += [("group", canonicalize_name(name)) for name in settings.group]
    for section in selected:  # the list grows during the loop
        for requirement in filter(None, map(parse_requirement, map(str, lists.get(section, ())))):
            if canonicalize_name(requirement.name) == canonicalize_name(project.get("name", "")):
                selected += {("extra", canonicalize_name(name)) for name in requirement.extras} - {*selected}
    return set(selected)


def _pins_that_may_hold(
    pins: Mapping[str, list[_Source]], settings: Settings, sections: Collection[tuple[str, str]] | None
) -> tuple[dict[str, list[_Source]], frozenset[str]]:
    """Return the pins that hold for any target, and the projects with a pin that may not hold for all.

    `sections` are the selected extras and groups, or None if the run selects none and may need any.
    """
    targets = product(requested_arches(settings) or ARCHES, settings.python or [PythonVersion.running()])
    environments = [marker_environment(Platform(arch, python)) for arch, python in targets]
    kept: dict[str, list[_Source]] = {}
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


def _main_and_extra_indexes(
    settings: Settings, file: RequirementsFileIndexes, pip: Mapping[str, str], pip_origins: Mapping[str, str]
) -> tuple[list[_Source], list[_Source]]:
    """Return the main index, if one is named, and the extra indexes. uv's settings play no part."""
    if settings.index_url:
        main = _sources_from_flag("--index-url", [settings.index_url])
    else:
        main = _sources_from_pip("index-url", pip, pip_origins)
    # As in pip, flags add to the configured list.
    extra = _sources_from_pip("extra-index-url", pip, pip_origins)
    extra += _sources_from_flag("--extra-index-url", settings.extra_index_url)
    if file.main:
        extra = []
        # --index-url on the command line wins over the file's, so that the user can name a mirror.
        if not only_flags(settings).index_url:
            main = _sources_from_file(file.main)
    return main, extra + _sources_from_file(file.extra)


def unfollowed_uv_settings(
    sources: IndexSources, project: Path | None, followed: Collection[str]
) -> list[str]:
    """Describe each uv setting that may change what uv installs, but that `sources` does not follow.

    `followed` lists the keys in the project's pyproject.toml that the caller follows itself.
    """
    folder = (project or Path()).absolute()
    try:
        uv = _UvSettings.read(folder)
        pins = uv.pinned_indexes()
    except SettingsError as error:
        return [f"uv's configuration ({error.message})"]

    uv_sources = uv.preferred_indexes() + uv.find_links
    for pinned_to in pins.values():
        uv_sources += pinned_to
    unfollowed = list(uv.unfollowed)
    for source in uv_sources:
        if source.url not in sources.origins:
            unfollowed.append(f"{urls.for_display(source.url)} of {source.origin.name}")
    unfollowed += [
        f"the condition on {name}'s index in [tool.uv.sources]" for name in sorted(sources.unsure_pins)
    ]
    if uv.value("index-strategy") == "unsafe-first-match":
        unfollowed.append("uv's index-strategy unsafe-first-match")
    if uv.is_on("no-index") and sources.indexes:
        unfollowed.append("uv's no-index")
    followed_by_caller = {f"{key} in {folder / 'pyproject.toml'}" for key in followed}
    return [setting for setting in dict.fromkeys(unfollowed) if setting not in followed_by_caller]


def _first_target(settings: Settings) -> dict[str, str]:
    """Return the values of the placeholders for the first target that the settings name."""
    arches = requested_arches(settings)
    arch = arches[0] if arches else host_arch()
    cuda = settings.cuda[0] if settings.cuda else DEFAULT_CUDA
    python = settings.python[0] if settings.python else PythonVersion.running()
    torch = settings.torch[0] if settings.torch else None
    return placeholder_values(arch, cuda, python, torch)


def _fill_placeholders(settings: Settings, values: Mapping[str, str]) -> Settings:
    """Return the settings with the placeholders in their index and find-links URLs filled in."""

    def fill(template: str) -> str:
        address = fill_placeholders(template, values)
        if unfilled := PLACEHOLDER.search(address):
            fix = "write it out, or set torch" if unfilled[1] == "torch" else "write it out"
            raise SettingsError(
                f"{unfilled[0]} in {urls.for_display(_as_url(address))} has no value here", fix=fix
            )
        return address

    return with_values(
        settings,
        index_url=settings.index_url and fill(settings.index_url),
        extra_index_url=tuple(map(fill, settings.extra_index_url)),
        find_links=tuple(map(fill, settings.find_links)),
    )


def _sources_from_flag(flag: str, values: Sequence[str]) -> list[_Source]:
    """Return the sources that a flag names. Raise SettingsError for a local path that does not exist."""
    how_to_remove = "" if flag == "--index-url" else f"take it out of {flag} or its setting"
    sources = [_Source(_as_url(value), SourceOrigin(flag, how_to_remove)) for value in values]
    for source in sources:
        if _is_missing_path(source.url):
            raise SettingsError(
                f"{flag}: {urls.for_display(source.url)} does not exist",
                fix="give a directory, or a full URL",
            )
    return sources


def _sources_from_pip(option: str, pip: Mapping[str, str], pip_origins: Mapping[str, str]) -> list[_Source]:
    """Return the sources that one option of pip's configuration names."""
    if not pip.get(option):
        return []
    if option == "index-url":
        return [_Source(_as_url(pip[option]), SourceOrigin(pip_origins[option]))]
    variable = "PIP_" + option.upper().replace("-", "_")
    origin = SourceOrigin(
        pip_origins[option], f'set {variable} to the ones that you want, or to " " for none'
    )
    return [_Source(_as_url(value), origin) for value in pip[option].split()]


def _sources_from_file(lines: list[tuple[str, str]]) -> list[_Source]:
    """Return the sources that lines of a requirements file name."""
    return [_Source(_as_url(value), SourceOrigin(place, "take that line out")) for value, place in lines]


def _existing_urls(sources: list[_Source]) -> tuple[str, ...]:
    """Return the distinct URLs of the sources, without local paths that do not exist."""
    return tuple(dict.fromkeys(source.url for source in sources if not _is_missing_path(source.url)))


def _as_url(text: str, folder: Path = Path()) -> str:
    """Return a URL for a location that is either a URL or a path relative to `folder`, and remember its secrets."""
    text = text.strip()
    if "://" not in text and not text.startswith("file:"):
        path = folder / expand_home(text)
        if "@" in text and not os.path.exists(path):  # noqa: PTH110 (Path.exists may raise)
            raise SettingsError(
                "an index location is neither a directory nor a URL", fix="start it with https://"
            )
        return path.absolute().as_uri()
    with suppress(ValueError):
        if urls.is_http(text):
            urls.remember_secrets_in(text)
            urls.remember_tokens_in_path(text)
            return text
        if urls.local_path(text):
            return text
    # Leave the URL out of the message. If it cannot be parsed, a password in it cannot be found and hidden.
    raise SettingsError(
        "an index or find-links URL is malformed",
        fix="use https://, http:// or file://, and percent-encode / # ? and @ in a password",
    )


def _is_missing_path(url: str) -> bool:
    """Return whether the URL is that of a local path which does not exist."""
    path = urls.local_path(url)
    try:
        return path is not None and not path.exists()
    except OSError as error:
        raise SettingsError(
            f"cannot look for packages in {path}: {error.strerror}", fix="check the path and its permissions"
        ) from None


def _pip_path(pip: Mapping[str, str], option: str) -> str | None:
    """Return the path that a pip option holds, with `~` expanded, or None if the option is not set."""
    path = pip.get(option)
    return str(expand_home(path)) if path else None


def _pip_number(pip: Mapping[str, str], option: str, default: float) -> float:
    """Return the number that a pip option holds. Raise SettingsError if it is not a reasonable number."""
    with suppress(ValueError):
        value = float(pip.get(option) or default)
        if 0 <= value < 1e6:
            return value
    raise SettingsError(f"pip's {option} setting is {pip[option]!r}", fix="set it to a number")


def pip_options() -> tuple[dict[str, str], dict[str, str]]:
    """Read pip's configuration. Return each option's value, and the file or variable that sets each option."""
    sections: dict[str, list[tuple[str, str, str]]] = {"global": [], "install": []}
    for path in _pip_config_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's own message quotes the line, which may hold a password.
            raise SettingsError(f"pip's configuration {path} cannot be parsed", fix="correct it") from None
        for section in sections:
            if parser.has_section(section):
                sections[section] += [(name, value, str(path)) for name, value in parser.items(section)]
    variables = [
        (name.removeprefix("PIP_"), value, name)
        for name, value in os.environ.items()
        if name.startswith("PIP_")
    ]

    values = {}
    origins = {}
    for name, value, origin in sections["global"] + sections["install"] + variables:
        if "\0" in value:
            raise SettingsError(
                f"pip's configuration {origin} holds a null character", fix="save it as UTF-8"
            )
        # As in pip, an empty value is ignored, but a value of only spaces empties a list.
        if value:
            values[_option_name(name)] = value.strip()
            origins[_option_name(name)] = origin
    return values, origins


def _option_name(name: str) -> str:
    """Normalize an option's name, so that `INDEX_URL` and `--index-url` both become `index-url`."""
    normalized = name.lower().replace("_", "-").removeprefix("--")
    return _PIP_ALIASES.get(normalized, normalized)


def _pip_config_files() -> list[Path]:
    """Return the paths of pip's configuration files. Later files override earlier ones."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system_folders, user_folders = _pip_config_folders()
    if chosen and Path(chosen).exists():
        user_folders = []
    file_name = "pip.ini" if os.name == "nt" else "pip.conf"
    files = [folder / file_name for folder in (*system_folders, *user_folders, Path(sys.prefix))]
    if chosen:
        files.append(Path(chosen))
    return files


def _pip_config_folders() -> tuple[list[Path], list[Path]]:
    """Return the system's and the user's directories for pip's configuration."""
    home = expand_home("~")
    if os.name == "nt":
        shared = Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"))
        return [shared / "pip"], [home / "pip", Path(os.environ.get("APPDATA", home)) / "pip"]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config") / "pip"
    if sys.platform == "darwin":
        support = Path("Library/Application Support/pip")
        if (home / support).is_dir():
            user = home / support
        return [Path("/") / support], [home / ".pip", user]
    xdg_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system = [Path(folder) / "pip" for folder in xdg_folders]
    return [*system, Path("/etc")], [home / ".pip", user]


@dataclass
class _UvSettings:
    """uv's configuration, from its variables and files. In each list, earlier items override later ones."""

    tables: list[Mapping[str, Any]] = field(default_factory=list)
    indexes: list[_Source] = field(default_factory=list)
    find_links: list[_Source] = field(default_factory=list)
    pyproject: Path | None = None  # the file whose [tool.uv.sources] applies
    # The name and place of each setting that is not followed.
    unfollowed: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, project: Path) -> "_UvSettings":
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
            key = _option_name(variable.removeprefix("UV_"))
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

    def main_indexes(self) -> list[_Source]:
        """Return a list with uv's default index, or PyPI. The list is empty if the default index is explicit."""
        for index in self.indexes:
            if index.is_default:
                return [] if index.is_explicit else [index]
        return [_Source(DEFAULT_INDEX, SourceOrigin(""))]

    def preferred_indexes(self) -> list[_Source]:
        """Return the indexes that uv searches before its default index."""
        return [index for index in self.indexes if not index.is_default and not index.is_explicit]

    def pinned_indexes(self) -> dict[str, list[_Source]]:
        """Return the indexes that [tool.uv.sources] pins each project to.

        That table, and the indexes defined beside it, apply even if a uv.toml hides the rest of pyproject.toml.
        """
        file = self.pyproject
        if not file:
            return {}
        table = _read_uv_table(file)
        pins: dict[str, list[_Source]] = {}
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


def _parse_uv_source(entry: Any, origin: SourceOrigin, folder: Path) -> _Source:
    """Parse one of uv's sources, which is a table, a URL or `name=URL`, and add the login from uv's variables."""
    if isinstance(entry, str):
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        entry = {"name": named[1], "url": named[2]} if named else {"url": entry}
    url = _as_url(entry["url"], folder)
    name = entry.get("name", "")

    username = os.environ.get(_uv_variable(f"index-{name}-username"), "")
    password = os.environ.get(_uv_variable(f"index-{name}-password"), "")
    if name and (username or password) and urls.is_http(url):
        login = f"{quote(username, safe='')}:{quote(password, safe='')}"
        url = urls.without_credentials(url).replace("://", f"://{login}@", 1)

    # uv knows that PyTorch's index answers 403 for a project that it lacks.
    is_pytorch = (urlsplit(url).hostname or "").endswith("pytorch.org")
    default_codes = [403] if is_pytorch else []
    return _Source(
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
