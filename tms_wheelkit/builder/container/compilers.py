"""The driver's settings for a container.

Only the container knows its compilers, once the project's before-all has run.
So `inside/prepare.py` writes the launchers.
"""

from pathlib import Path, PurePosixPath

from tms_wheelkit import progress
from tms_wheelkit.builder.compile import install, translate_x86
from tms_wheelkit.builder.compile.link_order import write_link_order
from tms_wheelkit.builder.container.setup import Setup
from tms_wheelkit.builder.inputs import Attempt
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.files import clone_tree, link_or_copy
from tms_wheelkit.session import Session

PAYLOAD = PurePosixPath("/opt/tms-wheelkit-payload")
ATTEMPT = PAYLOAD / "attempt"  # the container's copy of what is written to the attempt's folder
PROJECT = PurePosixPath("/project")
CACHE, OBJECTS = ATTEMPT / "cache", ATTEMPT / "objects"


def write_driver(setup: Setup, attempt: Attempt, payload: Path, session: Session) -> str:
    """Return the shell words that start the driver in the container."""
    flags: list[str] = []
    if attempt.inputs.translate_x86:
        clone_tree(translate_x86.provision_headers(session), payload / "x86-headers", private=False)
        flags.append(f"-idirafter{PAYLOAD}/x86-headers")
    if symbols := attempt.inputs.symbols:
        default = setup.facts.linker_output
        flags += write_link_order(symbols, default, payload / "link-order", PAYLOAD / "link-order")
    _add_ccache(attempt, payload / "ccache", session)
    settings = install.shared_settings(attempt, setup.gpus, setup.capacity, session)._replace(
        source=str(PROJECT),
        temporary="/tmp",
        gcc_flags=flags,
        ccache=f"{PAYLOAD}/ccache/bin/ccache",
        objects=install.storage_url(OBJECTS) if attempt.objects else "",
        stub_compiler=f"{PAYLOAD}/gcc",
    )
    install.write_driver(attempt, settings, ATTEMPT)
    python = attempt.job.python
    return install.driver_command(
        f"/opt/python/{python.interpreter_tag}-{python.abi_tag}/bin/python", ATTEMPT
    )


def _add_ccache(attempt: Attempt, folder: Path, session: Session) -> None:
    """A network that reaches only an index and a registry is enough to build, though not to cache."""
    try:
        tools = install.provision_build_tools(attempt.job.arch, session)
    except NetworkError as error:
        if attempt.objects:
            raise
        progress.step(f"Building with no compile cache: {error.message}")
        return
    for file in (tools / "bin" / "ccache", *tools.glob("lib/*.so.[0-9]")):
        copy = folder / file.relative_to(tools)
        copy.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file, copy)
