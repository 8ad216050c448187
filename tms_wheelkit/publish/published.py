"""Look up which wheels an index or a site has already. One that cannot be read is an error, and never empty."""

from collections.abc import Callable
from pathlib import Path

from tms_wheelkit import urls
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.files import expand_home
from tms_wheelkit.publish.pages import FOR_INSTALLERS, GENERATOR, PAGE
from tms_wheelkit.publish.state import STATE_FILE, PublishedWheel, lost_state_error, parse_state, read_state
from tms_wheelkit.session import Session

# A function from a project's name to the file names of its published wheels, yanked ones included.
WheelLookup = Callable[[str], list[str]]
_LARGEST_LIST = 64 << 20
_LARGEST_FRONT_PAGE = 8 << 20


def lookup_at(location: str, session: Session) -> WheelLookup:
    """Return a lookup of the wheels at a URL or in a directory, which is a site that `index` wrote or any index."""
    if urls.is_http(location):
        return _lookup_at_url(location.rstrip("/") + "/", session)
    folder = urls.local_path(location) or Path(expand_home(location))
    if not folder.is_dir():
        # The location is not shown, since a login in it can be hidden only if it follows a scheme.
        raise InputError("--skip-published names no directory and no HTTP URL", fix="name the index or site")
    if (folder / STATE_FILE).exists():
        return lookup_in_list(read_state(folder))
    if (folder / PAGE).is_file() and _is_front_page((folder / PAGE).read_bytes()):
        raise lost_state_error(str(folder))
    return lookup_on_index(folder.absolute().as_uri(), session)


def lookup_in_list(wheels: list[PublishedWheel]) -> WheelLookup:
    """Return a function from a project's name to the file names of its wheels among these."""
    return lambda name: [wheel.file for wheel in wheels if wheel.name == name]


def lookup_on_index(url: str, session: Session) -> WheelLookup:
    """Return a lookup that asks the package index at `url`."""
    index = session.with_one_index(url).index
    return lambda name: [file.filename for file in index.files(name) if file.is_wheel]


def _lookup_at_url(url: str, session: Session) -> WheelLookup:
    """Return a function that lists a project's wheels from tms-wheelkit-index.json at `url`, or else the index."""
    urls.remember_secrets_in(url)
    urls.remember_tokens_in_path(url)
    url = session.http.take_credentials(url)
    # Any failure means that there is no list: an index takes the name for a project's, and a bucket answers 403.
    state = session.http.read(url + STATE_FILE, {"Cache-Control": "max-age=0"}, _LARGEST_LIST)
    if state.ok:
        text = (state.body or b"").decode("utf-8-sig", "replace")
        return lookup_in_list(parse_state(text, urls.for_display(state.url)))

    def lookup(name: str) -> list[str]:
        """Return a project's wheels. If there are none, first make sure that `url` really is an index."""
        if files := lookup_on_index(url, session)(name):
            return files
        top = session.http.read(url, {}, _LARGEST_FRONT_PAGE)
        if not top.ok:
            refusal = top.status_error()
            raise NetworkError(f"--skip-published: {refusal.message}", fix=refusal.fix)
        if _is_front_page(top.body or b""):
            raise lost_state_error(urls.for_display(url))
        return []

    return lookup


def _is_front_page(page: bytes) -> bool:
    """Return whether a page is the front page of a site that this tool wrote."""
    return GENERATOR.encode() in page and FOR_INSTALLERS.encode() not in page
