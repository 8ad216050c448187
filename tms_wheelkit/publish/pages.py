"""Render the pages that installers read: PEP 503's HTML, and each project's page as PEP 691's JSON too."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from html import escape

from tms_wheelkit.publish.state import PublishedWheel

PAGE = "index.html"
JSON_PAGE = "index.json"
# These marks show that this tool wrote a page, and so may replace it.
GENERATOR = '<meta name="generator" content="tms-wheelkit">'
JSON_GENERATOR = '"_generator": "tms-wheelkit"'
# Every HTML page but the front page has this mark.
FOR_INSTALLERS = '<meta name="pypi:repository-version" content="1.0">'


def render_installer_pages(wheels: Sequence[PublishedWheel]) -> dict[str, str]:
    """Return the text of each project's and channel's page by its path. A page follows those that it links to."""
    wheels_by_folder: dict[str, list[PublishedWheel]] = defaultdict(list)
    for wheel in wheels:
        wheels_by_folder[wheel.folder].append(wheel)
    pages = {}
    links_by_channel: dict[str, list[str]] = defaultdict(list)
    for folder, project_wheels in wheels_by_folder.items():
        name, channel = project_wheels[0].name, project_wheels[0].channel
        pages[f"{folder}/{PAGE}"] = _html_page(f"Links for {name}", map(_wheel_link, project_wheels))
        pages[f"{folder}/{JSON_PAGE}"] = _json_page(project_wheels)
        links_by_channel[channel].append(f'<a href="{name}/">{name}</a>')
    for channel, links in links_by_channel.items():
        pages[f"{channel}/{PAGE}"] = _html_page(f"Projects in {channel}", links)
    return pages


def _wheel_link(wheel: PublishedWheel) -> str:
    """Return the HTML link to a wheel, with its hash and the attributes that installers read."""
    attributes = {"href": f"{wheel.link}#sha256={wheel.sha256}"}
    if wheel.requires_python:
        attributes["data-requires-python"] = wheel.requires_python
    if wheel.uploaded:
        attributes["data-upload-time"] = _timestamp(wheel.uploaded)
    if wheel.yanked:
        attributes["data-yanked"] = ""
    if wheel.has_metadata:
        for name in ("data-core-metadata", "data-dist-info-metadata"):
            attributes[name] = f"sha256={wheel.metadata_sha256}"
    text = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {text}>{escape(wheel.file)}</a>"


def _timestamp(time: datetime) -> str:
    """Return a time in UTC, in the form that PEP 700 asks for."""
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _json_page(wheels: Sequence[PublishedWheel]) -> str:
    """Return a project's page as JSON, the only form from which pip reads upload times."""
    files = [
        {
            "filename": wheel.file,
            "url": wheel.link,
            "hashes": {"sha256": wheel.sha256},
            "size": wheel.size,
            "requires-python": wheel.requires_python,
            "upload-time": _timestamp(wheel.uploaded) if wheel.uploaded else None,
            "yanked": wheel.yanked,
            "core-metadata": {"sha256": wheel.metadata_sha256} if wheel.has_metadata else False,
        }
        for wheel in wheels
    ]
    page = {
        "meta": {"api-version": "1.1", "_generator": "tms-wheelkit"},
        "name": wheels[0].name,
        "versions": list(dict.fromkeys(str(wheel.version) for wheel in wheels)),
        "files": files,
    }
    return json.dumps(page, indent=1) + "\n"


def _html_page(title: str, links: Iterable[str]) -> str:
    """Return an HTML page for installers, with one link on each line."""
    lines = (
        "<!DOCTYPE html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        GENERATOR,
        FOR_INSTALLERS,
        f"<title>{escape(title)}</title>",
        "</head>",
        "<body>",
        f"<h1>{escape(title)}</h1>",
        *(f"{link}<br>" for link in links),
        "</body>",
        "</html>",
    )
    return "\n".join(lines) + "\n"
