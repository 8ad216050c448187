"""Find what a build needs and may not get: its own sources, a system header, the network, or another compiler."""

import posixpath
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from tms_wheelkit.report.model import Finding
from tms_wheelkit.scan.build_files import BuildFiles
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.paths import COMPILED, is_pattern, is_test_or_tool, kind_of
from tms_wheelkit.scan.tree import SourceTree
from tms_wheelkit.settings.values import conda_name

FOR_MISSING_SOURCE = "if the sdist left it out, build from the project's repository (git+URL@REF)"
FOR_DOWNLOAD = (
    "the build needs the network for it; without that, fetch it yourself and point the project at your copy "
    "(in CMake, with FETCHCONTENT_SOURCE_DIR_<NAME>)"
)
_CMAKE_DOWNLOAD = re.compile(r"fetchcontent_declare|externalproject_add|cpm\w*package|^\s*file DOWNLOAD")
_REMOTE_ADDRESS = re.compile(r"(?:https?|git|ssh)://|gh:|git@")
_PYTHON_DOWNLOAD = re.compile(
    r"""(?m)^[^#\n]*(\burlretrieve|\burlopen|\brequests\.get|git["', ]+clone)\b(?!\s*$)"""
)
# For each build file, a pattern whose group is named after the language that it finds.
_OTHER_LANGUAGE = {
    "pyproject.toml": r"""(?m)^[^#\n]*["'](?P<Rust>maturin|setuptools[-_]rust)\b""",
    "setup.py": r"(?m)^from (?P<Rust>setuptools_rust) import",
    "CMakeLists.txt": r"(?m)^(?i:project|enable_language)\s*\([^)#]*\b(?P<Fortran>Fortran)\b",
    "meson.build": r"(?m)^project\s*\([^)#]*'(?:(?P<Fortran>fortran)|(?P<Rust>rust))'",
}


def fix_for_language(language: str) -> str:
    """Return the fix for a project that needs a Rust or Fortran compiler."""
    return f"the toolchain has no {language} compiler: use --backend container, and install one with --before-build"


def conda_packages_with_header(header: str) -> list[str]:
    """Return the conda packages that provide a well-known system header, or none for any other header."""
    for prefix, packages in _packages_by_header_prefix().items():
        if header.startswith(prefix):
            return packages.split()
    return []


@cache
def _packages_by_header_prefix() -> dict[str, str]:
    """Load the table of well-known system headers."""
    return tomllib.loads((Path(__file__).parents[1] / "data" / "system_headers.toml").read_text("utf-8"))


def check_build_needs(
    tree: SourceTree, build: BuildFiles, sources: Mapping[str, CText], conda_packages: Iterable[str]
) -> Iterator[Finding]:
    """Yield a finding for each source file, system header, download or compiler that the build may lack."""
    yield from _missing_sources(tree, build)
    yield from _missing_system_headers(build, sources, {conda_name(package) for package in conda_packages})
    yield from _downloads(tree, build)
    yield from _other_languages(tree)


def _missing_sources(tree: SourceTree, build: BuildFiles) -> Iterator[Finding]:
    """Warn of sources that setup.py compiles and the project does not have.

    A source passes if its name is on another line too, or another file has its stem: the build may generate it.
    """
    if tree.is_one_file:
        return
    unread_folders = tuple(path for path in tree.unread if path.endswith("/"))
    stems = {posixpath.basename(path).partition(".")[0] for path in (*tree.texts, *tree.unread)}
    named = [word for word in build.words if kind_of(word.text) in COMPILED and not is_pattern(word.text)]
    mentions = {(posixpath.basename(word.text), word.line) for word in named}
    mention_counts = Counter(name for name, _ in mentions)
    for word in named:
        if posixpath.normpath(word.text).startswith(unread_folders):
            continue
        name = posixpath.basename(word.text)
        is_compiled = word.file == "setup.py" and re.search("Extension|sources", word.context)
        may_exist = mention_counts[name] > 1 or name.partition(".")[0] in stems
        if is_compiled and word.reach.possible and not may_exist:
            yield Finding(
                check="source-missing",
                severity="warning",
                file=word.file,
                line=word.line,
                subject=word.text,
                message=f"compiles {word.text}, which the source does not have",
                fix=FOR_MISSING_SOURCE,
            )


def _missing_system_headers(
    build: BuildFiles, sources: Mapping[str, CText], installed: set[str]
) -> Iterator[Finding]:
    """Note each well-known header that a surely compiled file includes, unless `installed` has its package."""
    own_files = {posixpath.basename(path) for path in sources}
    for path, source in sources.items():
        if kind_of(path) not in COMPILED or not build.source_reach(path).certain:
            continue
        for header, offset in _unconditional_includes(source):
            packages = conda_packages_with_header(header)
            if packages and installed.isdisjoint(packages) and posixpath.basename(header) not in own_files:
                flags = " ".join(f"--conda-packages {name}" for name in packages)
                message = f"includes {header}, which the toolchain lacks"
                yield _note(path, source.line_at(offset), header, message=message, fix=f"build with {flags}")


def _unconditional_includes(source: CText) -> Iterator[tuple[str, int]]:
    """Yield the header and offset of each `#include <...>` that is under no `#if`."""
    depth = 0
    for directive in source.directives:
        if directive.name.startswith("if"):
            depth += 1
        elif directive.name == "endif":
            depth -= 1
        elif directive.name == "include" and depth == 0:
            yield directive.rest.strip().removeprefix("<").partition(">")[0], directive.start


def _downloads(tree: SourceTree, build: BuildFiles) -> Iterator[Finding]:
    """Note each place where CMake or setup.py may download something."""
    for word in build.words:
        is_fetched = _CMAKE_DOWNLOAD.search(word.context) and _REMOTE_ADDRESS.match(word.text)
        if is_fetched and word.reach.possible and not is_test_or_tool(word.file):
            message = f"may download {word.shown} as it builds"
            yield _note(word.file, word.line, word.shown, message=message, fix=FOR_DOWNLOAD)
    for call in _PYTHON_DOWNLOAD.finditer(tree.texts.get("setup.py", "")):
        message = "may download something as it builds"
        yield _note("setup.py", _line_of(call), call[1], message=message, fix=FOR_DOWNLOAD)


def _other_languages(tree: SourceTree) -> Iterator[Finding]:
    """Note each main build file that asks for Rust or Fortran."""
    for path, pattern in _OTHER_LANGUAGE.items():
        match = re.search(pattern, tree.texts.get(path, ""))
        if match and match.lastgroup:
            language = match.lastgroup
            fix = fix_for_language(language)
            yield _note(path, _line_of(match), language, message=f"needs {language}", fix=fix)


def _line_of(match: re.Match[str]) -> int:
    """Return the number of the line on which a match ends."""
    return match.string.count("\n", 0, match.end()) + 1


def _note(file: str, line: int, subject: str, *, message: str, fix: str) -> Finding:
    """Return a note of the check build-needs."""
    return Finding(
        check="build-needs", severity="note", file=file, line=line, subject=subject, message=message, fix=fix
    )
