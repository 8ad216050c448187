"""Search for package versions that fit together, with resolvelib, the library that pip uses.

`search` makes one attempt, and returns either a solution or the first conflict. `resolve.py` calls it until it
has a solution, and explains the requirements that had to be left out.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import resolvelib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import Version
from resolvelib.resolvers import Criterion, Resolution
from resolvelib.structs import RequirementInformation

from tms_wheelkit.index import contents, selection
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import ListedMetadata
from tms_wheelkit.index.model import IndexFile, Platform, TriedFile
from tms_wheelkit.net import NotCached, UnusableFile

_NO_METADATA = ListedMetadata(requires=[], requires_python=None, summary="")
# Both limits count the versions that were tried beyond the first of each package. Each costs a request.
MOST_VERSIONS_TRIED = 200  # then the search gives up
_VERSIONS_TRIED_IN_PIPS_ORDER = 20  # then the search may change the order
_MAX_ROUNDS = 5000


class CandidateFinder:
    """Finds the files that can satisfy a requirement on one platform, and reads their own requirements."""

    def __init__(self, index: Index, platform: Platform, oldest_first: Collection[NormalizedName]) -> None:
        """For the projects in `oldest_first`, older versions are preferred to newer ones."""
        self.index = index
        self.platform = platform
        # By file name, why pip would drop a file after reading its METADATA.
        self.refused: dict[str, str] = {}
        self._oldest_first = oldest_first
        # Keyed by file name and extra, and shared by all searches on this index and platform.
        self._requirements: dict[tuple[str, str], list[Requirement]] = index.once(platform, dict)
        self._prefetched: set[int] = set()  # the id() of each requirement, because hashing a marker is slow

    def files(self, name: NormalizedName, specifier: SpecifierSet) -> Iterator[IndexFile]:
        """Iterate over the best file of each version that the specifier allows, in the order to try them."""
        choices = selection.candidate_files(self.index.listing(name), specifier, self.platform)
        files = (file for file in choices if file.filename not in self.refused)
        if name in self._oldest_first:
            return iter(sorted(files, key=_oldest_real_wheel_first))
        return files

    def best(self, requirement: Requirement) -> IndexFile | None:
        """Return the file that would be tried first for a requirement, or None if no file fits."""
        return next(self.files(canonicalize_name(requirement.name), requirement.specifier), None)

    def can_look_up(self, requirement: Requirement) -> bool:
        """Return False for a URL and, when offline, for a project that is not cached.

        Such a requirement is reported as unknown, and never as unavailable.
        """
        if requirement.url:
            return False
        return self.index.listing(requirement.name).complete or self.best(requirement) is not None

    def requirements(self, file: IndexFile, extra: str = "") -> list[Requirement]:
        """Return the file's requirements that apply on the platform, including those that `extra` adds."""
        key = (file.filename, extra)
        if key not in self._requirements:
            extras = [extra] if extra else []
            found = []
            for line in self._metadata(file).requires:
                stated = contents.parse_requirement(line)
                if not stated or not selection.marker_applies(stated, self.platform, extras):
                    continue
                requirement = self.index.sources.overrides.get(canonicalize_name(stated.name), stated)
                if requirement:
                    found.append(requirement)
            self._requirements[key] = found
        return self._requirements[key]

    def check_metadata(self, file: IndexFile) -> bool:
        """Return whether pip would accept the file's METADATA. A file that fails is not offered again."""
        metadata = self._metadata(file)
        python = self.platform.python
        if not selection.allows_python(metadata.requires_python, python):
            self.refused[file.filename] = f"it requires Python {metadata.requires_python}, not {python}"
        # An invalid requirement matters only for a requirements file, which pip installs. Builds and loads are
        # installed by uv, which accepts such a line.
        if self.index.sources.rules:
            for line in metadata.requires:
                if not contents.parse_requirement(line):
                    reason = f"pip refuses {file.version}, which has the invalid requirement `{line}`"
                    self.refused[file.filename] = reason
        return file.filename not in self.refused

    def prefetch(self, requirements: Iterable[Requirement]) -> None:
        """Start to fetch in parallel what the search would otherwise fetch one by one."""
        for requirement in requirements:
            if id(requirement) in self._prefetched or requirement.url:
                continue
            self._prefetched.add(id(requirement))
            if not self.index.is_cached(requirement.name):
                self.index.prefetch(partial(self._fetch_best_wheel, requirement))

    def _fetch_best_wheel(self, requirement: Requirement) -> None:
        """Fetch the metadata and layout of a requirement's best wheel, and prefetch that wheel's requirements."""
        file = self.best(requirement)
        if file and file.is_wheel:
            for extra in ("", *map(canonicalize_name, requirement.extras)):
                self.prefetch(self.requirements(file, extra))
            self.index.layout(file)

    def _metadata(self, file: IndexFile) -> ListedMetadata:
        """Return a file's metadata, or empty metadata for an sdist or a wheel that cannot be read.

        The search goes no deeper than such a file. If the file is chosen, `resolve.py` reports it.
        """
        if file.is_wheel:
            with suppress(NotCached, UnusableFile):
                return self.index.metadata(file)
        return _NO_METADATA


