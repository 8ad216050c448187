"""Files that load the same way whatever loads them, so that thousands of modules need no walk of their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from tms_wheelkit.loader.model import SearchPath, own_entries
from tms_wheelkit.loader.tree import File, Tree


class PlainFiles:
    """A file is plain if each name that it needs can mean only one file, which its own search path finds, and
    which is plain too. Neither an inherited RPATH nor the order of loading can then change anything.
    """

    def __init__(
        self,
        tree: Tree,
        is_system: Callable[[str], bool],
        by_soname: Mapping[str, Sequence[File]],
        is_of_note: Callable[[File], bool],
    ) -> None:
        """`by_soname` has the files whose soname may not be their name. None that `is_of_note` is plain."""
        self._tree, self._is_system, self._by_soname, self._is_of_note = (
            tree,
            is_system,
            by_soname,
            is_of_note,
        )
        self._reach: dict[File, frozenset[File] | None] = {}

    def reach(self, root: File) -> frozenset[File] | None:
        """All that loading it loads, itself included. None if it is not plain."""
        stack: list[tuple[File, list[File | None] | None]] = [(root, None)]
        while stack:
            file, needs = stack.pop()
            if needs is not None:
                parts = [self._reach[need] for need in needs if need]
                if None not in parts:
                    self._reach[file] = frozenset([file]).union(*filter(None, parts))
            elif file not in self._reach:
                self._reach[file] = None  # which a file on a cycle stays
                needs = list(self._needs(file))
                if None not in needs:
                    stack += [(file, needs), *((need, None) for need in needs if need)]
        return self._reach[root]

    def _needs(self, file: File) -> Iterator[File | None]:
        """None stands for anything that is not plain."""
        elf = file.elf
        if not elf or self._is_of_note(file) or (file.distribution and elf.soname not in (None, file.name)):
            yield None
            return
        path = SearchPath(self._tree, own_entries(file, self._tree))
        if any(entry.folder is None for entry in path.entries):
            yield None  # a folder of the machine may hold a rival
        for name in elf.needed:
            copies = {*self._tree.named(name), *self._by_soname.get(name, ())}
            if copies or "/" in name or not self._is_system(name):
                hit = path.first(name) if len(copies) == 1 and "/" not in name else None
                yield hit.file if hit else None
