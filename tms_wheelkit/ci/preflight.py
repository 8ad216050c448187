"""Before a workflow builds, refuse what could not be published, and leave out what is published already."""

from tms_wheelkit import cache, progress
from tms_wheelkit.builder import plan
from tms_wheelkit.ci import github
from tms_wheelkit.ci.matrix import MatrixBuild, unpublished_builds
from tms_wheelkit.ci.release import check_destination, check_tag_matches, version_in_tag
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.config import index_address
from tms_wheelkit.publish.published import lookup_in_list, lookup_on_index
from tms_wheelkit.publish.site import read_site
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import open_session


def builds_to_publish(
    builds: list[MatrixBuild], destination: str, *, skip_published: bool
) -> list[MatrixBuild]:
    """Return the builds to run, after checking that they could be published on "pypi" or "github"."""
    check_destination(destination)
    tag = github.pushed_tag()
    first = builds[0]
    if tag and not first.listed_as:
        if first.version and not first.settings.before_build:
            check_tag_matches(tag, first.name or "the project", first.version)
        else:  # the build, or a before-build command, may take the version from the tag
            builds = [build._replace(version=version_in_tag(tag) or build.version) for build in builds]
    if destination == "github":
        return _builds_for_github(builds, tag, skip_published=skip_published)
    if plan.wheel_names_collide(first.settings):
        # This is not refused, since a workflow may publish one of the directories on purpose.
        folders = [plan.output_folder(build.job, build.settings) for build in builds]
        names = dict.fromkeys(str(folder.relative_to(first.settings.output_dir)) for folder in folders)
        progress.step(
            f"The wheels in {join_names(names, len(names))} have the same names, so PyPI gets only those in the "
            "directory that the publishing job names. The others stay in this run's artifact"
        )
        return builds
    if not skip_published:
        return builds
    with open_session(first.settings) as session:
        indexes = session.index.sources.indexes
        if not indexes:
            return builds
        return unpublished_builds(builds, lookup_on_index(index_address(indexes[0]), session))


def _builds_for_github(
    builds: list[MatrixBuild], tag: str | None, *, skip_published: bool
) -> list[MatrixBuild]:
    """Return the builds to run for a GitHub release, after checking that the release could take their wheels.

    With `skip_published`, leave out each build whose wheel is already in the index on GitHub Pages.
    """
    for build in builds:
        plan.check_wheel_names_differ(build.settings)
        if build.version and build.version.epoch:
            raise InputError(
                f"{build.name} has version {build.version}, and GitHub renames a file with a ! in its name",
                fix="publish it elsewhere, or choose a version with no epoch",
            )
    release = github.published_release(tag) if tag else None
    assets = list(release.assets) if release else []
    if skip_published:
        with cache.in_use(), cache.scratch("pages") as scratch:
            wheels = read_site(github.check_out_site(scratch))
        if tag:  # build again any wheel that the site links to but that was deleted from this release
            url = github.assets_url(tag)
            wheels = [wheel for wheel in wheels if wheel.file in assets or not wheel.link.startswith(url)]
        builds = unpublished_builds(builds, lookup_in_list(wheels))
        if tag and builds:
            github.check_can_host_an_index()
    if release:
        new = [build for build in builds if not build.published_wheel(lambda _: assets)]
        github.check_has_room(release, len(new))
    return builds
