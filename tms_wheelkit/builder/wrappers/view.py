"""How a build sees the files that are written for it."""

import sys
from dataclasses import dataclass
from pathlib import Path, PurePath

from tms_wheelkit.builder.nvcc_wrapper import Words, packaged_text
from tms_wheelkit.runtime.host import words, write_executable


@dataclass(frozen=True)
class View:
    """By default as this process does. A container has the attempt's folder under another path."""

    python: str = sys.executable
    moved: tuple[Path, PurePath] | None = None  # a folder, and where the build finds it

    def path(self, path: PurePath) -> PurePath:
        if self.moved and path.is_relative_to(self.moved[0]):
            return self.moved[1] / path.relative_to(self.moved[0])
        return path

    def words(self, *arguments: str | PurePath) -> str:
        return words(*(self.path(each) if isinstance(each, PurePath) else each for each in arguments))

    def program(self, name: str, folder: Path) -> Words:
        """The command for one of our Python scripts, of which `folder` gets a copy."""
        return self.python, "-IS", write_executable(folder / name, packaged_text(name))


AS_HERE = View()
