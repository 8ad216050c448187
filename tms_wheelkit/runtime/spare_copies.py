"""Make a private copy of parts of the cache, starting from the copy that an earlier run left.

Copying and deleting torch's 23,000 files takes seconds, and on a busy disk a minute. So a large copy is kept as a spare
when its run ends. The next run takes it, and replaces each file that has changed since it was copied.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.files import clone_file, clone_tree, remove_tree

_FEWEST_FILES_KEPT = 1000  # a smaller copy is not worth keeping as a spare
_RECORD_FILE = ".copied"
# For each copied file: the directory that it came from, its inode, and its ctime.
# Any write changes the ctime, and no program can set it.
_CopyRecord = dict[str, list[str | int]]


class Layer(NamedTuple):
    """The files to copy from one directory of a cache entry, such as an unpacked wheel."""

    part: Path
    below: str = ""  # the directory, relative to `part`
    private: bool = True  # whether the files are copied; if not, they are hard links


def copy_layers(layers: Sequence[Layer], destination: Path) -> None:
    """Copy the files of all layers to `destination`. A later layer wins, and so does a file that is there already."""
    layer_by_file: dict[str, Layer] = {}
    file_counts = {}
    for layer in layers:
        prefix = f"{layer.below}/" if layer.below else ""
        names = [name.removeprefix(prefix) for name in cache.files_of(layer.part) if name.startswith(prefix)]
        layer_by_file |= dict.fromkeys(names, layer)
        file_counts[layer.part.name] = len(names)
    # Spares are filed under their largest layer, which is usually torch.
    spares = cache.section("spares") / max(file_counts, key=file_counts.__getitem__)

    copy = destination.with_name(f"{destination.name}.new")
    earlier_record = _take_spare(spares, copy)
    record = _synchronise(copy, layer_by_file, earlier_record)
    if destination.exists():
        clone_tree(destination, copy, private=False)
        remove_tree(destination)
    copy.rename(destination)

    def keep_as_spare() -> None:
        """Move `destination` into the cache, with a list of its files, so that a later run need not copy them."""
        (destination / _RECORD_FILE).write_text(json.dumps(record))
        spares.mkdir(exist_ok=True)
        destination.rename(spares / os.urandom(8).hex())

    if len(layer_by_file) >= _FEWEST_FILES_KEPT:
        cache.before_removal(destination, keep_as_spare)


def _take_spare(spares: Path, copy: Path) -> _CopyRecord:
    """Move a copy that an earlier run left to `copy`, and return its list of files. With none, make it empty."""
    for spare in spares.glob("*"):
        with suppress(OSError):  # another run took it first
            spare.rename(copy)
            break
    copy.mkdir(parents=True, exist_ok=True)
    with suppress(OSError, ValueError):
        return dict(json.loads((copy / _RECORD_FILE).read_bytes()))
    return {}


def _synchronise(copy: Path, layer_by_file: Mapping[str, Layer], earlier_record: _CopyRecord) -> _CopyRecord:
    """Make `copy` hold exactly the layers' files, keeping those that are unchanged. Return the new record.

    Paths are plain strings here, which are much faster than Path objects.
    """
    origins = {layer: str(layer.part / layer.below) for layer in set(layer_by_file.values())}
    record: _CopyRecord = {}
    for name, entry in _walk_and_prune(str(copy), "", _parent_folders(layer_by_file)):
        if name in layer_by_file:
            origin = origins[layer_by_file[name]]
            status = entry.stat(follow_symlinks=False)
            state: list[str | int] = [origin, status.st_ino, status.st_ctime_ns]
            # Keep a copy that was not written to, and a hard link to the original.
            if earlier_record.get(name) == state or os.path.samestat(status, os.lstat(f"{origin}/{name}")):
                record[name] = state
                continue
        os.unlink(entry)

    missing = layer_by_file.keys() - record.keys()
    for folder in {name.rpartition("/")[0] for name in missing}:
        os.makedirs(f"{copy}/{folder}", exist_ok=True)
    for name in sorted(missing):
        layer = layer_by_file[name]
        origin = origins[layer]
        clone_file(f"{origin}/{name}", f"{copy}/{name}", private=layer.private)
        status = os.lstat(f"{copy}/{name}")
        record[name] = [origin, status.st_ino, status.st_ctime_ns]
    return record


def _parent_folders(files: Iterable[str]) -> set[str]:
    """Return every directory that holds one of these files, at any depth. The top directory is ""."""
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in files}:
        while folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


def _walk_and_prune(top: str, prefix: str, folders: set[str]) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Yield each file below `top/prefix`, with its path from `top`. Remove each directory not in `folders`."""
    os.chmod(f"{top}/{prefix}", 0o755)  # the last run may have changed it
    with os.scandir(f"{top}/{prefix}") as entries:
        for entry in list(entries):
            name = prefix + entry.name
            if not entry.is_dir(follow_symlinks=False):
                yield name, entry
            elif name in folders:
                yield from _walk_and_prune(top, f"{name}/", folders)
            else:
                remove_tree(Path(entry))
