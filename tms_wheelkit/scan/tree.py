"""Read a project's source and build files into memory, from a directory or straight from an sdist."""

import codecs
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from tms_wheelkit.errors import InputError
from tms_wheelkit.scan.paths import FileKind, kind_of
from tms_wheelkit.sdist import SdistMember, open_sdist

MAX_FILE_BYTES = 128 << 20
MAX_TOTAL_BYTES = 2 << 30
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages", "CMakeFiles", "_skbuild", "__MACOSX"}
# A directory that holds one of these is a virtual environment, a build directory or a cache.
_GENERATED_FOLDER_MARKS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG", "meson-private"}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GIVE_SOURCE = "give a project directory, or an sdist (.tar.gz or .zip)"

# The .gitignore files that apply, each with its directory, the innermost first.
_GitIgnores = tuple[tuple[str, GitIgnoreSpec], ...]


class _SourceFile(NamedTuple):
    """A file in a directory or an archive that has not been read yet."""

    path: str
    size: int
    read: Callable[[], bytes]


@dataclass
class SourceTree:
    """The text of a project's files. Paths are relative to the project, with forward slashes."""

    texts: dict[str, str] = field(default_factory=dict)
    # Why each of these could not be read. A directory's path ends in a slash.
    unread: dict[str, str] = field(default_factory=dict)
    is_one_file: bool = False

    def of_kind(self, *kinds: FileKind) -> list[str]:
        """Return the paths of the files that are of one of these kinds."""
        return [path for path in self.texts if kind_of(path) in kinds]


def read_tree(source: Path) -> SourceTree:
    """Read the source and build files of a directory, an sdist or a single file."""
    tree = SourceTree()
    kind = kind_of(source.name)
    if source.is_dir():
        _read_files(tree, _walk_folder(tree, source), source)
    elif not source.is_file():
        raise InputError(f"{source} is no directory or file", fix=_GIVE_SOURCE)
    elif (source.suffix and kind) or kind == "line-based":
        tree.is_one_file = True
        _read_files(tree, [_SourceFile(source.name, source.stat().st_size, source.read_bytes)], source)
    else:
        _read_archive(tree, source)
    tree.texts = dict(sorted(tree.texts.items()))
    return tree


def _read_files(tree: SourceTree, files: Iterable[_SourceFile], source: Path) -> None:
    """Add the text of each source or build file to `tree`, within the size limits."""
    total = 0
    for path, size, read in files:
        if not kind_of(path):
            continue
        has_suffix = "." in posixpath.basename(path)
        if size > MAX_FILE_BYTES:
            if has_suffix:
                tree.unread[path] = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"
            continue
        total += size
        if total > MAX_TOTAL_BYTES:
            raise InputError(
                f"{source} holds over {MAX_TOTAL_BYTES >> 30} GiB of source", fix="scan it in parts"
            )
        try:
            text = _decode(read())
        except PermissionError:
            tree.unread[path] = "permission denied"
            continue
        if text is not None and (has_suffix or kind_of(path) != "header" or _looks_like_header(text)):
            tree.texts[path] = text