def _oldest_real_wheel_first(file: IndexFile) -> tuple[bool, bool, Version]:
    """Return a sort key for old versions first, but with sdists and 0.0.x wheels last, which show no libraries."""
    is_likely_placeholder = file.version.release[:2] == (0, 0)
    return not file.is_wheel, is_likely_placeholder, file.version


class DependencyEdge(NamedTuple):
    """A requirement, and the package that has it."""

    parent: NormalizedName | None  # None for a top-level requirement
    requirement: Requirement

    @property
    def name(self) -> NormalizedName:
        """The name of the required package."""
        return canonicalize_name(self.requirement.name)


class PackageKey(NamedTuple):
    """What the search chooses a version for: a package, or one of its extras.

    An extra is treated as a package that requires the base package at the same version.
    """

    name: NormalizedName
    extra: str  # empty for the base package


class VersionRequest(NamedTuple):
    """The versions that are allowed for a package or one of its extras. resolvelib calls this a requirement."""

    key: PackageKey
    specifier: SpecifierSet
    edge: DependencyEdge | None  # None for the request that ties an extra to its base package


class VersionCandidate(NamedTuple):
    """A file that may be chosen for a package or one of its extras. resolvelib calls this a candidate."""

    key: PackageKey
    file: IndexFile


# Returns a new iterator over the candidates for one key, with the best first.
Matches = Callable[[], Iterator[VersionCandidate]]
# A request (`.requirement`), and the candidate that makes it (`.parent`).
RequestInfo = RequirementInformation[VersionRequest, VersionCandidate]
# The key with the lowest priority value is decided first.
Priority = tuple[bool, bool, int, bool, PackageKey]


class Solution(NamedTuple):
    """The result of a search that succeeded."""

    files: dict[NormalizedName, IndexFile]
    edges: list[DependencyEdge]  # every requirement that applies, including those that were set aside
    tried: list[TriedFile]


class VersionConflict(NamedTuple):
    """The result of a search that failed: the first requirements on one package that could not all be met.

    The first conflict is the one to report, because it is among the most preferred versions.
    """

    edges: list[DependencyEdge]
    gave_up: bool = False  # the search reached its limit, so a solution may exist


class _RestartSearch(Exception):
    """Raised when the search has learned something that changes which versions to try first."""


