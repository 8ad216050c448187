"""Open a project's directory or an sdist, and make private copies to build in. The original is never written to."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from tms_wheelkit import cache, progress
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source import git, leftovers
from tms_wheelkit.builder.source.patches import Patch, apply_patches
from tms_wheelkit.errors import InputError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.sdist import unpack
from tms_wheelkit.settings.keys import Settings

# Above this size, something that git ignores, or that a link out of the project leads to, is data and is not copied.
LARGEST_EXTRA_BYTES = 1 << 30
COPY_FOLDER = "private-copy"


@dataclass(frozen=True)
class ProjectSource:
    """A project's files on this disk, and where they came from."""

    folder: Path  # the project's own directory, or where its sdist is unpacked or its repository cloned
    sdist: Path | None = None
    fetched: str = ""  # if it was downloaded: the file's name, or the URL and the commit
    commit: str = ""  # if it came from a git URL
    patches: tuple[Patch, ...] = ()  # applied to every copy
    # The release that was asked for, if a recipe gave a git URL for it.
    release: tuple[str, Version] | None = None

    @property
    def is_sdist(self) -> bool:
        return self.sdist is not None

    @property
    def is_temporary(self) -> bool:
        """Whether `folder` was made for this run, and is not the user's own directory."""
        return self.is_sdist or bool(self.fetched)

    def __str__(self) -> str:
        return self.fetched or str((self.sdist or self.folder).absolute())


@contextmanager
def open_source(path: Path) -> Iterator[ProjectSource]:
    """Open a project's directory, or unpack an sdist into a temporary one."""
    if not path.exists():
        raise InputError(f"{path} does not exist", fix="name a project directory, or a .tar.gz or .zip sdist")
    if path.is_dir():
        yield ProjectSource(path.resolve())
    elif path.suffix == ".whl":
        raise InputError(
            f"{path} is a wheel, which is already built", fix="use tms-wheelkit repair or verify"
        )
    else:
        with cache.scratch("sdist") as folder:
            yield ProjectSource(unpack(path, folder).resolve(), sdist=path)


def check_is_project(source: ProjectSource, folder: Path) -> None:
    """Check that `folder`, which is the source's own or its patched copy, has a pyproject.toml or a setup.py."""
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(
            f"{source} has no pyproject.toml or setup.py",
            fix="name the directory that holds one, or an sdist",
        )


def make_private_copy(source: ProjectSource, job: Job, settings: Settings, parent: Path) -> Path:
    """Copy the project to below `parent`, patch it, and return its directory there.

    A project in a subdirectory of a git repository keeps its place in it, beside the other tracked files.
    """
    checkout = None if source.is_sdist else git.find_checkout(source.folder)
    if not checkout:
        checkout = git.Checkout(source.folder)
    # Many Makefiles and setup scripts break on a space in their own path.
    safe_name = re.sub(r"[^\w.+-]", "_", checkout.root.name, flags=re.ASCII) or "root"
    top = parent / COPY_FOLDER / safe_name
    project = top / source.folder.relative_to(checkout.root)
    outputs = (settings.output_dir, settings.objects, cache.location(), parent)
    copier = _SourceCopier(
        source=source,
        checkout=checkout,
        job=job,
        outputs=[Path(os.path.realpath(folder)) for folder in outputs if folder],
        lib_dirs=[folder.resolve() for folder in settings.lib_dir],
    )
    try:
        copier.copy_folder(checkout.root, top)
        # A --lib-dir may lie inside a build tree, which was left out.
        for original, copy in lib_dirs_within(source, settings, project).items():
            if original.is_dir() and not copy.exists():
                copier.copy_folder(original.resolve(), copy)
    except PermissionError as error:
        raise InputError(
            f"cannot copy {error.filename}: {error.strerror}",
            fix="make it readable, or move it out of the project",
        ) from None
    if copier.stale_binaries:
        _report_stale_binaries(copier.stale_binaries, source)
    if source.patches:
        # The patched files are dated after all others, so that make and Cython regenerate what depends on them.
        apply_patches(source.patches, project, top, date=_newest_date(project) + 1)
    return project


