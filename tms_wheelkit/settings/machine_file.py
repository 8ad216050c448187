"""Read the file of --machine, which is the output of `doctor --format json` on the target."""

import json
import re
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from tms_wheelkit.cuda.versions import major_of_driver
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Glibc
from tms_wheelkit.settings.keys import KEYS, Settings, as_flags, is_set, merge_settings, read_value
from tms_wheelkit.settings.text_files import read_text_file


class TargetMachine(NamedTuple):
    """What doctor found on the target machine. A field is None if doctor could not find it."""

    settings: dict[str, object]  # the facts that are also settings, as raw values
    has_large_pages: bool
    glibc: Glibc | None
    libraries: tuple[str, ...] | None  # the sonames that its loader can find


class _Python(TypedDict):
    """The part of doctor's `python` that is read."""

    version: str | None


class _Gpu(TypedDict):
    """The part of an item of doctor's `gpus` that is read."""

    code: str | None


class _Driver(TypedDict):
    """doctor's `driver`."""

    version: str
    cuda: str | None


class _DoctorOutput(TypedDict):
    """The fields of doctor's JSON that are read."""

    arch: str
    page_size: int
    glibc: NotRequired[str | None]
    python: _Python
    gpus: list[_Gpu]
    driver: _Driver | None
    libraries: NotRequired[list[str] | None]


def read_machine(file: Path) -> TargetMachine:
    """Read a machine's description, or raise an error if the file is not the output of doctor."""
    import msgspec  # imported here, because every command imports this module, and few have --machine

    text = read_text_file(file, "the machine's description")
    try:
        return _parse_machine(msgspec.convert(json.loads(text), _DoctorOutput))
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON on line {error.lineno}"
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        fault = str(error)
    raise SettingsError(
        f"{file} is not the output of doctor: {fault}",
        fix="on the target, run: tms-wheelkit doctor --format json > machine.json",
    )


def _parse_machine(facts: _DoctorOutput) -> TargetMachine:
    """Pick the facts that matter to a build or a check out of doctor's JSON. Raise ValueError for a bad one."""
    if not facts["arch"].isidentifier():  # an empty one would stand for this machine's own
        raise ValueError("`arch` is not an architecture")
    settings: dict[str, object] = {
        "arch": facts["arch"],
        "python": facts["python"]["version"],
        "gpu": [gpu["code"] for gpu in facts["gpus"] if gpu["code"]],
    }
    driver = facts["driver"]
    if driver:
        settings["driver-cuda"] = driver["cuda"] or str(major_of_driver(driver["version"]))
    glibc = None
    if glibc_text := facts.get("glibc"):
        match = re.match(r"(\d+)\.(\d+)", glibc_text)
        if not match:
            raise ValueError("`glibc` is not a version")
        glibc = (int(match[1]), int(match[2]))
    libraries = facts.get("libraries")
    return TargetMachine(
        settings,
        has_large_pages=facts["page_size"] > 4096,
        glibc=glibc,
        libraries=None if libraries is None else tuple(map(str.strip, libraries)),
    )


def with_machine(settings: Settings) -> Settings:
    """Return the settings, with values from the --machine file for those that are not set."""
    if not settings.machine:
        return settings
    values = {}
    for name, raw in read_machine(settings.machine).settings.items():
        if raw and not is_set(settings, name):
            values[name] = read_value(KEYS[name], raw, f"{settings.machine}: {name}")
    return merge_settings(as_flags(**values), settings)
