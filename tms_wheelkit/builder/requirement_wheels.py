"""Get a wheel of every build requirement on this machine, also of those that have only an sdist or a URL."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit import urls
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.builder.requirements import resolve_build_requirements
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.resolve import requirement_without_marker
from tms_wheelkit.platforms import Glibc
from tms_wheelkit.session import Session


class RequirementWheels:
    """The wheels of one attempt's build requirements, for a target that has this glibc."""

    def __init__(self, attempt: BuildAttempt, glibc: Glibc | None, session: Session) -> None:
        self._job = attempt.job
        self._platform = Platform(self._job.arch, self._job.python, glibc)
        self._session = session
        self._build_requirement = attempt.build_requirement
        self._local_wheels: dict[str, Path] = {}  # the wheels for sdists and URLs, by package name

    def resolve(self, requirements: Sequence[Requirement]) -> tuple[IndexFile, ...]:
        """Return the wheels that meet the requirements, building any that is missing.

        A wheel that was just built may have further requirements, so everything is then resolved again.
        """
        requirements = list(requirements)
        while True:
            local_files = {name: [(wheel.name, wheel.as_uri())] for name, wheel in self._local_wheels.items()}
            session = self._session.with_files(local_files)
            to_resolve = [self._without_fetched_url(requirement) for requirement in requirements]
            chosen = resolve_build_requirements(to_resolve, self._job, self._platform, session.index)
            if not chosen.urls and not chosen.sdists:
                return chosen.wheels

            # An extension must be built against the torch that it will be imported with.
            for file in chosen.wheels:
                if file.name == TORCH:
                    session = session.with_only_version(TORCH, file.version)
            for requirement in chosen.urls:
                source = self._fetch_url(requirement)
                self._local_wheels[requirement_name(requirement)] = self._build_if_needed(source, session)
            for file in chosen.sdists:
                sdist = session.index.download(file)
                self._local_wheels[file.name] = self._build_if_needed(sdist, session)
            requirements += [requirement for requirement in chosen.urls if requirement not in requirements]

    def _without_fetched_url(self, requirement: Requirement) -> Requirement:
        """Return the requirement by name alone if its wheel is already local, and otherwise unchanged."""
        if requirement_name(requirement) in self._local_wheels:
            return Requirement(requirement_without_marker(requirement))
        return requirement

    def _fetch_url(self, requirement: Requirement) -> str | Path:
        """Return the file or directory at a requirement's URL, downloading it if needed. A git URL is kept."""
        url = requirement.url or ""
        if url.startswith("git+"):
            return url
        path = urls.local_path(url)
        if path:
            return path
        if not urls.is_http(url):
            raise SettingsError(
                f"the build requirement {requirement} cannot be fetched", fix="use https, file or git+"
            )
        address, _, fragment = self._session.http.take_credentials(url).partition("#")
        filename = urls.filename(address)
        sha256 = parse_qs(fragment).get("sha256", [None])[0]
        file = IndexFile(canonicalize_name(requirement.name), Version("0"), filename, address, sha256)
        return self._session.index.download(file)

    def _build_if_needed(self, source: str | Path, session: Session) -> Path:
        """Return `source` if it is a wheel, and otherwise the wheel that is built from it for the target."""
        if isinstance(source, Path) and source.suffix == ".whl":
            return source
        return self._build_requirement(source, self._job, session)
