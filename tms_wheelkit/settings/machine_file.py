"""Read the file of --machine, which is the output of `doctor --format json` on the target."""

import json
from pathlib import Path
from typing import Any, NamedTuple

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


def read_machine(file: Path) -> TargetMachine:
    """Read a machine's description, or raise an error if the file is not the output of doctor."""
    try:
        return _parse_machine(json.loads(read_text_file(file, "the machine's description")))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        detail = (
            f": it is not valid JSON on line {error.lineno}"
            if isinstance(error, json.JSONDecodeError)
            else ""
        )
        raise SettingsError(
            f"{file} is not the output of doctor{detail}",
            fix="on the target, run: tms-wheelkit doctor --format json > machine.json",
        ) from None


def _parse_machine(facts: Any) -> TargetMachine:
    """Pick the facts that matter to a build or a check out of doctor's JSON."""
    libraries = facts.get("libraries")
    # An empty architecture would stand for this machine's own, and a text would be read as a list of letters.
    if not facts["arch"].isidentifier() or not isinstance(libraries, list | None):
        raise ValueError
    settings = {
        "arch": facts["arch"],
        "python": facts["python"]["version"],
        "gpu": [gpu["code"] for gpu in facts["gpus"] if gpu["code"]],
    }
    driver = facts["driver"]
    if driver:
        settings["driver-cuda"] = driver["cuda"] or str(major_of_driver(driver["version"]))
    glibc = None
    if facts.get("glibc"):
        major, minor = facts["glibc"].split(".")[:2]
        glibc = (int(major), int(minor))
    if libraries is not None:
        libraries = tuple(map(str.strip, libraries))
    return TargetMachine(
        settings, has_large_pages=facts["page_size"] > 4096, glibc=glibc, libraries=libraries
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
