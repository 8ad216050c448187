"""`tms-wheelkit repair`."""

from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.keys import Settings


@command(
    "repair",
    examples=[
        "tms-wheelkit repair dist/*.whl -o wheelhouse",
        "tms-wheelkit repair dist --lib-dir /opt/acl/lib --dry-run",
    ],
)
@click.argument("wheels", metavar="WHEEL...", nargs=-1, required=True, type=click.Path(path_type=Path))
def repair(wheels: tuple[Path, ...], settings: Settings, output_format: str) -> Report:
    """Make wheels built anywhere load from pip's NVIDIA packages, then verify them.

    A folder stands for its wheels. The inputs are never changed.
    """
    from tms_wheelkit.repair.run import RepairRequest, repair_batch
    from tms_wheelkit.verify.inputs import wheels_in

    found = dict.fromkeys(wheel for path in wheels for wheel in wheels_in(path))
    return repair_batch([RepairRequest(wheel, settings) for wheel in found])
