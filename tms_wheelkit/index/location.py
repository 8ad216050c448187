"""One place in which packages are looked for, and the setting that names it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker

from tms_wheelkit import urls
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import expand_home

# Stands for PyPI. Its address comes from distlib, which a run with a warm cache then need not import.
DEFAULT_INDEX = "default"


class SourceOrigin(NamedTuple):
    """The setting that names an index or a find-links location, for use in error messages."""

    name: str  # a flag, a variable or a file
    how_to_remove: str = ""  # advice on how to run without that source


class IndexLocation(NamedTuple):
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


def as_url(text: str, folder: Path = Path()) -> str:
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
