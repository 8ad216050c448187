"""Turn what the user named (a path, a requirement or a git URL) into a source on this disk."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit import progress
from tms_wheelkit.builder.source.copy import ProjectSource, open_source
from tms_wheelkit.builder.source.git_url import GIT_URL_FORM, clone
from tms_wheelkit.builder.source.recipes import Recipe, find_recipe
from tms_wheelkit.errors import InputError, WheelkitError
from tms_wheelkit.index import selection
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.repository import find_repository
from tms_wheelkit.index.selection import preferred_sdist
from tms_wheelkit.net import NotCached
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.report.remedies import BuildFromSource, describe_remedy
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

# A SOURCE of the build command: a path or, if it is a string, possibly a requirement or a git+ URL.
SourceArgument = str | os.PathLike[str]
# Names that are valid for a project, but are surely meant as a file or an unpacked sdist.
_FILE_NAME = re.compile(
    r"(?i).*(?:\.(?:tar|t?gz|bz2|xz|zst|zip|whl|git|toml|cfg|py|txt|patch|diff)|-v?\d+\.\d.*)"
)
_GIT_URL = re.compile(r"(?:[\w.-]+\s*@\s*)?git\+(.*)", re.DOTALL)


def fetch_source(
    argument: SourceArgument | ProjectSource, settings: Settings
) -> AbstractContextManager[ProjectSource]:
    """Return a context in which a path, git+ URL or requirement is a source on disk. An existing path wins."""
    if isinstance(argument, ProjectSource):
        return nullcontext(argument)
    if not isinstance(argument, str) or os.path.lexists(argument or "."):
        return open_source(Path(argument))
    if git_url := _GIT_URL.fullmatch(argument):
        return clone(git_url[1], offline=settings.offline)
    if "://" in argument or argument.startswith("git@"):
        raise InputError(
            f"{argument} is an address, but not a git+ one",
            fix=f"write a repository as {GIT_URL_FORM}; download an sdist, and name the file",
        )
    if requirement := _as_requirement(argument):
        return _fetch_release(requirement, settings)
    return open_source(Path(argument))  # which reports that there is no such path


def _as_requirement(text: str) -> Requirement | None:
    """Parse a requirement, or return None for a mistyped path, which must not fetch and run a stranger's project."""
    requirement = parse_requirement(text)
    if not requirement or requirement.url:
        return None
    if not requirement.specifier and _FILE_NAME.fullmatch(requirement.name):
        return None
    return requirement


@contextmanager
def _fetch_release(requirement: Requirement, settings: Settings) -> Iterator[ProjectSource]:
    """Fetch the newest release that meets a requirement: from its recipe's git URL, or else as its sdist."""
    if requirement.marker:
        raise InputError(f"the source {requirement} has a marker", fix="leave out the ; and what follows")
    name, specifier = requirement.name, requirement.specifier
    pythons = settings.python or (PythonVersion.running(),)
    with open_session(settings) as session:
        release = selection.newest_release(session.index.listing(name), specifier, pythons)
        version = release[0].version if release else selection.pinned_version(specifier)
        recipe = find_recipe(name, version, settings)
        if version and recipe and recipe.source:
            with fetch_recipe_source(recipe, version, settings) as source:
                yield source
            return
        sdist = preferred_sdist(release)
        if not sdist:
            raise _no_sdist_error(requirement, release, session.index)
        warning = ", which is yanked" if sdist.yanked else ""
        progress.step(f"Taking {sdist.filename} from the index{warning}")
        path = session.index.download(sdist)
    with open_source(path) as source:
        yield replace(source, fetched=path.name)


@contextmanager
def fetch_recipe_source(recipe: Recipe, version: Version, settings: Settings) -> Iterator[ProjectSource]:
    """Clone a release from the git URL in its recipe."""
    assert recipe.source
    with fetch_source(recipe.source.replace("{version}", str(version)), settings) as source:
        yield replace(source, release=(recipe.name, version))


def _no_sdist_error(requirement: Requirement, release: Sequence[IndexFile], index: Index) -> WheelkitError:
    """Return the error that says why a requirement has no sdist. `release` has the files of its newest release.

    An older sdist is offered and never taken, because nobody wants one from years ago without asking.
    """
    name, specifier = requirement.name, requirement.specifier
    files = index.files(name)
    if not index.listing(name).complete:
        return NotCached(f"an sdist of {name}{specifier}")
    if not files:
        return InputError(
            f"{name} does not exist, as a path or as a project on the index",
            fix="check the name and --index-url",
        )
    with_sdist = sorted(
        {file.version for file in files if not file.is_wheel and not file.yanked}, reverse=True
    )

    if release:
        version = release[0].version
        message = f"{name} {version} has only wheels on the index"
        if with_sdist:
            message += f" ({name}=={with_sdist[0]} is the newest with an sdist)"
        if repository := find_repository(index, name, version):
            remedy = BuildFromSource(name, version, flags=(), has_sdist=False, repository=repository)
            return InputError(message, fix=describe_remedy(remedy), remedy=remedy)
        return InputError(
            message, fix=f"its metadata names no repository; if you know it, build {GIT_URL_FORM}"
        )

    matching = [file for file in files if specifier.contains(file.version, prereleases=True)]
    if not matching:
        fix = f"build it as {GIT_URL_FORM}"
        if with_sdist:
            fix = f"it has sdists of {join_names(map(str, with_sdist), 5)}"
        return InputError(f"the index has no {name}{specifier}", fix=fix)

    newest = max(matching, key=lambda file: (not file.yanked, file.version))
    if newest.yanked and not selection.is_pinned(specifier):
        return InputError(
            f"every release of {name}{specifier} is yanked",
            fix=f"to build one, name {name}=={newest.version}",
        )
    return InputError(
        f"{name} {newest.version} requires Python {newest.requires_python}",
        fix="name such a one with --python, or another release",
    )
