"""The pages that installers read: PEP 503, with PEP 658 and 714's metadata."""

from collections.abc import Iterable, Sequence
from html import escape

from tms_wheelkit.publish.state import Listed

PAGE = "index.html"
# It tells a page that may be written again from somebody else's.
GENERATOR = '<meta name="generator" content="tms-wheelkit">'


def installer_pages(wheels: Sequence[Listed]) -> dict[str, str]:
    """By path. Each page comes after those that it links to."""
    projects: dict[str, list[Listed]] = {}
    channels: dict[str, dict[str, str]] = {}
    for wheel in wheels:
        projects.setdefault(wheel.folder, []).append(wheel)
        channels.setdefault(wheel.channel, {})[wheel.name] = f'<a href="{wheel.name}/">{wheel.name}</a>'
    pages = {
        f"{at}/{PAGE}": _page(f"Links for {own[0].name}", map(_anchor, own)) for at, own in projects.items()
    }
    return pages | {f"{at}/{PAGE}": _page(f"Projects in {at}", own.values()) for at, own in channels.items()}


def _anchor(wheel: Listed) -> str:
    attributes = {"href": f"{wheel.link}#sha256={wheel.sha256}"}
    if wheel.requires_python:
        attributes["data-requires-python"] = wheel.requires_python
    # Installers look for it at the wheel's own URL, and fail if it is not there. We can vouch only for ours.
    if not wheel.url:
        for name in ("data-core-metadata", "data-dist-info-metadata"):
            attributes[name] = f"sha256={wheel.metadata_sha256}"
    spelt = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {spelt}>{escape(wheel.file)}</a>"


def _page(title: str, anchors: Iterable[str]) -> str:
    lines = (
        "<!DOCTYPE html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        GENERATOR,
        '<meta name="pypi:repository-version" content="1.0">',
        f"<title>{escape(title)}</title>",
        "</head>",
        "<body>",
        f"<h1>{escape(title)}</h1>",
        *(f"{anchor}<br>" for anchor in anchors),
        "</body>",
        "</html>",
    )
    return "\n".join(lines) + "\n"