def _report_stale_binaries(binaries: Sequence[Path], source: ProjectSource) -> None:
    """Tell the user which compiled files were left out of the copy."""
    message = f"Leaving out compiled files: {os.path.relpath(binaries[0], source.folder)}"
    if len(binaries) > 1:
        message += f" and {len(binaries) - 1} more"
    if not source.is_temporary:
        message += " (to keep one, track it in git or name its directory in --lib-dir)"
    progress.step(message)


def lib_dirs_within(source: ProjectSource, settings: Settings, copy: Path) -> dict[Path, Path]:
    """Map each --lib-dir that is inside the project to its place in the copy, where the build may fill it."""
    inside = (folder for folder in settings.lib_dir if folder.resolve().is_relative_to(source.folder))
    return {folder: copy / folder.resolve().relative_to(source.folder) for folder in inside}


def copy_root(project: Path) -> Path:
    """Return the top of the private copy that `project` is in: its repository's root, or the project itself."""
    for folder in (project, *project.parents):
        if folder.parent.name == COPY_FOLDER:
            return folder
    return project


def file_hashes(copy: Path) -> dict[Path, str]:
    """Return the SHA-256 of each file in a copy, or the target of each link, by its path from the copy's top."""
    top = copy_root(copy)
    return {
        file.relative_to(top): os.fspath(file.readlink()) if file.is_symlink() else sha256_of(file)
        for file in _files_in(copy)
    }


def source_sha256(source: ProjectSource, hashes: Mapping[Path, str]) -> str:
    """Return the hash of a source: its sdist's, or else one of the names and `hashes` of the copied files."""
    if source.sdist:
        return sha256_of(source.sdist)
    entries = (bytes(name) + b"\0" + os.fsencode(digest) + b"\0" for name, digest in hashes.items())
    return hashlib.sha256(b"".join(entries)).hexdigest()


def source_date(source: ProjectSource, copy: Path) -> int:
    """Return the date of a source, in seconds: that of its last commit, or else that of its newest file.

    The commit comes first because the files of each clone have other dates.
    """
    is_repository = (copy_root(copy) / ".git").is_dir() and not source.is_sdist
    commit_date = git.commit_date(copy) if is_repository else None
    return commit_date or _newest_date(copy)


def _newest_date(copy: Path) -> int:
    """Return the latest modification time of a copy's files."""
    dates = (file.lstat().st_mtime for file in _files_in(copy) if not file.is_symlink())
    return int(max(dates, default=0))


def _files_in(copy: Path) -> Iterator[Path]:
    """Yield all files and links of a project's private copy in a fixed order, except those in .git."""
    for parent, folders, names in os.walk(copy_root(copy)):
        folders[:] = sorted(name for name in folders if name != ".git")
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in sorted(names + links):
            yield Path(parent, name)


