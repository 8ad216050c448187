"""--link-mode preload: a module that the package imports first, and that finds libraries through sys.path."""

import io
import posixpath
import re
import tokenize
from pathlib import Path

from tms_wheelkit.analysis.opened_libraries import companions
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.search_paths import Sources
from tms_wheelkit.wheel.inventory import Member
from tms_wheelkit.wheel.read import read_members

MODULE = "_wheelkit_preload"
_IMPORT = f"from . import {MODULE}  # noqa: F401"
_TEMPLATE = Path(__file__).parent.parent / "data" / "preload.py.in"


def preload_files(draft: Draft, sources: Sources) -> dict[str, bytes]:
    """The members to write. Each of the wheel's packages preloads for a file that is outside any package."""
    inventory = draft.wheel.inventory
    users = [library for library in draft.libraries.values() if sources.provided_files(library)]
    inits = _outermost_packages(inventory.members)
    if users and not inits:
        raise InputError(
            f"{inventory.path.name} has no package with an __init__.py, which --link-mode preload needs",
            fix="use --link-mode auto or rpath",
        )
    written: dict[str, bytes] = {}
    for init, source in read_members(inventory, inits.values()):
        folder = posixpath.dirname(init.installed_path)
        own_users = [each for each in users if _package_of(each, inits) in (folder, None)]
        if own_users:
            written[f"{posixpath.dirname(init.name)}/{MODULE}.py"] = _module(own_users, sources)
            written[init.name] = _importing_first(init.name, source)
    present = dict(
        read_members(inventory, [member for member in inventory.members if member.name in written])
    )
    unchanged = {member.name for member, data in present.items() if written[member.name] == data}
    for name in sorted(written.keys() - unchanged):
        draft.note(
            "write", name, "loads the libraries from pip first" if MODULE in name else f"imports {MODULE}"
        )
    return {name: data for name, data in written.items() if name not in unchanged}


def _outermost_packages(members: tuple[Member, ...]) -> dict[str, Member]:
    inits = {
        posixpath.dirname(m.installed_path): m for m in members if m.installed_path.endswith("/__init__.py")
    }
    return {
        folder: init
        for folder, init in inits.items()
        if not folder.startswith("..") and not any(str(parent) in inits for parent in Path(folder).parents)
    }


def _package_of(library: Library, inits: dict[str, Member]) -> str | None:
    return next((folder for folder in inits if library.path.startswith(f"{folder}/")), None)


def _module(libraries: list[Library], sources: Sources) -> bytes:
    ordered: dict[tuple[str, tuple[str, ...]], None] = {}
    packages: set[str] = set()

    def add(library: Library, file: File, seen: set[File]) -> None:
        seen.add(file)
        if file.distribution and file.distribution.name == TORCH:
            if sources.resolved.always_installs(TORCH):
                packages.add(TORCH)
            return
        for name in (*sources.needs_of(file), *companions(file)):
            if (other := sources.file_for(library, name)) and other.distribution and other not in seen:
                add(library, other, seen)
        # nvrtc's builtins change their name with each minor.
        pattern = re.sub(r"(?<=builtins\.so\.)(\d+)\.\d+$", r"\1.*", file.name)
        ordered[pattern, tuple(sources.folders_for(library, file.name))] = None

    for library in libraries:
        for file in sources.provided_files(library):
            add(library, file, set())
    rows = "".join(f"    {row!r},\n" for row in ordered)
    text = _TEMPLATE.read_text("utf-8").replace("@PACKAGES@", repr(sorted(packages)))
    return text.replace("@LIBRARIES@", f"[\n{rows}]").encode()


def _importing_first(name: str, source: bytes) -> bytes:
    """The import goes after the docstring and `__future__` imports, which have to lead."""
    if _IMPORT.encode() in source:
        return source
    lines = source.splitlines(keepends=True)
    try:
        at = _end_of_preamble(source)
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        raise InputError(
            f"cannot add an import to {name}: {error}", fix="use --link-mode auto or rpath"
        ) from None
    newline = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
    bom = b"\xef\xbb\xbf" if source.startswith(b"\xef\xbb\xbf") else b""
    head = b"".join(lines[:at]).removeprefix(bom)
    head += newline if head and not head.endswith((b"\n", b"\r")) else b""
    return bom + head + _IMPORT.encode() + newline + b"".join(lines[at:]).removeprefix(bom)


def _end_of_preamble(source: bytes) -> int:
    """By tokens, since the rest of the file may use syntax that is newer than this Python's."""
    end = 0
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.NEWLINE:
            end, statement = token.end[0], []
        elif token.type == tokenize.COMMENT and not statement and token.start[0] <= 2:
            end = max(end, token.start[0])  # a shebang or an encoding
        elif token.type not in (tokenize.ENCODING, tokenize.NL, tokenize.COMMENT):
            statement.append(token)
            start = [each for each in statement if each.string != "("][:2]  # a docstring may be in brackets
            words = [each.string for each in start]
            if words != ["from", "__future__"][: len(words)] and start[0].type != tokenize.STRING:
                break
    return end
