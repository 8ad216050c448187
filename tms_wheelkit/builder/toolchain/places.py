"""The folders of one run, spelt so that tools can take them and no result depends on them."""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.nvcc_wrapper import packaged_text
from tms_wheelkit.runtime.host import words, write_script

_PLAIN = re.compile(r"[\w./+@-]+")


@dataclass(frozen=True)
class Places:
    """The folders that differ from run to run, whose names must reach neither a key nor an object file."""

    attempt: Path  # the real path of each
    source: Path  # the top of the copy
    cache: Path
    cache_spellings: tuple[str, ...]

    @classmethod
    def of(cls, attempt: Path, source: Path, site_packages: Path) -> "Places":
        # A name for the copy that is the same whatever the project's folder is called.
        (attempt / "source").symlink_to(source.relative_to(attempt))
        # And one for torch's headers that is the same for every Python. relative.sh uses it.
        (attempt / "packages").symlink_to(site_packages.relative_to(attempt))
        real = cache.location().resolve()
        spellings = dict.fromkeys(
            [str(cache.location()), str(real), with_plain_paths(f"{cache.location()}/").rstrip("/")]
        )
        return cls(attempt.resolve(), source.resolve(), real, tuple(spellings))

    @property
    def plain_attempt(self) -> Path:
        """As the build's variables spell it."""
        return Path(self.spellings(self.attempt)[-1])

    def spellings(self, folder: Path) -> list[str]:
        if not folder.is_relative_to(self.cache):
            return [str(folder)]
        return [str(Path(top, folder.relative_to(self.cache))) for top in self.cache_spellings]

    @property
    def from_attempt(self) -> dict[Path, str]:
        """The way to each, the innermost first."""
        return {
            self.source: "source",
            self.attempt: ".",
            self.cache: os.path.relpath(self.cache, self.attempt),
        }

    @property
    def prefix_maps(self) -> list[str]:
        """For __FILE__ and debug information. The last that matches counts."""
        names = {self.cache: "/cache", self.attempt: "/build", self.source: "/build/source"}
        return [
            f"-ffile-prefix-map={each}={name}"
            for folder, name in names.items()
            for each in self.spellings(folder)
        ]

    @property
    def shell_code(self) -> str:
        """Defines `relative`."""
        cases = "".join(
            f"{words(each)}/*) path=$cache${{path#{words(each)}}} ;; " for each in self.cache_spellings
        )
        return "\n".join(
            [
                f"attempt={words(self.attempt)} source={words(self.source)} cache={words(self.cache)}",
                f"attempt_to_cache={words(self.from_attempt[self.cache])}",
                f"respell() {{ case $path in {cases}esac; }}",
                packaged_text("relative.sh"),
            ]
        )


def write_nvcc_host(path: Path, gcc: Path, places: Places) -> Path:
    """Line markers name each header, and cicc copies them into -lineinfo. sed makes them relative."""
    edits = [
        rf's:^\(# [0-9]* "\){_as_pattern(name)}/:\1@UP@{relative}/:'
        for folder, relative in places.from_attempt.items()
        for name in places.spellings(folder)
    ]
    script = '"$to_attempt"'.join(map(words, ";".join(edits).split("@UP@")))
    return write_script(
        path,
        places.shell_code,
        f'run_gcc() {{ {words(gcc)} "$@"; }}',
        f'make_relative() {{ LC_ALL=C sed -i "/^# /{{"{script}";}}" "$1"; }}',
        packaged_text("nvcc_host.sh"),
    )


def write_nvlink(path: Path, places: Places) -> Path:
    """nvlink writes its -L folders into a note in its output."""
    return write_script(
        path,
        places.shell_code,
        "for argument do shift; case $argument in -L/*) path=${argument#-L}; relative; argument=-L$path ;; esac",
        '    set -- "$@" "$argument"',
        "done",
        'exec "$0-real" "$@"',
    )


def _as_pattern(text: str) -> str:
    return re.sub(r"([][.*^])", r"\\\1", text)


def with_plain_paths(text: str) -> str:
    """`text` with the cache's path replaced by a link to it, if it has spaces: nvcc and Makefiles do not quote."""
    location = cache.location()
    if _PLAIN.fullmatch(str(location)) or not (links := _private_folder()):
        return text
    link = links / hashlib.sha256(bytes(location)).hexdigest()[:10]
    with suppress(FileExistsError):
        link.symlink_to(location)
    return text.replace(f"{location}/", f"{link}/")


def _private_folder() -> Path | None:
    for parent in filter(_PLAIN.fullmatch, (tempfile.gettempdir(), "/tmp")):
        folder = Path(parent, f"tms-wheelkit-{os.getuid()}")
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
            # Another user could have made it first, to choose our compilers.
            if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
                return folder
    return None
