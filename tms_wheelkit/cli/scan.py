"""`tms-wheelkit scan`."""

import os
from dataclasses import replace
from pathlib import Path

import click

from tms_wheelkit.cli.frame import command
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.keys import Settings


@command(
    "scan",
    examples=[
        "tms-wheelkit scan",
        "tms-wheelkit scan moolib-0.0.9b0.tar.gz",
        "tms-wheelkit scan --strict --ignore 'x86-intrinsic:third_party/*' --format github",
    ],
)
@click.argument("source", type=click.Path(path_type=Path), default=".")
def scan(settings: Settings, output_format: str, source: Path) -> Report:
    """Find what will break on aarch64, before compiling.

    SOURCE is a project folder, an sdist or one file. Nothing in it is run.
    """
    from tms_wheelkit.scan.run import scan_source

    report = scan_source(source, settings)
    if output_format == "github" and source.is_dir():
        # GitHub places an annotation by its path from the working folder.
        folder = Path(os.path.relpath(source))
        moved = (replace(one, file=one.file and (folder / one.file).as_posix()) for one in report.findings)
        report = replace(report, findings=tuple(moved))
    return report
