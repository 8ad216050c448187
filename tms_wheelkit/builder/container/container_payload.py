"""The folder that goes into the container: our scripts, their plan, and the build requirements' wheels."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from tms_wheelkit.builder.container.image import INSIDE
from tms_wheelkit.builder.container.setup import Setup
from tms_wheelkit.builder.inputs import Attempt, for_pep517
from tms_wheelkit.builder.link_order import write_link_order
from tms_wheelkit.builder.nvcc_wrapper import nvcc_wrapper
from tms_wheelkit.builder.source import copy_root
from tms_wheelkit.builder.startup_hook import write_startup_hook
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.files import link_or_copy, remove_tree
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.config import Sources
from tms_wheelkit.loader import manylinux
from tms_wheelkit.net import authorities_file

# It travels inside the project, which cibuildwheel copies: unlike a mount, that reaches a remote engine.
PAYLOAD_IN_PROJECT = ".tms-wheelkit-payload"
PAYLOAD = PurePosixPath("/opt/tms-wheelkit-payload")
_CERTIFICATES = "certificates.pem"
_REAL_NVCC = "@NVCC@"


def write_payload(setup: Setup, attempt: Attempt, index: Index, excluded: Sequence[str]) -> None:
    top, job, inputs = copy_root(attempt.source), attempt.job, attempt.inputs
    folder = top / PAYLOAD_IN_PROJECT
    remove_tree(folder)
    (folder / "wheels").mkdir(parents=True)
    for script in ("prepare.py", "collect.py"):
        shutil.copyfile(INSIDE / script, folder / script)
    write_startup_hook(folder / "site")
    requirements = setup.requirements
    for wheel in requirements.wheels:
        link_or_copy(index.download(wheel), folder / "wheels" / wheel.filename)
    if certificates := authorities_file(index.sources):
        shutil.copyfile(certificates, folder / _CERTIFICATES)
    plan = {
        "package": attempt.source.relative_to(top).as_posix(),
        "cuda": f"{job.cuda.major}.{job.cuda.minor}",
        "nvcc_wrapper": nvcc_wrapper([_REAL_NVCC], setup.gpus, cuda=job.cuda).split(_REAL_NVCC),
        "compiler_flags": _compiler_flags(folder, setup, inputs.symbols),
        "requirements": [*map(str, requirements.wanted)] if requirements.needs_installer else [],
        "before_build": inputs.before_build,
        "ask_backend": setup.project.isolated,
        "config_settings": for_pep517(config_settings(setup, attempt)),
        "never_collect": sorted({*_provided_elsewhere(), *excluded}),
    }
    (folder / "plan.json").write_text(json.dumps(plan), "utf-8")


def payload_variables(sources: Sources) -> dict[str, str]:
    return {"PIP_CERT": str(PAYLOAD / _CERTIFICATES)} if authorities_file(sources) else {}


def config_settings(setup: Setup, attempt: Attempt) -> dict[str, list[str]]:
    own = {key: list(values) for key, values in setup.project.config_settings.items()}
    return own | attempt.inputs.config_settings


def _compiler_flags(folder: Path, setup: Setup, symbols: Sequence[str]) -> list[str]:
    if not symbols:
        return []
    order = write_link_order(
        symbols, setup.facts.linker_output, folder / "link-order", PAYLOAD / "link-order"
    )
    return list(dict.fromkeys([*order.compile_flags, *order.link_flags]))


def _provided_elsewhere() -> Iterator[str]:
    """Patterns for what every machine, the driver, Python or pip provides."""
    yield from manylinux.system_libraries()
    yield from ("libcuda.so*", "libnvidia-*", "libpython3*")
    for package in catalogue.packages().values():
        yield from (f"{soname.partition('.so')[0]}.so*" for soname in package.sonames)
