"""Load device code on this machine's GPUs. The driver does not care which CPU a fatbin was built for."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import process
from tms_wheelkit.errors import ToolError
from tms_wheelkit.runtime.host import once_per_session
from tms_wheelkit.runtime.probe import describe_exit
from tms_wheelkit.session import Session

_PROBE = [sys.executable, "-IS", str(Path(__file__).with_name("device_probe.py"))]
_LISTING_SECONDS = 60
_LOADING_SECONDS = 1800  # the driver may have to compile PTX


class LocalGpu(NamedTuple):
    """A GPU of this machine."""

    number: int  # the driver's index for it
    name: str
    sm: int  # its compute capability: 90 for 9.0


@once_per_session
def local_gpus(session: Session) -> list[LocalGpu]:
    """Return this machine's first GPU of each compute capability. There are none without a working driver."""
    result = process.capture(_PROBE, timeout=_LISTING_SECONDS)
    if result.returncode:
        return []
    devices = [LocalGpu(*fields) for fields in json.loads(result.stdout)]
    first_by_sm = {device.sm: device for device in reversed(devices)}
    return list(first_by_sm.values())


def load_fatbins(device: LocalGpu, file: Path, ranges: Sequence[tuple[int, int]]) -> list[str | None]:
    """Load the fatbin at each (offset, size) of a file on a GPU. Return the driver's error for each, or None.

    The file must be in a scratch directory, since the ranges are written beside it.
    """
    Path(f"{file}.json").write_text(json.dumps(ranges), "ascii")
    # By default the driver looks at a kernel's code only at its first launch.
    env = {**os.environ, "CUDA_MODULE_LOADING": "EAGER"}
    result = process.capture([*_PROBE, str(device.number), file], env=env, timeout=_LOADING_SECONDS)
    errors: list[str | None] = [] if result.returncode else json.loads(result.stdout)
    if len(errors) != len(ranges):
        raise ToolError(
            describe_exit(result.returncode, result.stderr),
            fix="see whether nvidia-smi shows the GPU as free",
        )
    return errors
