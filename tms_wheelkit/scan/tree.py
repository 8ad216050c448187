"""The text of a project's source and build files, from a directory or straight from an sdist."""

import codecs
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tms_wheelkit.errors import InputError
from tms_wheelkit.scan.paths import Kind, kind_of
from tms_wheelkit.sdist import Member, open_sdist

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILE_BYTES = 128 << 20
MAX_TOTAL_BYTES = 2 << 30
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages", "CMakeFiles", "_skbuild", "__MACOSX"}
# A directory that holds one of these was made by a tool.
_MADE_BY_A_TOOL = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG", "meson-private"}
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GIVE_SOURCE = "give a project directory, or an sdist (.tar.gz or .zip)"

_Entry = tuple[str, int, Callable[[], bytes]]  # path, size, and how to read it
_Ignores = tuple[tuple[str, "GitIgnoreSpec"], ...]  # each with its directory, the innermost first


@dataclass
class Tree:
    """Paths are relative to the project, with forward slashes."""

    texts: dict[str, str] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # path: why. A directory's ends in a slash.
    is_one_file: bool = False

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [path for path in self.texts if kind_of(path) in kinds]


def read_tree(source: Path) -> Tree:
    tree = Tree()
    if source.is_dir():
        _fill(tree, _folder_entries(tree, source, "", ()), source)
    elif not source.is_file():
        raise InputError(f"{source} is no directory or file", fix=_GIVE_SOURCE)
    elif (source.suffix and kind_of(source.name)) or kind_of(source.name) == "recipe":
        tree.is_one_file = True
        _fill(tree, iter([(source.name, source.stat().st_size, source.read_bytes)]), source)
    else:
        _read_archive(tree, source)
    tree.texts = dict(sorted(tree.texts.items()))
    return tree


def decode(data: bytes) -> str | None:
    """The text with Unix line endings, or None for a binary file. Only ASCII matters to the checks."""
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    start = data[:4096]
    if encoding == "utf-8-sig" and b"\0" in start:
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) < len(start) / 4 or min(even, odd) > len(start) / 50:
            return None
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    text = data.decode(encoding, "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _fill(tree: Tree, entries: Iterator[_Entry], source: Path) -> None:
    total = 0
    for path, size, read in entries:
        if not kind_of(path):
            continue
        has_suffix = "." in posixpath.basename(path)
        if size > MAX_FILE_BYTES:
            if has_suffix:
                tree.unread[path] = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"
            continue
        if (total := total + size) > MAX_TOTAL_BYTES:
            raise InputError(
                f"{source} holds over {MAX_TOTAL_BYTES >> 30} GiB of source", fix="scan it in parts"
            )
        try:
            text = decode(read())
        except PermissionError:
            tree.unread[path] = "permission denied"
            continue
        if text is not None and (has_suffix or kind_of(path) != "header" or _looks_like_header(text)):
            tree.texts[path] = text


def _looks_like_header(text: str) -> bool:
    return not text.startswith("#!") and any(word in text for word in ("#ifndef ", "#pragma once"))


def _folder_entries(
    tree: Tree, folder: Path, prefix: str, ignores: _Ignores, follows_git: bool = True
) -> Iterator[_Entry]:
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except OSError as error:
        if not prefix:
            raise InputError(f"cannot read {folder}: {error.strerror}", fix="check its permissions") from None
        tree.unread[prefix] = error.strerror or "it cannot be listed"
        return
    if prefix and not _MADE_BY_A_TOOL.isdisjoint(entries) and "CMakeLists.txt" not in entries:
        return
    # An unpacked sdist holds only what was meant to be shipped, generated sources included.
    follows_git = follows_git and "PKG-INFO" not in entries
    if follows_git and ".gitignore" in entries:
        ignores = ((prefix, _read_gitignore(folder / ".gitignore")), *ignores)
    for name, entry in entries.items():
        path = prefix + _printable(name)
        if entry.is_dir(follow_symlinks=False):
            if not _is_skipped_folder(path) and not _is_ignored(f"{path}/", ignores):
                yield from _folder_entries(tree, folder / name, f"{path}/", ignores, follows_git)
        elif os.path.isdir(entry):  # noqa: PTH112
            is_wanted = not _is_skipped_folder(path) and not _is_ignored(path, ignores)
            if is_wanted and _leaves_project(folder / name, path):
                tree.unread[f"{path}/"] = "it is a link to a directory outside the project; scan that too"
        elif kind_of(name) and os.path.isfile(entry) and not _is_ignored(path, ignores):  # noqa: PTH113
            yield path, entry.stat().st_size, (folder / name).read_bytes


def _leaves_project(link: Path, path: str) -> bool:
    """`path` is the link's, from the project's top."""
    return not link.resolve().is_relative_to(link.parents[path.count("/")].resolve())


def _is_skipped_folder(path: str) -> bool:
    name = posixpath.basename(path)
    is_output = path == "build/lib" or path.startswith(("build/lib.", "build/temp."))
    return name.startswith(".") or name in _SKIPPED_FOLDERS or is_output


def _read_gitignore(path: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    def valid(line: str) -> bool:  # git passes over a malformed pattern
        try:
            GitIgnoreSpec.from_lines([line])
        except Exception:
            return False
        return True

    try:
        lines = (decode(path.read_bytes()) or "").splitlines()
    except OSError:
        lines = []
    return GitIgnoreSpec.from_lines(filter(valid, lines))


def _is_ignored(path: str, ignores: _Ignores) -> bool:
    verdicts = (spec.check_file(path.removeprefix(prefix)).include for prefix, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _read_archive(tree: Tree, source: Path) -> None:
    if source.suffix == ".whl":
        raise InputError(
            f"{source} is a wheel, which holds no source", fix="check it with tms-wheelkit verify"
        )
    tops: set[str] = set()
    with open_sdist(source) as members:
        _fill(tree, _archive_entries(members, tops), source)
    if len(tops) == 1 and (top := tops.pop()).endswith("/"):
        tree.texts = {path.removeprefix(top): text for path, text in tree.texts.items()}
        tree.unread = {path.removeprefix(top): why for path, why in tree.unread.items()}


def _archive_entries(members: Iterator[Member], tops: set[str]) -> Iterator[_Entry]:
    for member in members:
        if member.kind == "file":
            path = _printable(member.path)
            if not path.startswith(("._", "__MACOSX")):
                tops.add("".join(path.partition("/")[:2]))
            if not any(part.startswith(".") or part in _SKIPPED_FOLDERS for part in path.split("/")):
                yield path, member.size, member.read


def _printable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(name).decode("utf-8", "replace")
