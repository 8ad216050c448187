"""Ask git about a project's directory, and copy its repository for projects whose version comes from a tag."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import process, progress
from tms_wheelkit.files import link_or_copy

# Parts of .git that are not copied. Each submodule gets a repository of its own, and a build needs none of the rest.
_NOT_COPIED = frozenset({"modules", "worktrees", "commondir", "gitdir", "hooks", "logs", "lfs"})
_SET_BY_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


@dataclass(frozen=True)
class Checkout:
    """The working tree of a git repository."""

    root: Path
    tracked: frozenset[Path] = frozenset()  # the tracked files, and every directory above one
    ignored: frozenset[Path] = frozenset()  # the topmost ignored files and directories in the project


def find_checkout(project: Path) -> Checkout | None:
    """Return the checkout that a project belongs to. One above it that tracks none of its files does not count."""
    root = next((folder for folder in (project, *project.parents) if (folder / ".git").exists()), None)
    if root is None:
        return None
    files = _ls_files(root, "--recurse-submodules")
    if files is None:
        progress.step(f"git cannot read {root} (try git status there), so no file counts as tracked")
        return None
    tracked = set(files)
    for folder in {file.parent for file in files}:
        tracked.update((folder, *folder.parents))
    if root != project and project not in tracked:
        return None
    ignored = _ls_files(project, "--others", "--ignored", "--exclude-standard", "--directory")
    return Checkout(root, frozenset(tracked), frozenset(ignored or ()))


def commit_date(folder: Path) -> int | None:
    """Return the time of the last commit in seconds since 1970, or None if git cannot tell."""
    output = (_git_output(folder, "log", "-1", "--no-show-signature", "--format=%ct") or "").strip()
    return int(output) if output.isdigit() else None


def _ls_files(folder: Path, *options: str) -> list[Path] | None:
    """Return the paths that `git ls-files` lists, or None if it fails."""
    output = _git_output(folder, "ls-files", "-z", *options)
    if output is None:
        return None
    return [folder / name for name in output.split("\0") if name]


def _git_output(folder: Path, *arguments: str) -> str | None:
    """Return what a git command prints, or None if it fails or git is not installed."""
    if not shutil.which("git"):
        return None
    result = process.capture(["git", *arguments], cwd=folder, env=environment())
    return None if result.returncode else result.stdout


def environment() -> dict[str, str]:
    """Return the environment for git, without a git hook's variables, which point at another repository."""
    return {name: value for name, value in os.environ.items() if name not in _SET_BY_HOOKS}


def copy_repository(dot_git: Path, destination: Path) -> None:
    """Copy a repository, a worktree's or a submodule's `.git` to one that stands alone."""
    git_dir = dot_git if dot_git.is_dir() else _read_pointer(dot_git, prefix="gitdir:")
    if not git_dir.is_dir():
        return
    folders = [git_dir]
    if (git_dir / "commondir").is_file():
        # A worktree's own files are copied last, so they replace those that it shares.
        folders.insert(0, _read_pointer(git_dir / "commondir"))
    destination.mkdir()
    for folder in folders:
        for entry in folder.iterdir():
            if entry.name in _NOT_COPIED or entry.suffix == ".lock":
                continue
            if entry.is_dir():
                copy = _copy_object if entry.name == "objects" else shutil.copy2
                shutil.copytree(entry, destination / entry.name, copy_function=copy, dirs_exist_ok=True)
            elif entry.is_file():
                shutil.copyfile(entry, destination / entry.name)
    for config in destination.glob("config*"):
        # These two settings say where the working tree is, and would lead back to the original.
        config.write_bytes(re.sub(rb"(?im)^\s*(?:worktree|bare)\s*=.*$", b"", config.read_bytes()))


def _read_pointer(file: Path, prefix: str = "") -> Path:
    """Return the path that a file holds after `prefix`."""
    return file.parent / os.fsdecode(file.read_bytes()).removeprefix(prefix).strip()


def _copy_object(source: str, destination: str) -> None:
    """Hard-link a git object or pack, which git never changes in place. The files in objects/info are copied."""
    if "info" in Path(source).parts[-3:-1]:
        shutil.copy2(source, destination)
    else:
        link_or_copy(source, destination)
