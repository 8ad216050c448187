"""The user's patches, applied by git to a private copy."""

import codecs
import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.errors import InputError

_MAKE_ONE = "make it with git diff, git format-patch or diff -u"
_CRLF_HEADER = re.compile(rb"(?m)^(?:diff --git |@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@).*\r$")
_SPACED_HEADER = re.compile(rb"(?m)^--- [^\t\n]* \r?\n\+\+\+ [^\t\n]* \r?\n@@ ")
_ENCODED_MAIL = re.compile(rb"(?im)^Content-Transfer-Encoding: *(quoted-printable|base64)")


@dataclass(frozen=True)
class Patch:
    path: Path
    sha256: str  # of the file as it is saved
    text: bytes = field(repr=False)


def read_patch(path: Path) -> Patch:
    """As bytes, since the lines of a source file may be in any encoding."""
    try:
        saved = path.read_bytes()
        is_wide = saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = saved.decode("utf-16").encode() if is_wide else saved.removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"cannot read the patch {path}: {error.strerror}", fix="check the path") from None
    except UnicodeError:
        raise InputError(f"the patch {path} is damaged UTF-16", fix="save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"the patch {path} is empty", fix=_MAKE_ONE)
    if b"\0" in text[:8]:
        raise InputError(f"the patch {path} is not UTF-8 text", fix="unpack it, or save it as UTF-8")
    if b"\n" not in text and b"\r" in text:
        raise InputError(f"the patch {path} has CR alone for line ends", fix="save it with LF or CRLF")
    if _SPACED_HEADER.search(text):
        raise InputError(f"the lines of the patch {path} have gained trailing spaces", fix=_MAKE_ONE)
    if encoded := _ENCODED_MAIL.search(text):
        raise InputError(
            f"the patch {path} is a mail in {encoded[1].decode()}", fix="decode it with git mailinfo"
        )
    if not text.endswith(b"\n"):
        text += b"\r\n" if _CRLF_HEADER.match(text) or b"\r\n+++ " in text else b"\n"
    return Patch(path, hashlib.sha256(saved).hexdigest(), text)


def apply_patches(patches: Sequence[Patch], project: Path, top: Path, date: int) -> None:
    """`top` is the root of the project's repository, or the project. What is patched gets `date`."""
    with cache.scratch("patch") as scratch:
        for patch in patches:
            for path in _apply(patch, scratch / "patch", project, top):
                if path.is_file() and not path.is_symlink():
                    # Neither the clock nor the umask may reach the wheel.
                    path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
                    os.utime(path, (date, date))


def _apply(patch: Patch, file: Path, project: Path, top: Path) -> list[Path]:
    # CRLF on git's own lines is an editor's doing, and hides which line ends the patched files have.
    texts = (
        [patch.text.replace(b"\r\n", b"\n"), patch.text] if _CRLF_HEADER.search(patch.text) else [patch.text]
    )
    file.write_bytes(texts[0])
    listed = _git_apply(file, project, "--numstat", "-z")
    if listed.returncode:
        raise InputError(f"{patch.path} is not a patch that git can read: {_said(listed)}", fix=_MAKE_ONE)
    names = [entry.split("\t", 2)[2] for entry in listed.stdout.split("\0") if entry]
    folder = _starting_folder(names, project, top)
    for text in texts:
        file.write_bytes(text)
        if not _git_apply(file, folder).returncode:
            return [folder / name for name in names]
    file.write_bytes(texts[0])
    raise _refusal(patch, file, folder)


def _starting_folder(names: Sequence[str], project: Path, top: Path) -> Path:
    """For a project in a subfolder, git writes paths from the repository's root, and diff from the project."""
    from_top = any(
        not os.path.lexists(project / name)
        and (os.path.lexists(top / name) or (top / name).is_relative_to(project))
        for name in names
    )
    return top if from_top else project


def _refusal(patch: Patch, file: Path, folder: Path) -> InputError:
    failed = _git_apply(file, folder, "--check")
    hunks = re.findall(r"(?m)^error: patch failed: (.*):(\d+)$", failed.stderr)
    cause = "; ".join(f"the hunk at line {line} of {name} does not match" for name, line in hunks)
    if not _git_apply(file, folder, "--check", "--reverse").returncode:
        fix = "the source has this change already, so leave the patch out"
    elif not hunks:
        fix = "write its paths as a/PATH and b/PATH, from the project's directory"
    elif not _git_apply(file, folder, "--check", "--ignore-whitespace").returncode:
        fix = "only spaces, tabs or line ends (CRLF) differ, so give it those of the source"
    else:
        fix = "make it again, against this version of the source"
    return InputError(f"the patch {patch.path} does not apply: {cause or _said(failed)}", fix=fix)


def _said(result: "subprocess.CompletedProcess[str]") -> str:
    lines = (re.sub(r'^(?:error|fatal): | \(allow with ".*', "", line) for line in result.stderr.splitlines())
    return "; ".join(lines)


def _git_apply(file: Path, folder: Path, *options: str) -> "subprocess.CompletedProcess[str]":
    """With no repository: in one, git passes over the files outside the working folder without a word."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    # The user's settings for whitespace and line ends would change the result.
    env |= dict.fromkeys(("GIT_DIR", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"), os.devnull) | {"LC_ALL": "C"}
    git = ["git", "-c", f"core.attributesFile={os.devnull}", "-c", "core.autocrlf=false"]
    return process.capture(
        [*git, "apply", "--whitespace=nowarn", *options, "--", file.absolute()], cwd=folder, env=env
    )
