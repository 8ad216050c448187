"""Load device code on this machine's GPUs. The driver does not care which CPU a fatbin was built for."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import process
from tms_wheelkit.errors import ToolError
from tms_wheelkit.runtime.host import once_in_a_session
from tms_wheelkit.runtime.probe import ending
from tms_wheelkit.session import Session

_PROBE = [sys.executable, "-IS", str(Path(__file__).with_name("device_probe.py"))]
_LISTING_SECONDS = 60
_LOADING_SECONDS = 1800  # the driver may have to compile PTX


class Device(NamedTuple):
    number: int
    name: str
    sm: int


@once_in_a_session
def devices_here(session: Session) -> list[Device]:
    """Return one GPU of each compute capability. There are none without a driver that works."""
    done = process.capture(_PROBE, timeout=_LISTING_SECONDS)
    found = [] if done.returncode else [Device(*each) for each in json.loads(done.stdout)]
    return list({device.sm: device for device in reversed(found)}.values())


def load_on(device: Device, file: Path, places: Sequence[tuple[int, int]]) -> list[str | None]:
    """Load the fatbin at each (offset, size) of a file in a scratch folder. Return the driver's error for each."""
    Path(f"{file}.json").write_text(json.dumps(places), "ascii")
    # By default the driver looks at a kernel's code only at its first launch.
    eager = {**os.environ, "CUDA_MODULE_LOADING": "EAGER"}
    done = process.capture([*_PROBE, str(device.number), file], env=eager, timeout=_LOADING_SECONDS)
    answers: list[str | None] = [] if done.returncode else json.loads(done.stdout)
    if len(answers) != len(places):
        raise ToolError(
            ending(done.returncode, done.stderr), fix="see whether nvidia-smi shows the GPU as free"
        )
    return answers
