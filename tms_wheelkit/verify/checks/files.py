"""Check the files as they are installed: execute bits, debug information, and clashes with other packages."""

import ast
import posixpath
import re
from collections.abc import Iterator, Sequence
from zipfile import ZipFile

from tms_wheelkit.analysis.file_modes import is_on_path, programs_without_execute_bit
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.python_syntax import parse_source, source_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.index.model import IndexFile, ResolvedPackage
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import counted, human_size, join_names
from tms_wheelkit.verify.findings import RUN_REPAIR, CheckOutcome, finding, note
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.names import TESTS_AND_DOCS, installed_path
from tms_wheelkit.wheel.read import read_members

_LARGEST_SOURCE = 2 << 20
_LARGEST_NAMESPACE_INIT = 8 << 10  # room for a licence
_LEAST_DEBUG_INFO = 256 << 10
_CODE_FILE = re.compile(r"\.(py|so(\.[^/]*)?)$")
_NAMESPACE_STATEMENT = re.compile(r"pkgutil|extend_path|pkg_resources|declare_namespace|__future__")


def check_execute_bits(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Check that pip installs each of the wheel's programs with its execute bit."""
    programs = programs_without_execute_bit(inventory)
    if not programs:
        return
    python_files = [
        member
        for member in inventory.members
        if member.name.endswith(".py") and member.size <= _LARGEST_SOURCE
    ]
    sources = {member.name: text for member, text in read_members(inventory, python_files)}
    for program in programs:
        severity, remark = _judge_missing_bit(program, sources)
        yield finding(
            severity,
            "not-executable",
            program.name,
            f"is a program, but pip installs it without its execute bit{remark}",
            fix=f"chmod +x it before the wheel is packed, or {RUN_REPAIR}",
        )


def _judge_missing_bit(program: WheelMember, sources: dict[str, bytes]) -> tuple[Severity, str]:
    """Return the severity of a program's missing execute bit, and a remark on the Python file that uses it."""
    if is_on_path(program):
        return "error", ""
    if TESTS_AND_DOCS.search(program.name):
        return "note", ""
    name = re.escape(posixpath.basename(program.name).encode())
    name_in_string = re.compile(rb"""["'/]%b["'{]""" % name)
    users = [file for file, text in sources.items() if name_in_string.search(text)]
    # The name may be put together at run time, so if no file has it, any file may be the one that calls chmod.
    for file in users or sources:
        if b"chmod" in sources[file]:
            severity: Severity = "note" if users else "warning"
            return severity, f"; {file} may set it, where the user can write there"
    if users:
        return "error", f", and {users[0]} names it"
    return "warning", ""


def check_debug_info(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Note debug information that makes up a third or more of the unpacked wheel."""
    sizes = {each.name: each.elf.debug_size for each in inventory.members if each.elf and each.elf.debug_size}
    debug = sum(sizes.values())
    whole = sum(member.size for member in inventory.members)
    if debug >= max(whole // 3, _LEAST_DEBUG_INFO):
        largest_first = sorted(sizes, key=lambda name: sizes[name], reverse=True)
        yield note(
            "debug-info",
            None,
            f"debug information is {human_size(debug)} of the {human_size(whole)} that the wheel unpacks to, "
            f"in {join_names(largest_first, 2)}",
            fix="compile without -g, or pass --strip to build or repair",
        )


def check_file_conflicts(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Check that no required package installs one of the wheel's paths with other contents."""
    return conflicts_with(wheel, wheel.resolved.distributions)


def conflicts_with(wheel: WheelAnalysis, others: Sequence[ResolvedPackage]) -> Iterator[CheckOutcome]:
    """Yield a finding for each of these packages that installs one of the wheel's paths with other contents.

    Installers overwrite files silently, so the order of installation decides which copy stays.
    """
    members_by_top: dict[str, list[WheelMember]] = {}
    for member in wheel.inventory.members:
        members_by_top.setdefault(member.installed_path.partition("/")[0], []).append(member)
    for other in others:
        try:
            paths = list(_conflicting_paths(wheel, other, members_by_top))
        except (NotCached, UnusableFile):
            yield Skipped(check="file-conflict", reason=f"the list of {other.name}'s files could not be read")
            continue
        if paths:
            yield conflict_finding(other, paths, is_optional=wheel.resolved.is_only_in_an_extra(other))


def conflict_finding(other: ResolvedPackage, paths: list[str], *, is_optional: bool) -> Finding:
    """Create the finding for the paths that both the wheel and another package install, naming the worst first."""
    used = [path for path in paths if _is_used_at_run_time(path)]
    code = list(filter(is_used_code, paths))
    severity: Severity = "note"
    if code and not is_optional:
        severity = "error"
    elif used:
        severity = "warning"

    first, *more = dict.fromkeys([*code, *used, *paths])
    message = f"is also installed by {other.name} {other.version}, with other contents"
    if more:
        verb = "is" if len(more) == 1 else "are"
        message += f"; so {verb} {counted(len(more), 'more file')}"
    fix = "ship each file in one of the two packages only; as it is, the one installed last wins"
    return finding(severity, "file-conflict", first, message, subject=other.name, fix=fix)


def is_used_code(path: str) -> bool:
    """Return whether an installed file is a module or library that a package may load."""
    return _is_used_at_run_time(path) and _CODE_FILE.search(path) is not None


def _is_used_at_run_time(path: str) -> bool:
    """Return whether an installed file can matter to a package, unlike a README or tests/ in site-packages."""
    if TESTS_AND_DOCS.match(path) or ".pyc" in path:
        return False
    return "/" in path or _CODE_FILE.search(path) is not None


def _conflicting_paths(
    wheel: WheelAnalysis, other: ResolvedPackage, members_by_top: dict[str, list[WheelMember]]
) -> Iterator[str]:
    """Yield the wheel's installed paths that another package also installs, with another size or checksum."""
    other_wheel = wheel.index.file_of(other)
    for top in wheel.index.layout(other_wheel).top_level_names:
        if top not in members_by_top:
            continue
        checksums = wheel.index.checksums(other_wheel, top)
        for member in members_by_top[top]:
            if member.installed_path not in checksums:
                continue
            size, crc = checksums[member.installed_path]
            differs = (size, crc) != (member.size, member.crc)
            if differs and not _is_shared_namespace_init(wheel, member, other_wheel, size):
                yield member.installed_path


def _is_shared_namespace_init(
    wheel: WheelAnalysis, member: WheelMember, other_wheel: IndexFile, other_size: int
) -> bool:
    """Return whether both wheels' copies of a file are a namespace package's __init__.py, so that either will do."""
    path = member.installed_path
    if not path.endswith("/__init__.py") or max(member.size, other_size) > _LARGEST_NAMESPACE_INIT:
        return False
    if not all(declares_namespace(text) for _, text in read_members(wheel.inventory, [member])):
        return False
    if other_size == 0:
        return True

    def other_declares_namespace(archive: ZipFile) -> bool:
        names = [name for name in archive.namelist() if installed_path(name) == path]
        return all(declares_namespace(archive.read(name)) for name in names)

    def read_other_wheel() -> bool:
        """Return whether the other wheel's copy of the file only declares a namespace package."""
        return wheel.index.read_archive(other_wheel, other_declares_namespace)

    return bool(wheel.index.cached_fact(other_wheel, f"namespace {path}", read_other_wheel))


def declares_namespace(source: bytes) -> bool:
    """Return whether an __init__.py does nothing, or only extends the package's path."""
    tree = parse_source(source)
    if not tree:
        return False
    for statement in tree.body:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        does_nothing = is_docstring or isinstance(statement, ast.Pass)
        if not does_nothing and not _NAMESPACE_STATEMENT.search(source_of(statement)):
            return False
    return True


ARCHIVE_CHECKS = (check_execute_bits, check_debug_info)
BINARY_CHECKS = (check_file_conflicts,)
