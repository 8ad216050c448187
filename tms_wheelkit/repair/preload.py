"""Implement --link-mode preload.

The wheel gets a module that finds its dependencies' libraries through sys.path and loads them. Each package's
`__init__.py` imports that module first.
"""

import codecs
import io
import posixpath
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path

from tms_wheelkit.analysis.opened_libraries import companion_libraries
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.search_paths import LibraryFinder
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.read import read_members

MODULE = "_wheelkit_preload"
_IMPORT = f"from . import {MODULE}  # noqa: F401"
_TEMPLATE = Path(__file__).parent.parent / "data" / "preload.py.in"


def preload_files(draft: Draft, finder: LibraryFinder) -> dict[str, bytes]:
    """Return the preload modules and edited `__init__.py` files to write, by member name, and record the changes."""
    inventory = draft.wheel.inventory
    users = [library for library in draft.libraries.values() if finder.files_from_pip(library)]
    init_files = _outermost_packages(inventory)
    if users and not init_files:
        raise InputError(
            f"{inventory.path.name} has no package with an __init__.py, which --link-mode preload needs",
            fix="use --link-mode auto or rpath",
        )

    written: dict[str, bytes] = {}
    for init, source in read_members(inventory, init_files.values()):
        package = posixpath.dirname(init.installed_path)
        # Every package preloads for a library that is in no package.
        libraries = [library for library in users if _package_of(library, init_files) in (package, None)]
        if libraries:
            written[f"{posixpath.dirname(init.name)}/{MODULE}.py"] = _preload_module(libraries, finder)
            written[init.name] = _with_preload_import(init.name, source)

    existing = [member for member in inventory.members if member.name in written]
    for member, data in read_members(inventory, existing):
        if written.get(member.name) == data:
            del written[member.name]
    for name in sorted(written):
        message = "loads the libraries from pip first" if MODULE in name else f"imports {MODULE}"
        draft.record("write", name, message)
    return written


def _outermost_packages(inventory: Inventory) -> dict[str, WheelMember]:
    """Return the `__init__.py` of each package in site-packages that is not inside another, by its directory."""
    init_files = {
        posixpath.dirname(member.installed_path): member
        for member in inventory.members
        if member.installed_path.endswith("/__init__.py")
    }
    outermost = {}
    for folder, init in init_files.items():
        is_nested = any(str(parent) in init_files for parent in Path(folder).parents)
        if not is_nested and not folder.startswith(".."):
            outermost[folder] = init
    return outermost


def _package_of(library: Library, packages: Iterable[str]) -> str | None:
    """Return the package directory that a library is in, or None."""
    return next((folder for folder in packages if library.path.startswith(f"{folder}/")), None)


def _preload_module(libraries: list[Library], finder: LibraryFinder) -> bytes:
    """Return the source of the module that preloads what these libraries need from pip."""
    rows: list[tuple[str, tuple[str, ...]]] = []  # a file name pattern, and the directories to look in
    packages_to_import: set[str] = set()

    def add_after_its_dependencies(library: Library, file: InstalledFile, seen: set[InstalledFile]) -> None:
        """Add the rows for the files that `file` needs, and then its own row."""
        seen.add(file)
        if file.distribution and file.distribution.name == TORCH:
            # Importing torch loads its libraries.
            if finder.resolved.always_installs(TORCH):
                packages_to_import.add(TORCH)
            return
        for name in (*finder.installed_needs(file), *companion_libraries(file)):
            dependency = finder.find(library, name)
            if dependency and dependency.distribution and dependency not in seen:
                add_after_its_dependencies(library, dependency, seen)
        # nvrtc's builtins change their name with each CUDA minor.
        pattern = re.sub(r"(?<=builtins\.so\.)(\d+)\.\d+$", r"\1.*", file.name)
        rows.append((pattern, tuple(finder.possible_folders(library, file.name))))

    for library in libraries:
        for file in finder.files_from_pip(library):
            add_after_its_dependencies(library, file, seen=set())

    table = "".join(f"    {row!r},\n" for row in dict.fromkeys(rows))
    text = _TEMPLATE.read_text("utf-8").replace("@PACKAGES@", repr(sorted(packages_to_import)))
    return text.replace("@LIBRARIES@", f"[\n{table}]").encode()


def _with_preload_import(member_name: str, source: bytes) -> bytes:
    """Return the source of an `__init__.py` with the import of the preload module added as early as possible."""
    if _IMPORT.encode() in source:
        return source
    try:
        preamble_length = _count_preamble_lines(source)
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        raise InputError(
            f"cannot add an import to {member_name}: {error}", fix="use --link-mode auto or rpath"
        ) from None

    lines = source.splitlines(keepends=True)
    newline = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
    bom = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    preamble = b"".join(lines[:preamble_length]).removeprefix(bom)
    rest = b"".join(lines[preamble_length:]).removeprefix(bom)
    if preamble and not preamble.endswith((b"\n", b"\r")):
        preamble += newline
    return bom + preamble + _IMPORT.encode() + newline + rest


def _count_preamble_lines(source: bytes) -> int:
    """Return how many lines must stay at the top: the shebang, the encoding, the docstring and `__future__` imports.

    The source is tokenized and not parsed, because the rest may use syntax that is too new for this Python.
    """
    end = 0
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.NEWLINE:
            end = token.end[0]
            statement = []
        elif token.type == tokenize.COMMENT and not statement and token.start[0] <= 2:
            end = max(end, token.start[0])  # it may be a shebang or an encoding
        elif token.type not in (tokenize.ENCODING, tokenize.NL, tokenize.COMMENT):
            statement.append(token)
            if not _may_be_preamble(statement):
                break
    return end


def _may_be_preamble(statement: list[tokenize.TokenInfo]) -> bool:
    """Return whether a statement that starts with these tokens may be a docstring or a `__future__` import."""
    start = [token for token in statement if token.string != "("][:2]  # a docstring may be in parentheses
    words = [token.string for token in start]
    return words in ([], ["from"], ["from", "__future__"]) or start[0].type == tokenize.STRING
