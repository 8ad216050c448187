"""The options that say what a wheel is meant for, and so what it is checked against."""

from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path

from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.settings.keys import Settings, requested_arches
from tms_wheelkit.settings.machine_file import TargetMachine, read_machine


@dataclass(frozen=True, kw_only=True)
class WheelOptions:
    """The settings that analysis, checks and repair read, plus what a build knows about its own wheel."""

    # Each of these has the meaning of the setting with the same name.
    arch: tuple[Arch, ...]
    cuda: tuple[CudaVersion, ...]
    python: tuple[PythonVersion, ...]
    gpu: tuple[GpuTarget, ...]
    cpu: str | None
    driver_cuda: CudaVersion | None
    plat: str | None
    max_size: int | None
    exclude: tuple[str, ...]
    prioritized_text: Path | None
    local_version: bool
    deep: bool
    load: bool
    jobs: int | None
    lib_dir: tuple[Path, ...]
    link_mode: str
    clear_execstack: bool
    keep_gpu: tuple[GpuTarget, ...]
    strip: bool

    # The fields with defaults are not settings.
    machine: TargetMachine | None = None  # the contents of the --machine file
    is_build: bool = False
    gpu_is_default: bool = False  # the build chose `gpu`, not the user
    cuda_file: str | None = None  # a file that shows that the build's source has CUDA

    @classmethod
    def of(cls, settings: Settings) -> "WheelOptions":
        """Return the options that these settings give."""
        names = (field.name for field in fields(cls) if field.default is MISSING)
        options = cls(**{name: getattr(settings, name) for name in names})
        is_labelled = settings.local_version or bool(settings.local_label)
        machine = read_machine(settings.machine) if settings.machine else None
        return replace(options, arch=requested_arches(settings), local_version=is_labelled, machine=machine)
