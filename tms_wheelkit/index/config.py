"""Work out which indexes and find-links locations to search.

Flags come first, then pip's variables and configuration files, and then uv's.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urljoin

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit import net, urls
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.config_pip import PIP_TRUE_VALUES, pip_number, pip_options, pip_path
from tms_wheelkit.index.config_uv import UvSettings, pins_that_may_hold
from tms_wheelkit.index.location import DEFAULT_INDEX, IndexLocation, SourceOrigin, as_url
from tms_wheelkit.index.model import FileRow, FileRule
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.settings.keys import Settings, only_flags, requested_arches, with_values
from tms_wheelkit.settings.placeholders import PLACEHOLDER, fill_placeholders, placeholder_values

_DEFAULT_TIMEOUT = 20.0
_DEFAULT_RETRIES = 4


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
    # For a pyproject.toml, the extras and groups that are in use, each as (kind, name). uv's pins depend on them.
    sections: set[tuple[str, str]] | None = None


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
    uv = UvSettings()
    if not main and not no_index:
        uv = UvSettings.read((project or Path()).absolute())
    if not links:
        links += uv.find_links
    links += _sources_from_flag("--find-links", settings.find_links)
    links += _sources_from_file(file.find_links)

    if no_index or uv.is_on("no-index"):
        main, extra = [], []
        uv = UvSettings()
    elif not main:
        main = uv.main_indexes()
    preferred = uv.preferred_indexes()
    pins = uv.pinned_indexes()

    all_sources = main + preferred + extra + links
    for pinned_to in pins.values():
        all_sources += pinned_to
    held_pins, unsure_pins = pins_that_may_hold(pins, settings, file.sections)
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
        cert=pip_path(pip, "cert"),
        client_cert=pip_path(pip, "client-cert"),
        trusted_hosts=tuple(host.lower() for host in trusted_hosts),
        timeout=pip_number(pip, "timeout", _DEFAULT_TIMEOUT) or _DEFAULT_TIMEOUT,
        retries=int(pip_number(pip, "retries", _DEFAULT_RETRIES)),
        offline=settings.offline,
    )


def _main_and_extra_indexes(
    settings: Settings, file: RequirementsFileIndexes, pip: Mapping[str, str], pip_origins: Mapping[str, str]
) -> tuple[list[IndexLocation], list[IndexLocation]]:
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
        uv = UvSettings.read(folder)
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
    """Return the values for URL placeholders such as {cuda}, from the settings' first arch, CUDA, Python and torch."""
    arches = requested_arches(settings)
    arch = arches[0] if arches else host_arch()
    cuda = settings.cuda[0] if settings.cuda else DEFAULT_CUDA
    python = settings.python[0] if settings.python else PythonVersion.running()
    torch = settings.torch[0] if settings.torch else None
    return placeholder_values(arch, cuda, python, torch)


def _fill_placeholders(settings: Settings, values: Mapping[str, str]) -> Settings:
    """Return the settings with the placeholders in their index and find-links URLs filled in."""

    def fill(template: str) -> str:
        """Return one URL with its placeholders filled in. Raise SettingsError if one has no value."""
        address = fill_placeholders(template, values)
        if unfilled := PLACEHOLDER.search(address):
            fix = "write it out, or set torch" if unfilled[1] == "torch" else "write it out"
            raise SettingsError(
                f"{unfilled[0]} in {urls.for_display(as_url(address))} has no value here", fix=fix
            )
        return address

    return with_values(
        settings,
        index_url=settings.index_url and fill(settings.index_url),
        extra_index_url=tuple(map(fill, settings.extra_index_url)),
        find_links=tuple(map(fill, settings.find_links)),
    )


def _sources_from_flag(flag: str, values: Sequence[str]) -> list[IndexLocation]:
    """Return the sources that a flag names. Raise SettingsError for a local path that does not exist."""
    how_to_remove = "" if flag == "--index-url" else f"take it out of {flag} or its setting"
    sources = [IndexLocation(as_url(value), SourceOrigin(flag, how_to_remove)) for value in values]
    for source in sources:
        if _is_missing_path(source.url):
            raise SettingsError(
                f"{flag}: {urls.for_display(source.url)} does not exist",
                fix="give a directory, or a full URL",
            )
    return sources


def _sources_from_pip(
    option: str, pip: Mapping[str, str], pip_origins: Mapping[str, str]
) -> list[IndexLocation]:
    """Return the sources that one option of pip's configuration names."""
    if not pip.get(option):
        return []
    if option == "index-url":
        return [IndexLocation(as_url(pip[option]), SourceOrigin(pip_origins[option]))]
    variable = "PIP_" + option.upper().replace("-", "_")
    origin = SourceOrigin(
        pip_origins[option], f'set {variable} to the ones that you want, or to " " for none'
    )
    return [IndexLocation(as_url(value), origin) for value in pip[option].split()]


def _sources_from_file(lines: list[tuple[str, str]]) -> list[IndexLocation]:
    """Return the sources that lines of a requirements file name."""
    return [IndexLocation(as_url(value), SourceOrigin(place, "take that line out")) for value, place in lines]


def _existing_urls(sources: list[IndexLocation]) -> tuple[str, ...]:
    """Return the distinct URLs of the sources, without local paths that do not exist."""
    return tuple(dict.fromkeys(source.url for source in sources if not _is_missing_path(source.url)))


def _is_missing_path(url: str) -> bool:
    """Return whether the URL is that of a local path which does not exist."""
    path = urls.local_path(url)
    try:
        return path is not None and not path.exists()
    except OSError as error:
        raise SettingsError(
            f"cannot look for packages in {path}: {error.strerror}", fix="check the path and its permissions"
        ) from None
