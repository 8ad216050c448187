"""Everything that the files of -r ask for, and what is left of it on one platform."""

import re
import urllib.parse
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit import urls
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.index.config import IndexSources, RequirementsFileIndexes, unfollowed_uv_settings
from tms_wheelkit.index.model import EVERY_PROJECT, Platform
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.environment.locks import PylockFile
from tms_wheelkit.verify.environment.project_files import Pyproject
from tms_wheelkit.verify.environment.requirement_lines import (
    RequirementLine,
    UncheckedLine,
    check_requires_python,
    marker_holds,
    without_bounds,
)


@dataclass
class OppositeOptions:
    """The packages that two opposite options of pip name, such as --only-binary (on) and --no-binary (off)."""

    on: set[str] = field(default_factory=set)
    off: set[str] = field(default_factory=set)

    @property
    def names(self) -> set[str]:
        """The names that either option has."""
        return self.on | self.off

    def add(self, value: str, *, is_on: bool) -> None:
        """Apply one option's value as pip does. It is a comma-separated list of names, :all: and :none:."""
        own, opposite = (self.on, self.off) if is_on else (self.off, self.on)
        names = value.split(",")
        for position, name in enumerate(names):
            if name == ":none:":
                own.clear()
            elif name == EVERY_PROJECT:
                own.clear()
                opposite.clear()
                own.add(name)
                if ":none:" not in names[position:]:
                    return
            else:
                opposite.discard(canonicalize_name(name))
                own.add(canonicalize_name(name))

    def value_for(self, name: str) -> bool | None:
        """Return whether a package is on or off, or None if neither option covers it. Its name wins over :all:."""
        for key in (name, EVERY_PROJECT):
            if key in self.on:
                return True
            if key in self.off:
                return False
        return None


@dataclass
class RequirementSet:
    """Everything that the files of -r ask for: requirements, constraints, locks and options."""

    lines: list[RequirementLine] = field(default_factory=list)
    constraints: list[RequirementLine] = field(default_factory=list)
    unchecked: list[UncheckedLine] = field(default_factory=list)
    locks: list[PylockFile] = field(default_factory=list)
    indexes: RequirementsFileIndexes = field(default_factory=RequirementsFileIndexes)
    wheels: OppositeOptions = field(default_factory=OppositeOptions)  # --only-binary and --no-binary
    prereleases: OppositeOptions = field(default_factory=OppositeOptions)  # --all-releases and --only-final
    switches: set[str] = field(default_factory=set)
    has_hashes: bool = False
    # uv's override-dependencies. Each replaces every requirement on its package.
    overrides: list[RequirementLine] = field(default_factory=list)
    # The overrides that apply on one platform, by package. None leaves the package out.
    replaced: dict[str, Requirement | None] = field(default_factory=dict)
    projects: dict[Path, Pyproject] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # every file that was read

    @property
    def project_dir(self) -> Path | None:
        """The directory of the first pyproject.toml, whose uv settings apply. None means the working directory."""
        return next((file.parent for file in self.projects), None)

    @property
    def requires_hashes(self) -> bool:
        """Whether pip would require a hash for every package."""
        if "--require-hashes" in self.switches:
            return True
        return self.has_hashes and "--no-require-hashes" not in self.switches

    def for_platform(self, platform: Platform) -> "RequirementSet":
        """Return a copy for one platform: with its locked packages and overrides, and only the lines that apply."""
        lines = list(self.lines)
        unchecked = list(self.unchecked)
        for lock in self.locks:
            for locked in lock.lines_for(platform):
                if isinstance(locked, RequirementLine):
                    lines.append(locked)
                else:
                    unchecked.append(locked)
        for file, project in self.projects.items():
            check_requires_python(file, project.requires_python, platform.python)

        # An override whose marker fails leaves its package out. One that applies sets the extras,
        # and its bounds become a constraint.
        replaced: dict[str, Requirement | None] = {
            requirement_name(line.requirement): None for line in self.overrides
        }
        constraints = [line for line in self.constraints if marker_holds(line.marker, platform)]
        for line in self.overrides:
            if marker_holds(line.marker, platform):
                replaced[requirement_name(line.requirement)] = without_bounds(line.requirement)
                constraints.append(line)
        applying = replace(
            self,
            lines=[line for line in lines if marker_holds(line.marker, platform)],
            constraints=constraints,
            unchecked=[line for line in unchecked if marker_holds(line.marker, platform)],
        )
        return applying.with_overrides(replaced)

    def with_overrides(self, replaced: dict[str, Requirement | None]) -> "RequirementSet":
        """Return a copy in which these replace every requirement on their packages. None leaves a package out."""
        lines = []
        for line in self.lines:
            requirement = replaced.get(requirement_name(line.requirement), line.requirement)
            if requirement:
                lines.append(line._replace(requirement=requirement))
        left_out = {name for name, requirement in replaced.items() if requirement is None}
        unchecked = [line for line in self.unchecked if (line.name or "") not in left_out]
        return replace(self, lines=lines, unchecked=unchecked, replaced=self.replaced | replaced)

    def note_unfollowed(self, settings: Settings, sources: IndexSources) -> None:
        """Add to `unchecked` each flag, index URL and uv setting whose effect the resolution does not reproduce."""
        if settings.extra_index_url and self.indexes.main:
            _url, place = self.indexes.main[0]
            reason = f"as in pip, the index of {place} replaces it"
            self.unchecked.append(UncheckedLine("--extra-index-url", reason))
        for url in (*sources.indexes, *sources.find_links):
            if not sources.by_uv and _is_untrusted_http(url, sources):
                reason = "pip passes over a plain HTTP source, unless --trusted-host names its host"
                self.unchecked.append(UncheckedLine(f"whether pip would use {urls.for_display(url)}", reason))
        followed = [key for project in self.projects.values() for key in project.followed_uv_keys]
        for setting in unfollowed_uv_settings(sources, self.project_dir, followed):
            reason = "it may change what uv installs, and this result is pip's"
            self.unchecked.append(UncheckedLine(setting, reason))


def _is_untrusted_http(url: str, sources: IndexSources) -> bool:
    """Return whether a URL is plain HTTP, on a host that is neither local nor named by --trusted-host."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "http" or re.fullmatch(r"localhost|::1|127\.[\d.]+", parts.hostname or ""):
        return False
    return {parts.hostname, f"{parts.hostname}:{parts.port}"}.isdisjoint(sources.trusted_hosts)
