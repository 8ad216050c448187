"""tms-wheelkit build"""

from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.keys import Settings


@command(
    "build",
    examples=[
        "tms-wheelkit build --arch aarch64 --cuda 13.0",
        "tms-wheelkit build demo-1.0.tar.gz --arch aarch64,x86_64 --python 3.12,3.13 --gpu gh200",
        "tms-wheelkit build --cuda 12.8,13.0 --merge-cuda --env 'DEMO_CUDA_MAJOR={cuda_major}'",
    ],
)
@click.argument("source", type=click.Path(path_type=Path), default=".")
def build(source: Path, settings: Settings, output_format: str) -> Report:
    """Build, repair and verify wheels.

    SOURCE is a project folder (default: this one) or an sdist. It is never changed.
    """
    from tms_wheelkit.build.run import build_wheels

    return build_wheels(source, settings)
