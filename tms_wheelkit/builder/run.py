"""The build command's entry points, which choose between building sources and building a set (`-r`)."""

import os
from collections.abc import Sequence

from tms_wheelkit.builder.build_sources import build_sources
from tms_wheelkit.builder.source.fetch import SourceArgument
from tms_wheelkit.errors import Interrupted
from tms_wheelkit.report.model import Report, merge_reports
from tms_wheelkit.settings.keys import Settings, refuse_flags
from tms_wheelkit.settings.machine_file import with_machine
from tms_wheelkit.verify.run import recording_failure


def build_wheels(source: str | os.PathLike[str] | None = None, settings: Settings | None = None) -> Report:
    """Build, repair and verify the wheels of a project folder, an sdist, a requirement or a git+ URL.

    The default is this directory. With the setting `requirement`, fill the output directory for those files.
    `settings` win over the project's own. A failure is the report's `error`; wheels that were built before
    it are still finished.
    """
    sources = [] if source is None else [source]
    report = run_build_command(sources, settings or Settings())
    if isinstance(report.error, Interrupted):
        # Ctrl-C must stop the calling program too.
        raise KeyboardInterrupt(str(report.error))
    return report


def run_build_command(sources: Sequence[SourceArgument], settings: Settings) -> Report:
    """Run the build command: build these sources or, with -r, the set that they are added to."""
    failures: list[Report] = []
    with recording_failure(failures):
        settings = with_machine(settings)
        if settings.requirement:
            # Imported here, because it would slow down every build without -r.
            from tms_wheelkit.builder.stack.run import build_stack

            return build_stack(sources, settings)
        refuse_flags(settings, "extra group relax skip", "is for -r")
        return build_sources(sources or ["."], settings)
    return merge_reports("build", failures)
