"""Copy the compiler driver into an attempt's directory, with its settings."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import quote

from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.compiler import NOTES_VARIABLE
from tms_wheelkit.builder.compile.driver.key import ASSEMBLER_READ_LIST
from tms_wheelkit.builder.compile.driver.settings import ENTRY_POINT, SETTINGS_FILE, DriverSettings
from tms_wheelkit.builder.compile.driver.store import NO_OP_COMPILER
from tms_wheelkit.builder.inputs import BuildAttempt, CompileCapacity, StubPlan, uses_compile_cache
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.platforms import Arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.host import shell_quote, write_script
from tms_wheelkit.scan import x86
from tms_wheelkit.session import Session

DRIVER_DIR_NAME = "driver"  # both here and in the attempt's directory
# A script that replaces a project's own ccache or sccache and just runs the compiler. Those caches would hash
# only the first GPU's pass of nvcc, and so could return a stale object.
CACHE_BYPASS_SCRIPT = 'case $1 in -* | "") exit 0 ;; esac; exec "$@"'
# The rest of the free memory is for the build's Python, the preprocessors and the linker.
_COMPILERS_SHARE_OF_MEMORY = 0.85
# Projects link nvcc's objects with gcc, and the result then loads only if something else has loaded libstdc++.
# This adds it through specs, which apply only when gcc links; a linker flag would itself make gcc link.
# link_ssp comes just before gcc's own libraries.
_LIBSTDCXX_SPECS = "*link_ssp:\n+ %{shared:%{!static:--push-state --as-needed -lstdc++ --pop-state}}\n\n"
# This makes the assembler list the files that it reads, for the cache key's check.
_ASSEMBLER_SPECS = f"*asm:\n+ --MD %:getenv({NOTES_VARIABLE} /{ASSEMBLER_READ_LIST})\n\n"


def provision_build_tools(arch: Arch, session: Session) -> Path:
    """Return a conda prefix with ccache, make and pkgconf for `arch`, and download them if needed."""
    return conda.cached_prefix("build-tools", conda.package_set("build-tools", arch, arch), session)


def shared_settings(
    attempt: BuildAttempt, gpus: Sequence[GpuTarget], capacity: CompileCapacity, session: Session
) -> DriverSettings:
    """Return the compiler driver's settings that the toolchain and container backends share. Each adds the paths."""
    inputs = attempt.inputs
    stub_plan = attempt.stub_plan or StubPlan(is_survey=False)
    return DriverSettings(
        mcpu=find_cpu(inputs.cpu, session).mcpu if inputs.cpu else "",
        x86_flags=x86.FLAG if inputs.translate_x86 else "",
        gpus=[gpu.code for gpu in gpus],
        ptx=[gpu.code for gpu in gpus if gpu.ptx],
        is_cuda_13=attempt.job.cuda.major >= 13,
        identity=cache.hash_of_code("builder/compile"),
        cores=capacity.jobs,
        jobs=inputs.compilers_at_once or 0,
        memory=int(capacity.free_memory * _COMPILERS_SHARE_OF_MEMORY),
        usual_memory=capacity.memory_per_compiler,
        least_cuda_memory=inputs.project.memory_per_compiler or 0,
        nvcc_threads=capacity.nvcc_threads,
        is_survey=stub_plan.is_survey,
        stops_at_nvcc=stub_plan.stops_at_nvcc,
        compiled=sorted(stub_plan.compiled),
        left_to_others=sorted(stub_plan.others),
    )


def storage_url(folder: PurePath) -> str:
    """Return the URL with which ccache uses a directory as its remote storage."""
    return f"file://{quote(os.fsencode(folder))}|layout=flat"


def write_driver(
    attempt: BuildAttempt, settings: DriverSettings, seen_as: PurePath, linker_flags: Sequence[str] = ()
) -> None:
    """Copy the driver into the attempt's directory, and write its settings and gcc specs files beside it.

    `seen_as` is the attempt's directory as the build sees it. `linker_flags` are for ld, and hold no spaces.
    """
    folder = attempt.folder / DRIVER_DIR_NAME
    # Any bytecode is copied too, so that the first compiler calls need not make it.
    shutil.copytree(Path(__file__).with_name(DRIVER_DIR_NAME), folder)
    write_script(folder / NO_OP_COMPILER)
    (folder / "assembler.specs").write_text(_ASSEMBLER_SPECS)
    link_specs = f"{_LIBSTDCXX_SPECS}*link:\n+ {' '.join(linker_flags)}\n\n"
    (folder / "link.specs").write_bytes(os.fsencode(link_specs))

    specs_flag = f"-specs={seen_as / DRIVER_DIR_NAME}/link.specs"
    settings = settings._replace(gcc_flags=[*settings.gcc_flags, specs_flag])
    if not uses_compile_cache(attempt.inputs.variables):
        settings = settings._replace(ccache="")
    if not attempt.stub_plan:
        settings = settings._replace(stub_compiler="")
    (folder / SETTINGS_FILE).write_text(json.dumps(settings._asdict()))


def driver_command(python: str, seen_as: PurePath) -> str:
    """Return the shell command that starts the driver of the attempt whose directory is `seen_as`.

    A launcher script appends its role, the real program, "$0" and "$@".
    """
    code = f"import gc, sys; gc.disable(); {ENTRY_POINT}"
    return shell_quote(python, "-ISc", code, seen_as)
