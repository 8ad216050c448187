"""Fetch and patch a source, and read its project, its settings and its recipe."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source.copy import ProjectSource, check_is_project, make_private_copy
from tms_wheelkit.builder.source.fetch import SourceArgument, fetch_source
from tms_wheelkit.builder.source.patches import read_patch
from tms_wheelkit.builder.source.project import Project, read_project
from tms_wheelkit.builder.source.recipes import Recipe, find_recipe
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.settings.keys import Settings, with_values
from tms_wheelkit.settings.sources import with_project_settings


class SourceDetails(NamedTuple):
    """A source, and everything that was read from it."""

    source: ProjectSource
    project: Project
    settings: Settings  # the user's, over the project's own
    recipe: Recipe | None


def read_source(
    argument: SourceArgument | ProjectSource, given: Settings, cleanup: ExitStack
) -> SourceDetails:
    """Fetch, patch and read a source, which stays on disk until `cleanup` closes. `given` are the user's settings."""
    fetched = cleanup.enter_context(fetch_source(argument, given))
    source, folder, settings = _patch(fetched, given, cleanup)
    project = read_project(folder)
    name, version = source.release or (project.name, project.version)
    recipe = find_recipe(name, version, settings)
    if recipe and recipe.settings.patch and not settings.patch:
        source, folder, settings = _patch(fetched, with_values(given, patch=recipe.settings.patch), cleanup)
        project = read_project(folder)
    check_is_project(source, folder)
    return SourceDetails(source, project, settings, recipe)


def _patch(
    source: ProjectSource, given: Settings, cleanup: ExitStack
) -> tuple[ProjectSource, Path, Settings]:
    """Return the source with its patches, the directory to read the project from, and the settings found there."""
    read_settings = partial(with_project_settings, given, source.folder, temporary=source.is_temporary)
    settings = given if given.patch else read_settings()
    if not settings.patch:
        return source, source.folder, settings
    source = replace(source, patches=tuple(map(read_patch, settings.patch)))
    # A patch may change the targets, so they are not known yet. Any job will do, because it only decides
    # which vendored libraries are copied.
    any_job = Job("aarch64", DEFAULT_CUDA, PythonVersion.running())
    copy = make_private_copy(source, any_job, settings, cleanup.enter_context(cache.scratch("patched")))
    return source, copy, read_settings(patched=copy)
