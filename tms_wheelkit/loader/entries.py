"""What an RPATH or RUNPATH entry means."""

import re
from typing import Literal

from tms_wheelkit.loader.tree import File, Tree

EntryKind = Literal["origin", "absolute", "relative", "empty"]
_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)(?!\w))")


def entry_kind(entry: str) -> EntryKind:
    token = _TOKEN.match(entry)
    if token and "ORIGIN" in token.groups():
        return "origin"
    return "absolute" if entry.startswith("/") else "relative" if entry else "empty"


def expand(entry: str, owner: File, tree: Tree) -> str | None:
    """The path that an entry of `owner` names, or None if it names nothing in the installation."""
    token = _TOKEN.match(entry.lstrip("/"))
    if not token or "ORIGIN" not in token.groups():
        return None
    values = {"LIB": "lib64", "PLATFORM": tree.arch, "ORIGIN": "$ORIGIN"}
    rest = _TOKEN.sub(lambda match: values[match[1] or match[2]], entry.lstrip("/")[token.end() :])
    if rest[:1] in ("", "/"):
        return tree.walk(owner.folder, rest)
    # `$ORIGIN.libs` lengthens the folder's own name.
    suffix, _, steps = rest.partition("/")
    return tree.walk(owner.folder + suffix, steps) if owner.folder else None
