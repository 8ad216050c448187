"""`tms-wheelkit matrix`."""

import json
from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.sources import with_project_settings


@command(
    "matrix",
    examples=[
        "tms-wheelkit matrix --arch aarch64,x86_64 --cuda 12.8,13.0 --native-arm",
        'echo "matrix=$(tms-wheelkit matrix)" >> "$GITHUB_OUTPUT"',
    ],
    formats=("json",),
)
@click.argument("source", default=".", type=click.Path(exists=True, path_type=Path))
def matrix(source: Path, settings: Settings, output_format: str) -> None:
    """Print the configured builds as a GitHub Actions matrix, on one line."""
    from tms_wheelkit.build.source import open_source
    from tms_wheelkit.ci.matrix import github_matrix

    if source.is_file():
        with open_source(source) as sdist:
            settings = with_project_settings(settings, sdist.folder, temporary=True)
    click.echo(json.dumps(github_matrix(settings)))
