"""`tms-wheelkit verify`."""

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.keys import Settings


@command(
    "verify",
    examples=[
        "tms-wheelkit verify wheelhouse --gpu gh200,gb10",
        "tms-wheelkit verify torch-memory-saver==0.0.10 --format json",
    ],
)
@click.argument("wheels", metavar="WHEEL...", nargs=-1, required=True, type=click.Path())
def verify(wheels: tuple[str, ...], settings: Settings, output_format: str) -> Report:
    """Say whether wheels will install, load and run on their target.

    A folder stands for its wheels, and name==version for a published release.
    """
    from tms_wheelkit.verify.run import verify_wheels

    return verify_wheels(wheels, settings)
