"""Read and write a site's list of wheels. Every page is made from this list, so the wheels are not needed again."""

import re
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import BuildTag, NormalizedName, parse_wheel_filename
from packaging.version import Version

from tms_wheelkit import urls
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError
from tms_wheelkit.settings.text_files import read_text_file

# It is not hidden, since uploads to static hosts leave out hidden files. Its hyphens keep it from being a channel.
STATE_FILE = "tms-wheelkit-index.json"
# Raise this with any change to an entry's fields, and keep reading the earlier formats: sites outlive releases.
FORMAT = 2
# The channel of wheels that have no local version.
PLAIN_CHANNEL = "simple"
_RESTORE = "restore it from a copy of the published site"

_Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9]+(-[a-z0-9]+)*\Z")]
_Cuda = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,3}(\.[0-9]{1,3})?\Z")]


class PublishedWheel(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    """One published wheel, as the site's list stores it."""

    file: Annotated[str, msgspec.Meta(pattern=r"\A[^/\\]+\Z")]
    sha256: _Sha256
    size: int
    url: str | None = None  # None if the site itself holds the wheel
    metadata_sha256: _Sha256
    metadata_at_url: bool = False  # whether its .metadata file was uploaded beside it
    uploaded: Annotated[datetime, msgspec.Meta(tz=True)] | None = None  # None in a list of format 1
    yanked: bool = False
    requires_python: str | None = None
    requires: tuple[_Name, ...] = ()  # the names of its requirements, without those of extras
    cuda: tuple[_Cuda, ...] = ()
    torch: str | None = None  # a specifier for the torch that it needs: empty for any, None if it needs none
    torch_abi: Literal["c++", "stable"] | None = None
    # Its support for each sm number; a GPU that is absent was not known at the time.
    gpus: dict[int, str] = {}

    @cached_property
    def identity(self) -> tuple[NormalizedName, Version, BuildTag, frozenset[Tag]]:
        """The parsed file name. Files with the same identity are one wheel to an installer, however spelled."""
        return parse_wheel_filename(self.file)

    @property
    def name(self) -> NormalizedName:
        """The project's name."""
        return self.identity[0]

    @property
    def version(self) -> Version:
        """The version, with any local label."""
        return self.identity[1]

    @property
    def build_tag(self) -> BuildTag:
        """The build number in the file name, or an empty tuple."""
        return self.identity[2]

    @property
    def tags(self) -> frozenset[Tag]:
        """The Python, ABI and platform tags."""
        return self.identity[3]

    @property
    def channel(self) -> str:
        """The index within the site that lists the wheel: its local version, or "simple"."""
        return self.version.local or PLAIN_CHANNEL

    @property
    def folder(self) -> str:
        """The directory of the project's page, from the top of the site."""
        return f"{self.channel}/{self.name}"

    @property
    def has_metadata(self) -> bool:
        """Whether a .metadata file lies beside the wheel. Installers fail if a page promises one that is absent."""
        return self.metadata_at_url or not self.url

    @property
    def link(self) -> str:
        """The wheel's URL, absolute or relative to its project's page."""
        return self.url or quote(self.file)


class _StateHeader(msgspec.Struct):
    """The part of tms-wheelkit-index.json that is the same in every version of its format."""

    format: int


class _StateFile(_StateHeader, forbid_unknown_fields=True):
    """The whole of tms-wheelkit-index.json, which lists a static index's wheels."""

    wheels: list[PublishedWheel]


def torch_requirement(specifier: str) -> Requirement:
    """Return the requirement for a published wheel's `torch` field, or raise ValueError.

    Both the check of tms-wheelkit-index.json and the pages use this, so a file that passed can always be rendered.
    """
    if re.search(r"\d{100}", specifier):  # packaging takes a number of any length, but int() later does not
        raise ValueError("a version of torch has too many digits")
    requirement = Requirement(TORCH)
    requirement.specifier = SpecifierSet(specifier)
    return requirement


def read_state(site: Path) -> list[PublishedWheel]:
    """Return the wheels that tms-wheelkit-index.json in `site` lists, or none if there is no such file."""
    file = site / STATE_FILE
    if not file.exists():
        return []
    return parse_state(read_text_file(file, "the site's list of wheels"), str(file))


def parse_state(text: str, file: str) -> list[PublishedWheel]:
    """Return the wheels in tms-wheelkit-index.json's text. Raise InputError, naming `file`, if damaged or too new."""
    try:
        header = msgspec.json.decode(text, type=_StateHeader)
        if header.format > FORMAT:
            raise InputError(
                f"{file} has format {header.format}, and this release reads up to {FORMAT}",
                fix="upgrade tms-wheelkit",
            )
        wheels = msgspec.json.decode(text, type=_StateFile).wheels
        _check_entries(wheels)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}", fix=_RESTORE) from None
    return wheels


def lost_state_error(site: str) -> InputError:
    """Return the error for a static index that has pages but has lost tms-wheelkit-index.json."""
    return InputError(f"{site} has lost {STATE_FILE}, which lists its wheels", fix=_RESTORE)


def check_readable(wheel: PublishedWheel) -> None:
    """Raise ValueError if a wheel's entry would make all of tms-wheelkit-index.json unreadable."""
    try:
        _check_entries([msgspec.json.decode(msgspec.json.encode(wheel), type=PublishedWheel)])
    except msgspec.DecodeError as error:
        raise ValueError(error) from None


def _check_entries(wheels: Iterable[PublishedWheel]) -> None:
    """Raise ValueError for a bad file name, torch specifier or URL, or for a wheel that is listed twice."""
    seen = set()
    for wheel in wheels:
        torch_requirement(wheel.torch or "")
        if wheel.url is not None and not urls.is_http(wheel.url):
            raise ValueError(f"the URL of {wheel.file} is not HTTP")
        if wheel.identity in seen:
            raise ValueError(f"it lists {wheel.file} twice")
        seen.add(wheel.identity)


def sorted_wheels(wheels: Iterable[PublishedWheel]) -> list[PublishedWheel]:
    """Return wheels sorted by project, version and file name."""
    return sorted(wheels, key=lambda wheel: (wheel.name, wheel.version, wheel.file))


def encode_state(wheels: Iterable[PublishedWheel]) -> bytes:
    """Return the contents of tms-wheelkit-index.json. Each wheel has one line, which keeps a diff short."""
    lines = b",\n".join(map(msgspec.json.encode, wheels))
    return b'{"format":%d,"wheels":[\n%s\n]}\n' % (FORMAT, lines)
