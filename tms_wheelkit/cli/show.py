"""`tms-wheelkit show`."""

from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.cli.output import paint, print_json
from tms_wheelkit.report import overview
from tms_wheelkit.report.github import annotation
from tms_wheelkit.settings.keys import Settings


@command(
    "show",
    examples=[
        "tms-wheelkit show wheelhouse/demo-*.whl",
        "tms-wheelkit show wheelhouse/demo-*.whl --format markdown",
    ],
)
@click.argument("wheel", type=click.Path(path_type=Path))
def show(wheel: Path, settings: Settings, output_format: str) -> None:
    """Show what a wheel holds and needs: load graph, GPUs and sizes."""
    from tms_wheelkit.verify.views import overview_of

    found = overview_of(wheel, settings)
    if output_format == "json":
        print_json(found.to_dict())
    elif output_format == "markdown":
        click.echo(overview.render_markdown(found))
    elif output_format == "github":
        click.echo(annotation("note", overview.render_text(found, lambda text, role: text), title=wheel.name))
    else:
        click.echo(overview.render_text(found, paint))
