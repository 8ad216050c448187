"""Start the real load of a torch extension while it compiles, since `import torch` does not depend on the wheel."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit import process
from tms_wheelkit.builder.inputs import BuildInputs
from tms_wheelkit.builder.job import MANYLINUX_POLICY
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import promised_glibc
from tms_wheelkit.runtime.head_start import HeadStart
from tms_wheelkit.runtime.load import early_installations, installed_for_torch
from tms_wheelkit.runtime.machine import SimulatedMachine
from tms_wheelkit.session import Session

# The free memory that is needed for each early load. One takes about an eighth of this while it waits, which is
# less than the compilers leave free.
_MEMORY_PER_LOAD = 4 << 30


def start_early_load(inputs: BuildInputs, torch: str, session: Session) -> AbstractContextManager[None]:
    """Return a context in which torch is installed and imported in the background, if there is memory for that.

    This guesses what the wheel will require. The real load later checks whether the guess was right.
    """
    job = inputs.job
    waiting = early_installations(session)
    if len(waiting) >= process.free_memory() // _MEMORY_PER_LOAD:
        return nullcontext()
    session = session.for_target(job.placeholders).with_only_version(TORCH, Version(torch))
    requirements = [Requirement(TORCH)]
    requirements += filter(None, map(parse_requirement, inputs.project.requires))
    platform = Platform(job.arch, job.python)
    glibc = promised_glibc([f"{MANYLINUX_POLICY}_{job.arch}"])
    install = partial(installed_for_torch, requirements, platform, glibc, session, inputs.cpu)
    head_start = HeadStart(SimulatedMachine(large_pages=job.arch == "aarch64", old_cxx_runtime=True))
    waiting[job.arch, job.python, Version(torch)] = head_start.take_installation
    return head_start.running(install)
