"""`tms-wheelkit trace`."""

from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.cli.output import print_json
from tms_wheelkit.report.github import annotation
from tms_wheelkit.settings.keys import Settings


@command(
    "trace",
    examples=[
        "tms-wheelkit trace wheelhouse/demo-*.whl",
        "tms-wheelkit trace wheelhouse/demo-*.whl demo/_C.so",
    ],
)
@click.argument("wheel", type=click.Path(path_type=Path))
@click.argument("file", required=False)
def trace(wheel: Path, file: str | None, settings: Settings, output_format: str) -> int:
    """Print the library search step by step, as LD_DEBUG=libs would.

    It starts from FILE, or from each file that nothing else in the wheel needs. Paths count from site-packages.
    """
    from tms_wheelkit.verify.views import trace_of

    found = trace_of(wheel, file, settings)
    lines = list(found.lines())
    if output_format == "json":
        print_json(found.to_dict())
    elif output_format == "markdown":
        click.echo("\n".join(f"    {line}" for line in lines))  # no name can end an indented code block
    elif output_format == "github":
        click.echo(annotation("note" if found.ok else "error", "\n".join(lines), title=wheel.name))
    else:
        click.echo("\n".join(lines).rstrip())
    return 0 if found.ok else 1
