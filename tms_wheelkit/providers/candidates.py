"""What the indexes offer to one platform, in the order that an installer would try it."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name

from tms_wheelkit.providers import contents, selection
from tms_wheelkit.providers.contents import Metadata
from tms_wheelkit.providers.failures import NotCached, UnusableFile
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.index import Index
from tms_wheelkit.providers.model import Platform

_NO_METADATA = Metadata([], None, "")


class Candidates:
    def __init__(self, index: Index, platform: Platform, lowest: Collection[NormalizedName]) -> None:
        self.index = index
        self.platform = platform
        self._lowest = lowest
        self._wrong_python: dict[str, str] = {}
        self._requirements: dict[tuple[str, str], list[Requirement]] = index.once(platform, dict)
        self._foreseen: set[int] = set()  # by identity, since hashing a marker is slow

    def files(self, name: NormalizedName, specifier: SpecifierSet) -> Iterator[IndexFile]:
        files: Iterable[IndexFile] = selection.choices(
            self.index.listing(name), specifier, self.platform, barred=self._wrong_python
        )
        if name in self._lowest:
            # The oldest that can tell what it holds: before it lie sdists, and wheels that reserve the name.
            files = sorted(files, key=lambda f: (not f.is_wheel, f.version.release[:2] == (0, 0), f.version))
        return iter(files)

    def best(self, requirement: Requirement) -> IndexFile | None:
        return next(self.files(canonicalize_name(requirement.name), requirement.specifier), None)

    def can_judge(self, requirement: Requirement) -> bool:
        """False for a URL, and offline for what is not cached: neither may count as unavailable."""
        if requirement.url:
            return False
        return self.index.listing(requirement.name).complete or self.best(requirement) is not None

    def requirements(self, file: IndexFile, extra: str = "") -> list[Requirement]:
        """Those of the file that hold on the platform: its own, or those that an extra adds."""
        if (file.filename, extra) not in self._requirements:
            # A metapackage has hundreds of lines, and parsing their markers is most of a warm run.
            lines = (line for line in self._metadata(file).requires if _may_hold(line, extra))
            self._requirements[file.filename, extra] = [
                requirement
                for requirement in map(contents.parse_requirement, lines)
                if requirement and selection.applies(requirement, self.platform, [extra] if extra else ())
            ]
        return self._requirements[file.filename, extra]

    def suits_python(self, file: IndexFile) -> bool:
        """Judges by METADATA. A file that fails is not offered again."""
        requires_python = self._metadata(file).requires_python
        if requires_python and not selection.admits_python(requires_python, self.platform.python):
            self._wrong_python[file.filename] = requires_python
        return file.filename not in self._wrong_python

    def requires_python(self, file: IndexFile) -> str | None:
        return self._wrong_python.get(file.filename, file.requires_python)

    def look_ahead(self, requirements: Iterable[Requirement]) -> None:
        """Start to fetch, all at once, what the search would fetch one by one."""
        for requirement in requirements:
            if id(requirement) in self._foreseen or requirement.url:
                continue
            self._foreseen.add(id(requirement))
            if not self.index.is_at_hand(requirement.name):
                self.index.look_ahead(partial(self._fetch, requirement))

    def _fetch(self, requirement: Requirement) -> None:
        if (file := self.best(requirement)) and file.is_wheel:
            for extra in ("", *map(canonicalize_name, requirement.extras)):
                self.look_ahead(self.requirements(file, extra))
            self.index.layout(file)

    def _metadata(self, file: IndexFile) -> Metadata:
        if file.is_wheel:
            # Such a file ends its branch of the search, and is reported if it is picked.
            with suppress(NotCached, UnusableFile):
                return self.index.metadata(file)
        return _NO_METADATA


def _may_hold(line: str, extra: str) -> bool:
    """False where the line plainly belongs to another extra: `... and extra == "x"`, or that test alone."""
    _, _, marker = line.partition(";")
    front, _, name = marker.rpartition("extra == ")
    front = front.strip()
    grouped = front.startswith("(") and front.endswith(") and") and front.count("(") == 1
    is_plain = name.strip("'\" ").replace("-", "").replace("_", "").isalnum() and "extra == " in marker
    if is_plain and (not front or grouped or (front.endswith(" and") and not re.search(r"\bor\b", front))):
        return canonicalize_name(name.strip("'\" ")) == extra
    return True
