"""The known GPUs and their names, the targets to compile for, and the GPUs in this machine."""

import re
import shutil
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from tms_wheelkit import process
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import Arch

# The first GPU for which nvcc takes each suffix.
_FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}


class KnownGpu(NamedTuple):
    """A compute capability from data/gpus.toml, which explains each field."""

    sm: int
    label: str
    names: tuple[str, ...]
    arm_names: tuple[str, ...]
    hosts: tuple[str, ...]
    on_request: tuple[str, ...]
    pip_since: tuple[int, ...]
    cuda12_sm: int
    compiled_since: tuple[int, ...]

    def works_with(self, cuda: tuple[int, ...]) -> bool:
        """Return whether pip's packages of a CUDA release run on this GPU. A bare major means its newest."""
        return cuda >= self.pip_since[: len(cuda)]


@dataclass(frozen=True, order=True)
class GpuTarget:
    """A GPU to build for or to check for, such as `sm_90`, `90a` or `12.0+PTX`."""

    sm: int
    suffix: str = ""  # "a": this GPU only; "f": its family
    ptx: bool = False
    names_arm_machine: bool = field(default=False, compare=False)

    @property
    def code(self) -> str:
        """The number and suffix, as nvcc spells them after `sm_` and `compute_`."""
        return f"{self.sm}{self.suffix}"

    def __str__(self) -> str:
        return f"sm_{self.code}+PTX" if self.ptx else f"sm_{self.code}"


class DeviceCode(NamedTuple):
    """What one entry of a fatbin holds, and which GPU it was built for."""

    kind: Literal["cubin", "ptx", "lto"]
    sm: int
    suffix: str
    size: int
    isa: tuple[int, int]  # for PTX, its ISA version
    is_packed: bool = False  # nvcc has compressed it
    is_loose: bool = False  # CUDA's runtime does not register it, so the program may load it itself


Fatbin = tuple[DeviceCode, ...]


@cache
def known_gpus() -> dict[int, KnownGpu]:
    """Return the GPUs of data/gpus.toml, by number."""
    table = tomllib.loads((DATA / "gpus.toml").read_text("utf-8"))
    gpus = {}
    for key, entry in table.items():
        sm = int(key)
        gpus[sm] = KnownGpu(
            sm=sm,
            label=entry["label"],
            names=tuple(entry["names"]),
            arm_names=tuple(entry.get("arm_names", ())),
            hosts=tuple(entry["hosts"]),
            on_request=tuple(entry.get("on_request", ())),
            pip_since=tuple(entry.get("pip_since", ())),
            cuda12_sm=entry.get("cuda12", sm),
            compiled_since=tuple(entry["compiled_since"]),
        )
    return gpus


def describe_gpu(sm: int) -> str:
    """Return a GPU's name for messages: `sm_90`, followed by its label in parentheses if it is known."""
    gpu = known_gpus().get(current_sm_number(sm))
    return f"sm_{sm} ({gpu.label})" if gpu else f"sm_{sm}"


def current_sm_number(sm: int) -> int:
    """Return CUDA 13's form of an sm number, which reports use. Only Thor's differs from CUDA 12's."""
    return next((gpu.sm for gpu in known_gpus().values() if gpu.cuda12_sm == sm), sm)


def parse_gpu(text: str) -> GpuTarget:
    """Parse a GPU as a user writes it, such as gh200, sm_90, 9.0, 90a or 12.0+PTX."""
    word = text.strip().lower()
    ptx = word.endswith("+ptx")
    word = word.removesuffix("+ptx")
    name = re.sub(r"[-_ ]", "", word)
    for gpu in known_gpus().values():
        if name in gpu.names:
            return GpuTarget(gpu.sm, ptx=ptx, names_arm_machine=name in gpu.arm_names)
    match = re.fullmatch(r"(?:sm_?|compute_)?([5-9]|1\d)\.?(\d)([af]?)", word)
    if not match:
        raise SettingsError(f"unknown GPU {text!r}", fix=_fix_for_unknown_gpu(name))
    major, minor, suffix = match.groups()
    return GpuTarget(int(major + minor), suffix, ptx=ptx or word.startswith("compute_"))


def _fix_for_unknown_gpu(name: str) -> str:
    """Return advice on how to name a GPU, with the known name that is nearest to this one."""
    names: list[str] = []
    for gpu in known_gpus().values():
        names += gpu.names
    fix = f"write sm_90, 9.0, 90a, 12.0+PTX, native, or one of {', '.join(names)}"
    numbers = [f"sm_{sm}" for sm in known_gpus()]
    import difflib  # imported here, because only a mistyped GPU needs it

    nearest = difflib.get_close_matches(name, [*names, "native", *numbers], n=1)
    return f"did you mean {nearest[0]}? Otherwise, {fix}" if nearest else fix


def targets_for_toolkit(
    wanted: Iterable[GpuTarget], arch: Arch, compilable: Collection[int], toolkit: CudaVersion
) -> tuple[GpuTarget, ...]:
    """Return the targets to compile for, in this toolkit's numbering. If none is wanted, return the defaults.

    `compilable` are the numbers that its `nvcc --list-gpu-code` prints. Raise SettingsError for any other GPU.
    """
    wants_ptx: dict[tuple[int, str], bool] = {}
    for target in wanted:
        sm = _number_in_toolkit(target.sm, compilable)
        if sm is None or sm < _FIRST_WITH_SUFFIX[target.suffix]:
            choices = ", ".join(f"sm_{number}" for number in sorted(compilable))
            raise SettingsError(
                f"CUDA {toolkit} cannot compile for {target}",
                fix=f"choose another --cuda, or a --gpu among {choices}",
            )
        key = (sm, target.suffix)
        wants_ptx[key] = wants_ptx.get(key, False) or target.ptx
    if not wants_ptx:
        return _default_targets(arch, compilable, toolkit)
    return tuple(GpuTarget(sm, suffix, ptx) for (sm, suffix), ptx in sorted(wants_ptx.items()))


def _default_targets(arch: Arch, compilable: Collection[int], toolkit: CudaVersion) -> tuple[GpuTarget, ...]:
    """Return the architecture's usual GPUs that the toolkit supports, with PTX for the newest."""
    targets = []
    for gpu in known_gpus().values():
        is_usual = arch in gpu.hosts and arch not in gpu.on_request
        sm = _number_in_toolkit(gpu.sm, compilable)
        if sm and is_usual and gpu.works_with(toolkit.release):
            targets.append(GpuTarget(sm))
    *older, newest = sorted(targets)
    return (*older, replace(newest, ptx=True))


def _number_in_toolkit(sm: int, compilable: Collection[int]) -> int | None:
    """Return whichever of a GPU's old and new numbers the toolkit can compile for, or None if neither."""
    gpu = known_gpus().get(current_sm_number(sm))
    numbers = [gpu.sm, gpu.cuda12_sm] if gpu else [sm]
    return next((number for number in numbers if number in compilable), None)


@cache
def native_gpus() -> tuple[GpuTarget, ...]:
    """Return the GPUs in this machine, according to nvidia-smi. Raise SettingsError if there is none."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = process.capture(query, timeout=60).stdout if shutil.which(query[0]) else ""
    capabilities = re.findall(r"^\d+\.\d$", answer, re.MULTILINE)
    if capabilities:
        return tuple(sorted(set(map(parse_gpu, capabilities))))
    raise SettingsError(
        "gpu: native was asked for, but nvidia-smi shows no GPU here", fix="name one, such as --gpu gh200"
    )
