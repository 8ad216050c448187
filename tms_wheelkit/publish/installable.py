"""Refuse a wheel that pip cannot install, since a published file is never replaced.

What only PyPI or uv refuses is left to verify, where a finding can be ignored.
"""

import csv
import zipfile
from collections.abc import Iterator
from importlib.metadata import PathDistribution

from distlib import DistlibException  # type: ignore[import-untyped]
from distlib.util import get_export_entry  # type: ignore[import-untyped]

from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.names import collision_defects, name_defects
from tms_wheelkit.wheel.read import read_dist_info_file

_SCRIPT_GROUPS = ("console_scripts", "gui_scripts")


def check_installable(inventory: Inventory) -> None:
    """Raise InputError for the first fault of a wheel that would stop pip."""
    bad_names = {*name_defects(inventory.archive.entries), *collision_defects(inventory.members)}
    damaged = {member.name for member in inventory.members if not member.sha256}
    for defect in inventory.defects:
        file = defect.file or ""
        is_essential = file == f"{inventory.dist_info}/WHEEL" or file.endswith(".dist-info")
        stops_pip = is_essential or file in damaged or defect in bad_names
        if defect.fatal and defect.check == "archive-format" and stops_pip:
            raise InputError(f"{inventory.path}: {file} {defect.message}", fix=defect.fix)
    for reason in _reasons_pip_fails(inventory):
        raise InputError(
            f"pip cannot install {inventory.path}: {reason}",
            fix="correct that and build it again; tms-wheelkit verify may say more",
        )


def _reasons_pip_fails(inventory: Inventory) -> Iterator[str]:
    """Read the wheel with the standard library, as pip does, and yield a reason for each part that fails."""
    metadata = inventory.metadata
    if len(MetadataFields(metadata.raw).values("Requires-Dist")) != len(metadata.requires):
        yield "a Requires-Dist cannot be parsed"
    try:
        rows = list(csv.reader(read_dist_info_file(inventory, "RECORD").decode().splitlines()))
        if not all(rows):
            yield "RECORD has an empty line"
    except (UnicodeError, csv.Error):
        yield "RECORD is not UTF-8 CSV"
    if f"{inventory.dist_info}/RECORD" not in inventory.archive.files:
        yield "it has no RECORD"
    try:
        with zipfile.ZipFile(inventory.path) as archive:
            for name in archive.namelist():
                archive.open(name).close()  # this checks the member's headers; its bytes were checked earlier
            yield from _script_faults(PathDistribution(zipfile.Path(archive, f"{inventory.dist_info}/")))
    except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
        yield f"its archive cannot be read ({error})"


def _script_faults(distribution: PathDistribution) -> Iterator[str]:
    """Yield a reason for each script in entry_points.txt that pip could not write."""
    try:
        for script in distribution.entry_points:
            if script.group in _SCRIPT_GROUPS:
                entry = get_export_entry(f"{script.name} = {script.value}")
                if not entry or not entry.suffix:
                    yield f"the script {script.name} is not given as module:function"
                if script.name.startswith(("/", "../")):
                    yield f"the script {script.name} lies outside the directory for scripts"
    except (TypeError, ValueError, DistlibException):
        yield "entry_points.txt cannot be parsed"
