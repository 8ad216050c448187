"""What one run shares: its lock on the cache, its HTTP client and its view of the indexes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit import cache, net
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.config import IndexSources, RequirementsFileIndexes, has_placeholders, read_sources
from tms_wheelkit.index.model import FileRow, FileRule
from tms_wheelkit.index.store import Memo
from tms_wheelkit.settings.keys import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Session:
    """The HTTP client and the indexes of one run. Its methods return copies that see the indexes differently."""

    index: Index
    http: net.HttpClient
    _known: Memo  # what servers have said, and what has been set up, in this run
    _settings: Settings
    _project: Path | None
    _file_indexes: RequirementsFileIndexes | None

    @property
    def depends_on_target(self) -> bool:
        """Whether an index's address has a placeholder, so that the indexes differ between targets."""
        return has_placeholders(self._settings)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value once in a run, and remember it under `key`.

        The value must not depend on the indexes, which differ between the sessions of a run.
        """
        return self._known(key, compute)

    def for_target(self, values: Mapping[str, str]) -> "Session":
        """Return a session with these values for the placeholders in the indexes' addresses.

        The settings are read again, so only the effects of `with_only_version` and `with_files` carry over. Call the
        other `with_` methods afterwards.
        """
        if not self.depends_on_target:
            return self
        sources = read_sources(self._settings, self._project, values, self._file_indexes)
        sources = replace(
            sources,
            only_versions=self.index.sources.only_versions,
            explicit_files=self.index.sources.explicit_files,
        )
        return self.index.once(("target", sources), lambda: self._with_sources(sources))

    def with_links(self, folders: Sequence[Path]) -> "Session":
        """Return a session that also searches these folders as find-links locations, as they are now."""
        if not folders:
            return self
        links = list(self.index.sources.find_links)
        links += [folder.absolute().as_uri() for folder in folders]
        return self._with_sources(replace(self.index.sources, find_links=tuple(dict.fromkeys(links))))

    def with_one_index(self, url: str) -> "Session":
        """Return a session that searches only this index. A local directory may also hold wheels itself."""
        links = (url,) if url.startswith("file:") else ()
        alone = replace(self.index.sources, indexes=(url,), find_links=links, preferred=(), pinned={})
        return self._with_sources(alone)

    def with_only_version(self, name: str, version: Version) -> "Session":
        """Return a session that hides a project's other versions, if the project has this version."""
        sources = replace(
            self.index.sources, only_versions=(*self.index.sources.only_versions, (name, version))
        )
        return self.index.once(("only", sources), lambda: self._with_sources(sources))

    def with_files(self, files: Mapping[str, Sequence[FileRow]]) -> "Session":
        """Return a session in which these projects have these files and no others."""
        if not files:
            return self
        given = {**self.index.sources.explicit_files, **files}
        return self._with_sources(replace(self.index.sources, explicit_files=given))

    def with_overrides(self, overrides: Mapping[str, Requirement | None]) -> "Session":
        """Return a session in which these requirements replace what packages require of their projects."""
        if not overrides:
            return self
        return self._with_sources(replace(self.index.sources, overrides=overrides))

    def with_rules(self, rules: Mapping[str, FileRule]) -> "Session":
        """Return a session that chooses files as pip does for a requirements file with these rules."""
        return self._with_sources(replace(self.index.sources, rules=rules))

    def cached_only(self) -> "Session":
        """Return an offline session, to continue with what is cached after the network has failed."""
        # The memo is copied, so that stale or missing pages do not count as answers in the rest of the run.
        offline = replace(self, http=self.http.cached_only(), _known=self._known.copy())
        return offline._with_sources(replace(self.index.sources, offline=True))

    def _with_sources(self, sources: IndexSources) -> "Session":
        """Return a copy of this session whose index client searches these sources."""
        return replace(self, index=Index(sources, self.http, self._known))


@contextmanager
def open_session(
    settings: Settings, project: Path | None = None, file_indexes: RequirementsFileIndexes | None = None
) -> Iterator[Session]:
    """Open the session of a run. Each command opens one, and passes it down.

    The search for uv's configuration starts at `project`, or else at the working directory.
    """
    sources = read_sources(settings, project, file_indexes=file_indexes)
    known = Memo()
    with cache.in_use(), closing(net.HttpClient(sources)) as http:
        yield Session(
            index=Index(sources, http, known),
            http=http,
            _known=known,
            _settings=settings,
            _project=project,
            _file_indexes=file_indexes,
        )
