"""Refuse a wheel that pip cannot install, since a published file is never replaced.

What only PyPI or uv refuses is left to verify, where a finding can be set aside.
"""

import csv
import zipfile
from collections.abc import Iterator
from importlib.metadata import PathDistribution

from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.metadata import Fields
from tms_wheelkit.wheel.names import collisions, name_defects
from tms_wheelkit.wheel.read import read_info_file

_SCRIPT_GROUPS = ("console_scripts", "gui_scripts")


def check_installable(inventory: Inventory) -> None:
    misplaced = {*name_defects(inventory.archive.entries), *collisions(inventory.members)}
    vital = {member.name for member in inventory.members if not member.sha256}  # those that are damaged
    vital.add(f"{inventory.dist_info}/WHEEL")
    for defect in inventory.defects:
        file = defect.file or ""
        is_vital = file in vital or file.endswith(".dist-info")
        stops_pip = defect.check == "archive-format" and (is_vital or defect in misplaced)
        if defect.fatal and stops_pip:
            raise InputError(f"{inventory.path}: {file} {defect.message}", fix=defect.fix)
    for reason in _other_reasons(inventory):
        raise InputError(
            f"pip cannot install {inventory.path}: {reason}",
            fix="correct that and build it again; tms-wheelkit verify may say more",
        )


def _other_reasons(inventory: Inventory) -> Iterator[str]:
    """Read the wheel with the standard library, as pip does, and yield what fails."""
    metadata = inventory.metadata
    if len(Fields(metadata.raw).values("Requires-Dist")) != len(metadata.requires):
        yield "a Requires-Dist cannot be parsed"
    try:
        rows = list(csv.reader(read_info_file(inventory, "RECORD").decode().splitlines()))
        if not all(rows):
            yield "RECORD has an empty line"
    except (UnicodeError, csv.Error):
        yield "RECORD is not UTF-8 CSV"
    if f"{inventory.dist_info}/RECORD" not in inventory.archive.files:
        yield "it has no RECORD"
    try:
        with zipfile.ZipFile(inventory.path) as archive:
            for name in archive.namelist():
                archive.open(name).close()  # checks its headers; its bytes have been checked
            yield from _script_faults(PathDistribution(zipfile.Path(archive, f"{inventory.dist_info}/")))
    except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
        yield f"its archive cannot be read ({error})"


def _script_faults(distribution: PathDistribution) -> Iterator[str]:
    from distlib import DistlibException, util  # type: ignore[import-untyped]

    try:
        for script in distribution.entry_points:
            if script.group in _SCRIPT_GROUPS:
                entry = util.get_export_entry(f"{script.name} = {script.value}")
                if not entry or not entry.suffix:
                    yield f"the script {script.name} is not given as module:function"
                if script.name.startswith(("/", "../")):
                    yield f"the script {script.name} lies outside the directory for scripts"
    except (TypeError, ValueError, DistlibException):
        yield "entry_points.txt cannot be parsed"