@dataclass(kw_only=True)
class _SourceCopier:
    """Copies all that git tracks, and those other files that are not outputs or leftovers of earlier builds."""

    source: ProjectSource
    checkout: git.Checkout
    job: Job
    outputs: Collection[Path]  # the directories that this tool writes to
    lib_dirs: Collection[Path]
    stale_binaries: list[Path] = field(default_factory=list)  # the compiled files that were left out
    # Those being copied now, to detect a cycle of links.
    _open_folders: list[Path] = field(default_factory=list)

    def copy_folder(self, folder: Path, destination: Path, ignored: bool = False) -> None:
        """Copy a directory recursively. `ignored` is whether git ignores it."""
        destination.mkdir(parents=True)
        destination.chmod(0o755)
        self._open_folders.append(folder)
        for path in sorted(folder.iterdir()):
            is_ignored = ignored or path in self.checkout.ignored
            if path.name == ".git" and not self.source.is_sdist:
                git.copy_repository(path, destination / path.name)
            elif path in self.checkout.tracked or self._should_copy_untracked(path, is_ignored):
                self._copy(path, destination / path.name, is_ignored)
        self._open_folders.pop()

    def _copy(self, path: Path, destination: Path, ignored: bool) -> None:
        """Copy a link, a directory or a file. A file keeps its date, and of its mode only whether it is executable."""
        if path.is_symlink():
            self._copy_link(path, destination)
        elif path.is_dir():
            self.copy_folder(path, destination, ignored)
        elif path.is_file():
            shutil.copyfile(path, destination)
            status = path.stat()
            destination.chmod(0o755 if status.st_mode & stat.S_IXUSR else 0o644)
            os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _copy_link(self, link: Path, destination: Path) -> None:
        """Copy a symbolic link so that it does not lead back to the original, which a build could then change."""
        target = Path(os.path.realpath(link))
        text = link.readlink()
        if self._is_in_copy(link) and self._is_in_copy(target):
            from_root = os.path.normpath(link.parent.relative_to(self.checkout.root) / text)
            leaves_root = from_root.startswith(("/", ".."))
            if leaves_root or not self._is_in_copy(self.checkout.root / from_root):
                destination.symlink_to(os.path.relpath(target, link.parent))
            else:
                destination.symlink_to(text)
        elif not os.path.exists(link):  # noqa: PTH110 (Path.exists raises on some broken links)
            destination.symlink_to(text)
        elif any(folder.is_relative_to(target) for folder in self._open_folders):
            progress.step(f"Leaving out {link}, a link to a directory that holds it")
        elif _is_large(target):
            destination.symlink_to(target)
        else:
            self._copy(target, destination, ignored=False)

    def _is_in_copy(self, path: Path) -> bool:
        """Return whether a path is inside the project, or is tracked elsewhere in its repository."""
        is_tracked = path in self.checkout.tracked and path.is_relative_to(self.checkout.root)
        return is_tracked or path.is_relative_to(self.source.folder)

    def _should_copy_untracked(self, path: Path, ignored: bool) -> bool:
        """Return whether to copy a path that git does not track, and note it if it is a stale binary."""
        if path in self.outputs or (path.suffix == ".whl" and path.parent in self.outputs):
            return False
        is_outside_project = not path.is_relative_to(self.source.folder)
        if is_outside_project and path.parent in self.checkout.tracked:
            return False
        if self._is_leftover(path, ignored):
            return False
        if any(lib_dir == path.parent or lib_dir.is_relative_to(path) for lib_dir in self.lib_dirs):
            return True
        if leftovers.may_be_stale_binary(path, in_sdist=self.source.is_sdist) and not path.is_dir():
            if not ignored and leftovers.is_vendored(path, self.source.folder, self.job):
                return True
            self.stale_binaries.append(path)
            return False
        if path in self.checkout.ignored and not path.is_symlink() and _is_large(path):
            progress.step(
                f"Leaving out {path}, which git ignores and is over {LARGEST_EXTRA_BYTES >> 30} GiB"
            )
            return False
        return True

    def _is_leftover(self, path: Path, ignored: bool) -> bool:
        """Return whether an earlier build or a tool left this file or directory."""
        if not path.is_dir():
            return leftovers.is_leftover_file(path)
        from_sdist = (self.source.folder / "PKG-INFO").exists()
        return leftovers.is_leftover_folder(path, ignored=ignored, from_sdist=from_sdist)


def _is_large(path: Path) -> bool:
    """Return whether a file, or a directory with all its files, is larger than LARGEST_EXTRA_BYTES."""
    total = path.stat().st_size
    for parent, _, names in os.walk(path):
        total += sum(Path(parent, name).lstat().st_size for name in names)
        if total > LARGEST_EXTRA_BYTES:
            break
    return total > LARGEST_EXTRA_BYTES
