"""--cpu: what a name means to gcc and to the emulator."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.host import clean_environment, once_in_a_session
from tms_wheelkit.runtime.machine import EVERY_FEATURE
from tms_wheelkit.session import Session
from tms_wheelkit.settings.values import BASELINE_CPU, suggest

_TABLE = Path(__file__).parent.parent / "data" / "cpus.toml"
# gcc and qemu both know these by the same name.
_EMULATED = re.compile(r"a64fx|cortex-a(35|53|55|57|72|76|78ae|710)|neoverse-(n1|n2|v1)")


@dataclass(frozen=True)
class Cpu:
    mcpu: str
    qemu: str


@once_in_a_session
def find_cpu(name: str, session: Session) -> Cpu:
    """Refuses a name that the real gcc does not take."""
    table = tomllib.loads(_TABLE.read_text("utf-8"))
    entry = table.get(name, {"mcpu": [name], "qemu": name if _EMULATED.fullmatch(name) else EVERY_FEATURE})
    gcc = provision_compilers("aarch64", session).cc
    for mcpu in entry["mcpu"]:
        command = [str(gcc), f"-mcpu={mcpu}", "-fsyntax-only", "-xc", "/dev/null"]
        done = process.capture(command, env=clean_environment() | {"LC_ALL": "C"})
        if not done.returncode:
            return Cpu(mcpu, entry["qemu"])
    ours = [BASELINE_CPU, *table]
    valid = re.search(r"valid arguments are: ([^;\n]*)", done.stderr)
    known = valid[1].split() if valid else []
    if "feature modifier" in done.stderr:
        fix = f"after a +, write one of {', '.join(known)}"
    else:
        fix = f"use {', '.join(ours)} or a name for -mcpu; {suggest(name, [*ours, *known])}"
    raise SettingsError(f"--cpu {name} is no CPU that gcc knows", fix=fix)
