"""Translate the name given to --cpu into the names that gcc and the emulator use."""

import re
import tomllib
from dataclasses import dataclass

from tms_wheelkit import process
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import DATA
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.host import clean_environment, once_per_session
from tms_wheelkit.runtime.machine import EVERY_FEATURE
from tms_wheelkit.session import Session
from tms_wheelkit.settings.values import BASELINE_CPU, did_you_mean

_TABLE = DATA / "cpus.toml"
# gcc and qemu know these CPUs by the same name.
_KNOWN_TO_QEMU = re.compile(r"a64fx|cortex-a(35|53|55|57|72|76|78ae|710)|neoverse-(n1|n2|v1)")


@dataclass(frozen=True)
class Cpu:
    """One CPU, as gcc's -mcpu and qemu's -cpu name it."""

    mcpu: str
    qemu: str


@once_per_session
def find_cpu(name: str, session: Session) -> Cpu:
    """Return the CPU that --cpu names. Raise an error if the real gcc does not take the name."""
    table = tomllib.loads(_TABLE.read_text("utf-8"))
    if name in table:
        candidates = table[name]["mcpu"]
        qemu_name = table[name]["qemu"]
    else:
        candidates = [name]
        qemu_name = name if _KNOWN_TO_QEMU.fullmatch(name) else EVERY_FEATURE
    gcc = provision_compilers("aarch64", session).cc
    for mcpu in candidates:
        command = [str(gcc), f"-mcpu={mcpu}", "-fsyntax-only", "-xc", "/dev/null"]
        result = process.capture(command, env=clean_environment() | {"LC_ALL": "C"})
        if result.returncode == 0:
            return Cpu(mcpu, qemu_name)

    own_names = [BASELINE_CPU, *table]
    match = re.search(r"valid arguments are: ([^;\n]*)", result.stderr)
    gcc_names = match[1].split() if match else []
    if "feature modifier" in result.stderr:
        fix = f"after a +, write one of {', '.join(gcc_names)}"
    else:
        fix = f"use {', '.join(own_names)} or a name for -mcpu; {did_you_mean(name, own_names + gcc_names)}"
    raise SettingsError(f"--cpu {name} is no CPU that gcc knows", fix=fix)
