"""The GPUs in this machine."""

import re
import shutil
from functools import cache

from tms_wheelkit import process
from tms_wheelkit.cuda.gpus import GpuTarget, parse_gpu
from tms_wheelkit.errors import SettingsError


@cache
def native_gpus() -> tuple[GpuTarget, ...]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = process.capture(query, timeout=60).stdout if shutil.which(query[0]) else ""
    if capabilities := re.findall(r"^\d+\.\d$", answer, re.MULTILINE):
        return tuple(sorted(set(map(parse_gpu, capabilities))))
    raise SettingsError(
        "gpu: native was asked for, but nvidia-smi shows no GPU here", fix="name one, such as --gpu gh200"
    )