def search(
    finder: CandidateFinder, roots: Sequence[DependencyEdge], set_aside: Collection[DependencyEdge]
) -> Solution | VersionConflict:
    """Search for versions that satisfy the top-level requirements `roots`, ignoring the edges in `set_aside`."""
    provider = _Provider(finder, roots, set_aside)
    # As in pip, extras come last, so that all limits on their base package are known by then.
    requests = sorted(provider.requests_for(roots), key=lambda request: bool(request.key.extra))
    while True:
        recorder = _ConflictRecorder(provider)
        provider.tried.clear()
        try:
            if result := _ForwardSearch(provider, recorder, roots).run(requests):
                return result
            provider.tried.clear()
            # resolvelib.Resolver is not used, because its last step recurses without end on some cycles.
            state = Resolution(provider, recorder).resolve(requests, _MAX_ROUNDS + len(roots))
        except _RestartSearch:
            continue
        except resolvelib.ResolutionImpossible as error:
            return VersionConflict(recorder.first_conflict or _conflicting_edges(error.causes))
        except resolvelib.ResolutionTooDeep:
            return VersionConflict(recorder.first_conflict or recorder.first_rejection, gave_up=True)
        return _make_solution(provider, roots, state.mapping)


class _ForwardSearch:
    """A fast path that takes the same steps as resolvelib, up to the point where resolvelib would backtrack.

    It takes linear time, while resolvelib looks at every package again after each choice.
    """

    def __init__(
        self, provider: "_Provider", recorder: "_ConflictRecorder", roots: Sequence[DependencyEdge]
    ) -> None:
        self._provider = provider
        self._recorder = recorder
        self._roots = roots
        # Grouped by specifier: even if a thousand packages require one package, they use only a few specifiers.
        self._requests: defaultdict[PackageKey, dict[SpecifierSet, list[RequestInfo]]] = defaultdict(dict)
        self._matches: dict[PackageKey, Matches] = {}
        self._chosen: dict[PackageKey, VersionCandidate] = {}
        self._queue: list[tuple[Priority, PackageKey]] = []

    def run(self, top_level: Sequence[VersionRequest]) -> Solution | VersionConflict | None:
        """Return the result of the search, or None if it takes backtracking to find out."""
        if conflict := self._try_add(top_level, parent=None):
            return conflict
        decisions: list[Matches] = []
        while self._queue:
            priority, key = heapq.heappop(self._queue)
            is_done_or_outdated = self._is_satisfied(key) or priority != self._priority(key)
            if is_done_or_outdated:
                continue
            decisions.append(self._matches[key])
            conflict = self._choose(key)
            if len(decisions) > _MAX_ROUNDS + len(self._roots):
                return None  # choices on a cycle can keep replacing each other for ever
            if conflict:
                can_backtrack = any(_has_second_candidate(matches) for matches in decisions)
                return None if can_backtrack else conflict
        return _make_solution(self._provider, self._roots, self._chosen)

    def _choose(self, key: PackageKey) -> VersionConflict | None:
        """Choose a package's first version whose requirements can be met. If none can, return the last conflict."""
        conflict = None
        for candidate in self._matches[key]():
            conflict = self._try_add(self._provider.get_dependencies(candidate), parent=candidate)
            if not conflict:
                break
            if not self._recorder.first_rejection:
                self._recorder.first_rejection = conflict.edges
        return conflict

    def _try_add(
        self, requests: Sequence[VersionRequest], parent: VersionCandidate | None
    ) -> VersionConflict | None:
        """Choose `parent` and add its requests. If a request leaves its package no version, return that conflict."""
        added: defaultdict[PackageKey, list[RequestInfo]] = defaultdict(list)
        new_matches: dict[PackageKey, Matches] = {}
        for request in requests:
            key = request.key
            added[key].append(RequirementInformation(request, parent))
            new_matches[key] = self._find_matches(key, added)
            if not next(new_matches[key](), None):
                earlier = chain.from_iterable(self._requests[key].values())
                return VersionConflict(_conflicting_edges([*earlier, *added[key]]))

        satisfied_before = [key for key in new_matches if self._is_satisfied(key)]
        self._matches |= new_matches
        if parent:
            self._chosen[parent.key] = parent
        for info in chain.from_iterable(added.values()):
            request = info.requirement
            self._requests[request.key].setdefault(request.specifier, []).append(info)
        for key in new_matches:
            self._enqueue(key)
        no_longer_satisfied = [key for key in satisfied_before if not self._is_satisfied(key)]
        for key in no_longer_satisfied:
            self._remove_requests_of(self._chosen[key])
        return None

    def _find_matches(self, key: PackageKey, added: Mapping[PackageKey, list[RequestInfo]]) -> Matches:
        """Return the candidates for a package or extra that meet both the earlier requirements and the `added` ones."""
        requests = {}
        for related in (key, PackageKey(key.name, "")):
            infos = self._distinct_requests(related) + added.get(related, [])
            requests[related] = (info.requirement for info in infos)
        return self._provider.find_matches(key, requests, incompatibilities={key: iter(())})

    def _remove_requests_of(self, candidate: VersionCandidate) -> None:
        """Remove the requests that a candidate made, because it is about to be replaced."""
        for request in self._provider.get_dependencies(candidate):
            infos = self._requests[request.key].get(request.specifier, [])
            infos[:] = [info for info in infos if info.parent != candidate]
            self._enqueue(request.key)

    def _distinct_requests(self, key: PackageKey) -> list[RequestInfo]:
        """Return the requirements on a package or extra, keeping one for each distinct specifier."""
        return [infos[0] for infos in self._requests[key].values() if infos]

    def _is_satisfied(self, key: PackageKey) -> bool:
        """Return whether a version has been chosen for a package or extra, and meets all requirements on it."""
        if key not in self._chosen:
            return False
        chosen = self._chosen[key]
        return all(
            self._provider.is_satisfied_by(info.requirement, chosen) for info in self._distinct_requests(key)
        )

    def _priority(self, key: PackageKey) -> Priority:
        """Return the sort key that says how soon to choose a package's version, given the requirements so far."""
        return self._provider.priority(key, self._distinct_requests(key))

    def _enqueue(self, key: PackageKey) -> None:
        """Queue a package or extra to have its version chosen, at its current priority."""
        heapq.heappush(self._queue, (self._priority(key), key))