def _decode(data: bytes) -> str | None:
    """Return a file's text with Unix line endings, or None for a binary file. Only ASCII matters to the checks."""
    encoding = _guess_encoding(data)
    if not encoding:
        return None
    text = data.decode(encoding, "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def _guess_encoding(data: bytes) -> str | None:
    """Return a file's encoding, or None for a binary file."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    if b"\0" not in start:
        return "utf-8-sig"
    # ASCII text in UTF-16 has a zero in every second byte, and nowhere else.
    even_zeros = start[0::2].count(0)
    odd_zeros = start[1::2].count(0)
    if max(even_zeros, odd_zeros) < len(start) / 4 or min(even_zeros, odd_zeros) > len(start) / 50:
        return None
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"


def _looks_like_header(text: str) -> bool:
    """Return whether a file with no suffix has an include guard and is not a script."""
    return not text.startswith("#!") and ("#ifndef " in text or "#pragma once" in text)


def _walk_folder(
    tree: SourceTree, folder: Path, prefix: str = "", ignores: _GitIgnores = (), uses_gitignore: bool = True
) -> Iterator[_SourceFile]:
    """Yield the files to scan below `folder`, whose path in the project is `prefix`.

    A directory that cannot be walked is noted in `tree.unread`.
    """
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except OSError as error:
        if not prefix:
            raise InputError(f"cannot read {folder}: {error.strerror}", fix="check its permissions") from None
        tree.unread[prefix] = error.strerror or "it cannot be listed"
        return
    if prefix and not _GENERATED_FOLDER_MARKS.isdisjoint(entries) and "CMakeLists.txt" not in entries:
        return
    # An unpacked sdist holds only what was meant to be shipped, generated sources included.
    uses_gitignore = uses_gitignore and "PKG-INFO" not in entries
    if uses_gitignore and ".gitignore" in entries:
        ignores = ((prefix, _read_gitignore(folder / ".gitignore")), *ignores)
    for name, entry in entries.items():
        path = prefix + _printable(name)
        if entry.is_dir(follow_symlinks=False):
            if not _is_skipped_folder(path) and not _is_ignored(f"{path}/", ignores):
                yield from _walk_folder(tree, folder / name, f"{path}/", ignores, uses_gitignore)
        elif os.path.isdir(entry):  # noqa: PTH112
            is_wanted = not _is_skipped_folder(path) and not _is_ignored(path, ignores)
            if is_wanted and _links_outside_project(folder / name, path):
                tree.unread[f"{path}/"] = "it is a link to a directory outside the project; scan that too"
        elif kind_of(name) and os.path.isfile(entry) and not _is_ignored(path, ignores):  # noqa: PTH113
            yield _SourceFile(path, entry.stat().st_size, (folder / name).read_bytes)


def _links_outside_project(link: Path, path_in_project: str) -> bool:
    """Return whether a symbolic link points outside the project."""
    project = link.parents[path_in_project.count("/")]
    return not link.resolve().is_relative_to(project.resolve())


def _is_skipped_folder(path: str) -> bool:
    """Return whether a directory is hidden, or is known by its name to hold a tool's output."""
    name = posixpath.basename(path)
    is_setuptools_output = path == "build/lib" or path.startswith(("build/lib.", "build/temp."))
    return name.startswith(".") or name in _SKIPPED_FOLDERS or is_setuptools_output


def _read_gitignore(path: Path) -> GitIgnoreSpec:
    """Parse a .gitignore file. Malformed patterns are skipped, as git skips them."""
    try:
        text = _decode(path.read_bytes()) or ""
    except OSError:
        text = ""
    return GitIgnoreSpec.from_lines(line for line in text.splitlines() if _is_valid_pattern(line))


def _is_valid_pattern(line: str) -> bool:
    """Return whether pathspec accepts a line of .gitignore."""
    try:
        GitIgnoreSpec.from_lines([line])
    except Exception:
        return False
    return True


def _is_ignored(path: str, ignores: _GitIgnores) -> bool:
    """Return whether git ignores a path. The innermost .gitignore that matches it decides."""
    for folder, spec in ignores:
        is_ignored = spec.check_file(path.removeprefix(folder)).include
        if is_ignored is not None:
            return is_ignored
    return False


def _read_archive(tree: SourceTree, source: Path) -> None:
    """Read an sdist into `tree`. If all its files are in one directory, paths start inside that directory."""
    if source.suffix == ".whl":
        raise InputError(
            f"{source} is a wheel, which holds no source", fix="check it with tms-wheelkit verify"
        )
    top_names: set[str] = set()
    with open_sdist(source) as members:
        _read_files(tree, _walk_archive(members, top_names), source)
    if len(top_names) != 1:
        return
    top = top_names.pop()
    if top.endswith("/"):
        tree.texts = {path.removeprefix(top): text for path, text in tree.texts.items()}
        tree.unread = {path.removeprefix(top): why for path, why in tree.unread.items()}


def _walk_archive(members: Iterator[SdistMember], top_names: set[str]) -> Iterator[_SourceFile]:
    """Yield an archive's files to scan. Add its top-level names to `top_names`, directories with a slash."""
    for member in members:
        if member.kind != "file":
            continue
        path = _printable(member.path)
        if not path.startswith(("._", "__MACOSX")):
            top, slash, _ = path.partition("/")
            top_names.add(top + slash)
        if not any(part.startswith(".") or part in _SKIPPED_FOLDERS for part in path.split("/")):
            yield _SourceFile(path, member.size, member.read)


def _printable(name: str) -> str:
    """Return a file's name with any bytes that are not UTF-8 replaced."""
    return os.fsencode(name).decode("utf-8", "replace")
