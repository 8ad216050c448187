"""What git knows of a project folder, and a copy of its repository for versions that come from tags."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import process, progress
from tms_wheelkit.files import link_or_copy

# Submodules get repositories of their own, in place; a build has no use for the rest.
_NOT_COPIED = frozenset({"modules", "worktrees", "commondir", "gitdir", "hooks", "logs", "lfs"})


@dataclass(frozen=True)
class Checkout:
    root: Path
    tracked: frozenset[Path]  # files, and every folder above one
    ignored: frozenset[Path]  # the topmost ignored files and folders in the project


def find_checkout(project: Path) -> Checkout | None:
    """The repository that the project belongs to. One that merely lies around it does not count."""
    root = next((folder for folder in (project, *project.parents) if (folder / ".git").exists()), None)
    if root is None:
        return None
    files = _listed(root, "--recurse-submodules")
    if files is None:
        progress.step(f"git cannot read {root} (try git status there), so no file counts as tracked")
        return None
    tracked = set(files)
    for folder in {file.parent for file in files}:
        tracked.update((folder, *folder.parents))
    if root != project and project not in tracked:
        return None
    ignored = _listed(project, "--others", "--ignored", "--exclude-standard", "--directory")
    return Checkout(root, frozenset(tracked), frozenset(ignored or ()))


def commit_date(folder: Path) -> int | None:
    said = (_git(folder, "log", "-1", "--no-show-signature", "--format=%ct") or "").strip()
    return int(said) if said.isdigit() else None


def _listed(folder: Path, *options: str) -> list[Path] | None:
    said = _git(folder, "ls-files", "-z", *options)
    return None if said is None else [folder / name for name in said.split("\0") if name]


def _git(folder: Path, *arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    result = process.capture(["git", *arguments], cwd=folder, env=variables())
    return None if result.returncode else result.stdout


def variables() -> dict[str, str]:
    """Ours, without a hook's, which would point git at another repository."""
    return {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}


def copy_repository(dot_git: Path, destination: Path) -> None:
    """Make a repository that stands alone, be `dot_git` a plain one, a worktree's or a submodule's."""
    own = dot_git if dot_git.is_dir() else _pointed_at(dot_git, "gitdir:")
    if not own.is_dir():
        return
    shared = [_pointed_at(own / "commondir", "")] if (own / "commondir").is_file() else []
    destination.mkdir()
    for folder in (*shared, own):
        for entry in folder.iterdir():
            if entry.name in _NOT_COPIED or entry.suffix == ".lock":
                continue
            if entry.is_dir():
                copy = _copy_object if entry.name == "objects" else shutil.copy2
                shutil.copytree(entry, destination / entry.name, copy_function=copy, dirs_exist_ok=True)
            elif entry.is_file():
                shutil.copyfile(entry, destination / entry.name)
    for config in destination.glob("config*"):
        # These two say where the files are, and would lead back to the original.
        config.write_bytes(re.sub(rb"(?im)^\s*(?:worktree|bare)\s*=.*$", b"", config.read_bytes()))


def _pointed_at(file: Path, prefix: str) -> Path:
    return file.parent / os.fsdecode(file.read_bytes()).removeprefix(prefix).strip()


def _copy_object(source: str, destination: str) -> None:
    """git never changes an object or a pack in place, so they can be shared."""
    (shutil.copy2 if "info" in Path(source).parts[-3:-1] else link_or_copy)(source, destination)