def _has_second_candidate(matches: Matches) -> bool:
    """Return whether there is more than one candidate to choose from."""
    return len(list(islice(matches(), 2))) == 2


def _make_solution(
    provider: "_Provider", roots: Sequence[DependencyEdge], chosen: Mapping[PackageKey, VersionCandidate]
) -> Solution:
    """Return the choices that the top-level requirements lead to, without those that only a dropped version needed."""
    edges = list(roots)
    reached: dict[PackageKey, VersionCandidate] = {}
    for edge in edges:  # the list grows during the loop
        for request in provider.requests_for([edge]):
            if request.key not in reached:
                reached[request.key] = chosen[request.key]
                edges += provider.edges_from(chosen[request.key])
    files = {key.name: candidate.file for key, candidate in sorted(reached.items()) if not key.extra}
    return Solution(files, edges, list(provider.tried.values()))


def _conflicting_edges(causes: Iterable[RequestInfo]) -> list[DependencyEdge]:
    """Return the edges to report for a conflict: those on the first package in `causes`.

    If several versions of a parent were tried, only the edges of its first version are returned.
    """
    edges: list[DependencyEdge] = []
    first_versions: dict[PackageKey, VersionCandidate] = {}
    for request, parent in causes:
        edge = request.edge
        if not edge or (edges and edge.name != edges[0].name):
            continue
        if parent is None or first_versions.setdefault(parent.key, parent) == parent:
            edges.append(edge)
    return edges


