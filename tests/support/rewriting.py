"""Shared by the tests of the wheel writer."""

import zipfile

from tests.support.installing import installs
from tms_wheelkit.wheel.inventory import WheelChanges
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import rewrite_wheel

PURE = "py3-none-any"
INFO = "demo-1.0.dist-info"


def rewritten(wheel, folder="out", jobs=None, **changes):
    """The Inventory of the new wheel, which is put in a folder beside the old one."""
    destination = wheel.parent / folder / wheel.name
    return rewrite_wheel(read_wheel(wheel), WheelChanges(**changes), destination, jobs=jobs)


def repacked(wheel, change=lambda entry, data: data, *, extra=(), wrap=lambda file: file):
    """Pack a wheel again in place. `change` may alter an entry, and returns its data or None to drop it."""
    with zipfile.ZipFile(wheel) as archive:
        members = [(entry, archive.read(entry)) for entry in archive.infolist()]
    with wheel.open("wb") as file, zipfile.ZipFile(wrap(file), "w") as archive:
        for entry, data in members:
            if (data := change(entry, data)) is not None:
                archive.writestr(entry, data)
        for name, data in extra:
            archive.writestr(name, data)
    return wheel


def install(installer, wheel, target):
    assert installs(installer, target, wheel)
    return target
