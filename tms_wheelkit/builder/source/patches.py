"""Read the user's patches, and apply them with git to a private copy of the source."""

import codecs
import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.errors import InputError

_HOW_TO_MAKE_A_PATCH = "make it with git diff, git format-patch or diff -u"
_CRLF_HEADER = re.compile(rb"(?m)^(?:diff --git |@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@).*\r$")
_HEADER_WITH_TRAILING_SPACES = re.compile(rb"(?m)^--- [^\t\n]* \r?\n\+\+\+ [^\t\n]* \r?\n@@ ")
_ENCODED_MAIL = re.compile(rb"(?im)^Content-Transfer-Encoding: *(quoted-printable|base64)")


@dataclass(frozen=True)
class Patch:
    """A patch file. Its text is kept as bytes, because the lines of a source file may be in any encoding."""

    path: Path
    sha256: str  # of the file as it is saved
    text: bytes = field(repr=False)


def read_patch(path: Path) -> Patch:
    """Read a patch, and undo what an editor may have done to it: UTF-16, a byte order mark, no last newline."""
    try:
        saved = path.read_bytes()
        is_utf16 = saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = saved.decode("utf-16").encode() if is_utf16 else saved.removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"cannot read the patch {path}: {error.strerror}", fix="check the path") from None
    except UnicodeError:
        raise InputError(f"the patch {path} is damaged UTF-16", fix="save it as UTF-8") from None
    _check_not_damaged(path, text)
    if not text.endswith(b"\n"):
        uses_crlf = _CRLF_HEADER.match(text) or b"\r\n+++ " in text
        text += b"\r\n" if uses_crlf else b"\n"
    return Patch(path, hashlib.sha256(saved).hexdigest(), text)


def _check_not_damaged(path: Path, text: bytes) -> None:
    """Check for the kinds of damage that cannot be undone, and that git would report badly or not at all."""
    if not text.strip():
        raise InputError(f"the patch {path} is empty", fix=_HOW_TO_MAKE_A_PATCH)
    if b"\0" in text[:8]:
        raise InputError(f"the patch {path} is not UTF-8 text", fix="unpack it, or save it as UTF-8")
    if b"\n" not in text and b"\r" in text:
        raise InputError(f"the patch {path} has CR alone for line ends", fix="save it with LF or CRLF")
    if _HEADER_WITH_TRAILING_SPACES.search(text):
        raise InputError(
            f"the lines of the patch {path} have gained trailing spaces", fix=_HOW_TO_MAKE_A_PATCH
        )
    if encoded := _ENCODED_MAIL.search(text):
        raise InputError(
            f"the patch {path} is a mail in {encoded[1].decode()}", fix="decode it with git mailinfo"
        )


def apply_patches(patches: Sequence[Patch], project: Path, top: Path, date: int) -> None:
    """Apply patches in order, and give the patched files the modification time `date`.

    `top` is the root of the project's repository, or the project itself if it has none.
    """
    with cache.scratch("patch") as scratch:
        for patch in patches:
            for path in _apply_patch(patch, scratch / "patch", project, top):
                if path.is_file() and not path.is_symlink():
                    # Neither the clock nor the umask may affect the wheel.
                    path.chmod(0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)
                    os.utime(path, (date, date))


def _apply_patch(patch: Patch, scratch_file: Path, project: Path, top: Path) -> list[Path]:
    """Apply one patch, and return the paths that it touched."""
    variants = [patch.text]
    if _CRLF_HEADER.search(patch.text):
        # An editor converted the whole patch to CRLF, so the patched files may have either kind of line end.
        variants.insert(0, patch.text.replace(b"\r\n", b"\n"))

    scratch_file.write_bytes(variants[0])
    listed = _git_apply(scratch_file, project, "--numstat")
    if listed.returncode:
        raise InputError(
            f"{patch.path} is not a patch that git can read: {_git_errors(listed)}", fix=_HOW_TO_MAKE_A_PATCH
        )
    names = [_unquoted(line.split("\t", 2)[2]) for line in listed.stdout.splitlines()]
    folder = _base_folder(names, project, top)

    for text in variants:
        scratch_file.write_bytes(text)
        if not _applies(scratch_file, folder, "--check"):
            continue
        applied = _git_apply(scratch_file, folder)
        if applied.returncode:
            raise InputError(
                f"git cannot write the files of the patch {patch.path}: {_git_errors(applied)}",
                fix="check their names and modes in the patch, and that the disk has room",
            )
        return [folder / name for name in names]
    scratch_file.write_bytes(variants[0])
    raise _does_not_apply_error(patch, scratch_file, folder)


def _unquoted(name: str) -> str:
    """Return a path that git printed. git writes an unusual one in quotes, with an escape for each odd byte."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(codecs.decode(name[1:-1], "unicode_escape").encode("latin-1"))


def _base_folder(names: Sequence[str], project: Path, top: Path) -> Path:
    """Return the directory that a patch's paths start from: the repository's root for git, the project for diff."""
    for name in names:
        fits_top = os.path.lexists(top / name) or (top / name).is_relative_to(project)
        if fits_top and not os.path.lexists(project / name):
            return top
    return project


def _does_not_apply_error(patch: Patch, file: Path, folder: Path) -> InputError:
    """Return the error for a patch that does not apply, with the likeliest reason."""
    failed = _git_apply(file, folder, "--check")
    hunks = re.findall(r"(?m)^error: patch failed: (.*):(\d+)$", failed.stderr)
    cause = "; ".join(f"the hunk at line {line} of {name} does not match" for name, line in hunks)
    if _applies(file, folder, "--check", "--reverse"):
        fix = "the source has this change already, so leave the patch out"
    elif not hunks:
        fix = "write its paths as a/PATH and b/PATH, from the project's directory"
    elif _applies(file, folder, "--check", "--ignore-whitespace"):
        fix = "only spaces, tabs or line ends (CRLF) differ, so give it those of the source"
    else:
        fix = "make it again, against this version of the source"
    return InputError(f"the patch {patch.path} does not apply: {cause or _git_errors(failed)}", fix=fix)


def _git_errors(result: subprocess.CompletedProcess[str]) -> str:
    """Return git's error messages on one line, without their prefixes and their hints about git's options."""
    lines = (re.sub(r'^(?:error|fatal): | \(allow with ".*', "", line) for line in result.stderr.splitlines())
    return "; ".join(lines)


def _applies(file: Path, folder: Path, *options: str) -> bool:
    """Run `git apply`, and return whether it succeeded."""
    return _git_apply(file, folder, *options).returncode == 0


def _git_apply(file: Path, folder: Path, *options: str) -> subprocess.CompletedProcess[str]:
    """Run `git apply` in `folder`, with no repository and none of the user's git settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    # Inside a repository, git silently skips the files that are outside the working directory.
    env["GIT_DIR"] = os.devnull
    # The user's settings for whitespace and line ends would change the result.
    env["GIT_CONFIG_GLOBAL"] = env["GIT_CONFIG_SYSTEM"] = os.devnull
    env["LC_ALL"] = "C"
    git = ["git", "-c", f"core.attributesFile={os.devnull}", "-c", "core.autocrlf=false"]
    return process.capture(
        [*git, "apply", "--whitespace=nowarn", *options, "--", file.absolute()], cwd=folder, env=env
    )