class _ConflictRecorder(resolvelib.BaseReporter[VersionRequest, VersionCandidate, PackageKey]):
    """A resolvelib reporter that remembers the first conflict, and why the first candidate was rejected."""

    def __init__(self, provider: "_Provider") -> None:
        self._provider = provider
        self.first_conflict: list[DependencyEdge] = []
        self.first_rejection: list[DependencyEdge] = []

    def resolving_conflicts(self, causes: Collection[RequestInfo]) -> None:
        """Record a conflict. resolvelib calls this before it backtracks."""
        self._provider.restart_if_extra_conflicts(causes)
        if not self.first_conflict:
            self.first_conflict = _conflicting_edges(causes)

    def rejecting_candidate(
        self, criterion: Criterion[VersionRequest, VersionCandidate], candidate: VersionCandidate
    ) -> None:
        """Record the requirements that made resolvelib reject a candidate."""
        if not self.first_rejection:
            self.first_rejection = _conflicting_edges(criterion.information)


class _Provider(resolvelib.AbstractProvider[VersionRequest, VersionCandidate, PackageKey]):
    """Answers resolvelib's questions about packages in the same way as pip's provider."""

    def __init__(
        self, finder: CandidateFinder, roots: Sequence[DependencyEdge], set_aside: Collection[DependencyEdge]
    ) -> None:
        """Prepare one search for the top-level requirements `roots`, ignoring those in `set_aside`."""
        self.tried: dict[IndexFile, TriedFile] = {}
        self._finder = finder
        self._set_aside = set_aside
        self._root_count = len(roots)
        self._root_positions: dict[NormalizedName, int] = {}
        for position, edge in enumerate(roots):
            self._root_positions.setdefault(edge.name, position)
        self._files_read: set[tuple[NormalizedName, str]] = set()
        self._packages_read: set[NormalizedName] = set()
        self._is_pinned: dict[NormalizedName, bool] = {}
        self._postponed: set[str] = set()  # the names of the files to try after all other versions

    @property
    def _retries(self) -> int:
        """The number of versions that have been tried beyond the first of each package."""
        return len(self._files_read) - len(self._packages_read)

    def restart_if_extra_conflicts(self, causes: Iterable[RequestInfo]) -> None:
        """If pip's order has proved slow, postpone a version whose extra is in this conflict, and restart.

        The package's other extras hold that version in place, so backtracking would first try every version of
        everything that was chosen since. For cuda-toolkit, whose extras many packages require, that is thousands.
        """
        if self._retries < _VERSIONS_TRIED_IN_PIPS_ORDER:
            return
        for _, parent in causes:
            if parent and parent.key.extra and not self._is_pinned[parent.file.name]:
                if parent.file.filename in self._postponed:
                    return
                self._postponed.add(parent.file.filename)
                raise _RestartSearch

    def edges_from(self, candidate: VersionCandidate) -> list[DependencyEdge]:
        """Return an edge for each of a candidate's requirements."""
        requirements = self._finder.requirements(candidate.file, candidate.key.extra)
        return [DependencyEdge(candidate.key.name, requirement) for requirement in requirements]

    def requests_for(self, edges: Sequence[DependencyEdge]) -> list[VersionRequest]:
        """Return resolvelib's form of these requirements: one request for each package, and one for each extra.

        Requirements that are set aside or cannot be looked up are skipped.
        """
        self._finder.prefetch(edge.requirement for edge in edges)
        requests = []
        for edge in edges:
            # Check for an empty collection first, because hashing an edge is slow.
            is_set_aside = self._set_aside and edge in self._set_aside
            if is_set_aside or not self._finder.can_look_up(edge.requirement):
                continue
            extras = sorted(map(canonicalize_name, edge.requirement.extras))
            for extra in ("", *extras):
                requests.append(
                    VersionRequest(PackageKey(edge.name, extra), edge.requirement.specifier, edge)
                )
        return requests

    def identify(self, requirement_or_candidate: VersionRequest | VersionCandidate) -> PackageKey:
        """Return the package or extra that a request or a candidate is for."""
        return requirement_or_candidate.key

    def narrow_requirement_selection(
        self,
        identifiers: Iterable[PackageKey],
        resolutions: Mapping[PackageKey, VersionCandidate],
        candidates: Mapping[PackageKey, Iterator[VersionCandidate]],
        information: Mapping[PackageKey, Iterator[RequestInfo]],
        backtrack_causes: Sequence[RequestInfo],
    ) -> list[PackageKey]:
        """Return the keys to decide next. As in pip, those on either side of the last conflict come first."""
        in_conflict = set()
        for request, parent in backtrack_causes:
            in_conflict.add(request.key)
            if parent:
                in_conflict.add(parent.key)
        keys = list(identifiers)
        return [key for key in keys if key in in_conflict] or keys

    def get_preference(
        self,
        identifier: PackageKey,
        resolutions: Mapping[PackageKey, VersionCandidate],
        candidates: Mapping[PackageKey, Iterator[VersionCandidate]],
        information: Mapping[PackageKey, Iterator[RequestInfo]],
        backtrack_causes: Sequence[RequestInfo],
    ) -> Priority:
        """Return the sort key by which resolvelib picks the package or extra to decide next."""
        return self.priority(identifier, information[identifier])

    def priority(self, key: PackageKey, requests: Iterable[RequestInfo]) -> Priority:
        """Return a sort key for the order in which pip decides packages.

        Pinned packages come first, then those with an upper bound, then the top-level requirements in the order
        given, and then packages with any specifier at all.
        """
        specifiers = [info.requirement.specifier for info in requests]
        is_pinned = any(map(selection.is_pinned, specifiers))
        has_upper_bound = any(map(selection.has_upper_bound, specifiers))
        position = self._root_positions.get(key.name, self._root_count)
        return not is_pinned, not has_upper_bound, position, not any(specifiers), key

    def find_matches(
        self,
        identifier: PackageKey,
        requirements: Mapping[PackageKey, Iterator[VersionRequest]],
        incompatibilities: Mapping[PackageKey, Iterator[VersionCandidate]],
    ) -> Matches:
        """Return the candidates that meet all requests on a key and, for an extra, those on its base package."""
        name = identifier.name
        requests = list(requirements.get(identifier, ()))
        if identifier.extra:
            requests += requirements.get(PackageKey(name, ""), ())
        specifier = SpecifierSet()
        for request in requests:
            specifier &= request.specifier
        edges = [request.edge for request in requests if request.edge]
        self._is_pinned[name] = any(selection.is_pinned(edge.requirement.specifier) for edge in edges)
        parents = tuple(sorted({edge.parent for edge in edges if edge.parent}))
        ruled_out = {candidate.file.version for candidate in incompatibilities[identifier]}

        def iterate_candidates() -> Iterator[VersionCandidate]:
            """Yield the candidates that are not ruled out, with postponed ones last. Note the others in `tried`."""
            postponed = []
            for file in self._finder.files(name, specifier):
                if file.version in ruled_out:
                    continue
                if file.filename in self._postponed:
                    postponed.append(VersionCandidate(identifier, file))
                else:
                    self.tried.setdefault(file, TriedFile(file, parents))
                    yield VersionCandidate(identifier, file)
            yield from postponed

        return iterate_candidates

    def is_satisfied_by(self, requirement: VersionRequest, candidate: VersionCandidate) -> bool:
        """Return whether the request allows the candidate's version."""
        return requirement.specifier.contains(candidate.file.version, prereleases=True)

    def get_dependencies(self, candidate: VersionCandidate) -> list[VersionRequest]:
        """Return the requests that a candidate makes. Restart the search if pip would refuse its METADATA."""
        key, file = candidate
        self._files_read.add((key.name, file.filename))
        self._packages_read.add(key.name)
        if self._retries > MOST_VERSIONS_TRIED:
            raise resolvelib.ResolutionTooDeep(_MAX_ROUNDS)
        if not self._finder.check_metadata(file):
            raise _RestartSearch
        requests = self.requests_for(self.edges_from(candidate))
        if key.extra:
            same_version = SpecifierSet(f"==={file.version}")
            requests.insert(0, VersionRequest(PackageKey(key.name, ""), same_version, edge=None))
        return requests
