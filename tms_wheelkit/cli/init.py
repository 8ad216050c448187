"""`tms-wheelkit init`."""

from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.report.words import one_line
from tms_wheelkit.settings.keys import Settings


@command(
    "init",
    examples=["tms-wheelkit init", "tms-wheelkit init --cuda 12.8 --native-arm --uses OWNER/NAME@TAG"],
    formats=(),
)
@click.argument("source", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--uses",
    metavar="OWNER/NAME@REF",
    help="tms-wheelkit's repository on GitHub, for the workflow. Default: the one it was installed from.",
)
def init(source: Path, uses: str | None, settings: Settings) -> None:
    """Write settings and a release workflow into a project. Nothing is overwritten."""
    from tms_wheelkit.ci.init import REF_VARIABLE, REPOSITORY_VARIABLE, init_project
    from tms_wheelkit.ci.origin import Origin, installed_origin

    origin = Origin.parse(uses) if uses else installed_origin()
    _, workflow, *_ = outcomes = init_project(source, settings, origin)
    for outcome in outcomes:
        note = f": {outcome.note}" if outcome.note else ""
        click.echo(one_line(f"{'Wrote' if outcome.written else 'Kept'} {outcome.path}{note}"))
    if workflow.written and origin:
        click.echo(f"The workflow takes tms-wheelkit from {origin.repository} at {origin.ref}.")
    elif workflow.written:
        click.echo(
            "This tms-wheelkit was not installed from GitHub, so the workflow must be told where it is.\n"
            f"Set the repository variables {REPOSITORY_VARIABLE} (OWNER/NAME) and {REF_VARIABLE} (a tag)."
        )
    click.echo(
        "Next: tms-wheelkit build --dry-run" + ("" if source == Path() else f" in {one_line(str(source))}")
    )
