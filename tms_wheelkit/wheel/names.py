"""The names of a wheel's members: where each is installed, and which names installers cannot handle."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from tms_wheelkit.wheel.archive import ZipEntry
from tms_wheelkit.wheel.inventory import Defect, WheelMember

_ENVIRONMENT = "../../../"  # the environment's directory, seen from lib/python3.X/site-packages
_SCHEMES = {
    "purelib": "",
    "platlib": "",
    "scripts": f"{_ENVIRONMENT}bin/",
    "headers": f"{_ENVIRONMENT}include/",
    "data": _ENVIRONMENT,
}
_ABSOLUTE = re.compile(r"(?:[A-Za-z]:)?[/\\]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_VARIANT = re.compile(r"(?:[^-]+-){4,5}(?:any|[\w.]*linux_?[\w.]*|win\w+|macosx[\w.]+)-([0-9a-z._]+)\.whl")
TESTS_AND_DOCS = re.compile(r"(^|/)(tests?|test_?data|docs?|examples?|samples?|benchmarks?)/")
LIBRARY_NAME = re.compile(r"\.so(\.[^/]*)?$")
_SONAME = re.compile(r"\.so(\.\d+)*$")
_LONGEST_LINK = 4096
_LONGEST_PART = 255
_LONGEST_PATH = 4096
_RENAME = "rename it in the project and build the wheel again"


def installed_path(name: str) -> str:
    """Return the path at which a member is installed, relative to site-packages."""
    name = posixpath.normpath(name)
    top, _, rest = name.partition("/")
    if top.endswith(".data"):
        scheme, _, below = rest.partition("/")
        if scheme in _SCHEMES and below:
            return _SCHEMES[scheme] + below
    return name


def name_defects(entries: Iterable[ZipEntry]) -> Iterator[Defect]:
    """Yield a defect for each entry that has an unsafe or invalid name, or is a symlink."""
    for entry in entries:
        problem = _name_problem(entry)
        if problem:
            message, fix = problem
            yield Defect(check="archive-format", file=entry.name, message=message, fix=fix)
        elif entry.is_symlink and entry.size <= _LONGEST_LINK:
            yield Defect(
                check="archive-format",
                file=entry.name,
                message="is a symbolic link, which installers write as a text file holding the target's name",
                fix="ship the file itself; run tms-wheelkit repair if the link leads to a file of the wheel",
                fatal=bool(_SONAME.search(entry.name)),
                is_link=True,
            )


def _name_problem(entry: ZipEntry) -> tuple[str, str] | None:
    """Return the message and the fix for an entry's unsafe or invalid name, or None if the name is fine."""
    # A wheel may have 250,000 members, so a quick test comes before each slow one.
    name = entry.name
    if _ABSOLUTE.match(name) or (".." in name and ".." in re.split(r"[/\\]", name)):
        return (
            "has a name that escapes the directory it is installed in",
            "do not install this wheel; build it again with relative names that have no '..'",
        )
    if not name.isprintable() and _CONTROL.search(name):
        return "has a control character in its name, which PyPI refuses", _RENAME
    if not name.isascii() and name.encode() != entry.raw_name:
        return "has a name that is not UTF-8, which PyPI refuses", _RENAME
    if len(entry.raw_name) > _LONGEST_PART:
        longest_part = max(map(len, entry.raw_name.split(b"/")))
        if len(entry.raw_name) >= _LONGEST_PATH or longest_part > _LONGEST_PART:
            return "has a name too long for Linux file systems", _RENAME
    if entry.is_directory:
        return None
    if name.rpartition("/")[2] in ("", "."):
        return "is a file with no name", _RENAME
    if name.partition("/")[0].endswith(".data") and installed_path(name) == posixpath.normpath(name):
        return (
            "is not in a directory of .data that installers know, so they refuse the wheel",
            f"move it below one of {', '.join(_SCHEMES)}",
        )
    return None


def collision_defects(members: Iterable[WheelMember]) -> Iterator[Defect]:
    """Yield a defect for each member that is installed at another's path, or where a folder must be."""
    owners: dict[str, WheelMember] = {}
    for member in members:
        other = owners.setdefault(member.installed_path, member)
        if other is not member:
            yield Defect(
                check="archive-format",
                file=member.name,
                message=f"is installed at the same path as {other.name}",
                fix="ship only one of them",
                fatal=member.sha256 != other.sha256,
            )
    folders: set[str] = set()
    for path in owners:
        if len(path) >= _LONGEST_PATH:  # reported by name_defects, and slow to take apart
            continue
        folder = path.rpartition("/")[0]
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    for path in sorted(folders & owners.keys()):
        yield Defect(
            check="archive-format",
            file=owners[path].name,
            message="is both a file and a directory",
            fix=_RENAME,
        )


def module_path(path: str) -> str:
    """Return a module's path without its suffixes: demo/_C for demo/_C.abi3.so."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def variant_label(filename: str) -> str | None:
    """Return the label that a wheel variant (draft PEPs 817 and 825) has after its platform tag."""
    match = _VARIANT.fullmatch(filename)
    return match[1] if match else None
