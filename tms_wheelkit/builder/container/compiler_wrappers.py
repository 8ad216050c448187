"""The shared wrappers, written for an image's own compilers.

Only the container knows those, once the project's before-all has run. So `inside/prepare.py` puts a few lines in each
one's place, which name it in WHEELKIT_GCC or WHEELKIT_NVCC and call these scripts.
"""

from pathlib import Path, PurePosixPath

from tms_wheelkit import progress
from tms_wheelkit.builder.container.image import INSIDE
from tms_wheelkit.builder.container.setup import Setup
from tms_wheelkit.builder.inputs import Attempt
from tms_wheelkit.builder.link_order import write_link_order
from tms_wheelkit.builder.nvcc_wrapper import Words, nvcc_wrapper, packaged_text
from tms_wheelkit.builder.wrappers import compile_cache, job_limit, memory, stubs, translate_x86
from tms_wheelkit.builder.wrappers.gcc_wrapper import gcc_wrapper
from tms_wheelkit.builder.wrappers.view import View
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.files import clone_tree, link_or_copy
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.host import words, write_executable, write_script
from tms_wheelkit.session import Session

PAYLOAD = PurePosixPath("/opt/tms-wheelkit-payload")
ATTEMPT = PAYLOAD / "attempt"  # the container's copy of what is written to the attempt's folder
PROJECT, TEMPORARY = PurePosixPath("/project"), PurePosixPath("/tmp")
WRAPPERS = "wrappers"


def write_wrappers(setup: Setup, attempt: Attempt, payload: Path, session: Session) -> None:
    inputs, root, python = attempt.inputs, attempt.folder / WRAPPERS, attempt.job.python
    view = View(
        f"/opt/python/{python.interpreter_tag}-{python.abi_tag}/bin/python", (attempt.folder, ATTEMPT)
    )
    _add_ccache(attempt, payload / "ccache", session)
    caching = compile_cache.Caching(
        ccache=PAYLOAD / "ccache" / "bin" / "ccache",
        attempt=attempt.folder,
        temporary=TEMPORARY,
        places=f"attempt={ATTEMPT} source={PROJECT} packages={PAYLOAD}/packages\n"
        + (INSIDE / "places.sh").read_text("utf-8"),
        memory_gate=memory.write_gate(
            attempt,
            len(setup.gpus),
            setup.free_memory,
            with_torch=TORCH in setup.requirements.names,
            view=view,
        ),
        stub=stubs.stub_command(attempt, PAYLOAD / "gcc", PROJECT, TEMPORARY, view),
        view=view,
    )
    cpu = find_cpu(inputs.cpu, session) if inputs.cpu else None
    x86_headers = translate_x86.provision_headers(session) if inputs.translate_x86 else None

    def limited(name: str, compiler: Path, identity: str) -> Words:
        cached = compile_cache.write_cached(root / "cached" / name, compiler, identity, caching)
        return [view.path(job_limit.in_slot(cached, root / "slots", inputs.compilers_at_once, view))]

    real = write_script(root / "real" / "gcc", 'exec "$WHEELKIT_GCC" "$@"')
    compile_flags, link_flags = _flags(setup, attempt, payload, x86_headers)
    # nvcc's whole run is cached and has a slot, so its host compiler needs neither.
    for name, command in (
        ("gcc", limited("gcc", real, "$WHEELKIT_GCC_IDENTITY")),
        ("uncached", [view.path(real)]),
    ):
        script = gcc_wrapper(
            command,
            None,
            foreign=False,
            compile_flags=compile_flags,
            link_flags=link_flags,
            mcpu=cpu.mcpu if cpu else "",
            drops_x86_flags=bool(x86_headers),
        )
        write_executable(root / name, script)
    write_script(
        root / "nvcc-host",
        # A project may choose any host compiler, so that is part of the key.
        '[ -z "$WHEELKIT_PASSES" ] || echo "$WHEELKIT_GCC_IDENTITY" >> "$WHEELKIT_PASSES"',
        f'to_attempt=\nrun_gcc() {{ {view.words(root / "uncached")} "$@"; }}',
        packaged_text("nvcc_host.sh"),
    )
    passes = compile_cache.write_nvcc_passes(
        root / "passes" / "nvcc", "${WHEELKIT_NVCC%/*/*}", 'env WHEELKIT_IN_NVCC=1 "$WHEELKIT_NVCC"'
    )
    identity = compile_cache.nvcc_identity("container", cpu, x86_headers, orders_text=bool(inputs.symbols))
    command = limited("nvcc", passes, f"{identity}{words(' ')}$WHEELKIT_NVCC_IDENTITY")
    write_executable(root / "nvcc", nvcc_wrapper(command, setup.gpus, cuda=attempt.job.cuda))


def _add_ccache(attempt: Attempt, folder: Path, session: Session) -> None:
    """A network that reaches only an index and a registry is enough to build, though not to cache."""
    try:
        tools = compile_cache.provision_build_tools(attempt.job.arch, session)
    except NetworkError as error:
        if attempt.objects:
            raise
        progress.step(f"Building with no compile cache: {error.message}")
        return
    for file in (tools / "bin" / "ccache", *tools.glob("lib/*.so.[0-9]")):
        (copy := folder / file.relative_to(tools)).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file, copy)


def _flags(setup: Setup, attempt: Attempt, payload: Path, x86_headers: Path | None) -> tuple[Words, Words]:
    compile_flags: list[str] = []
    if x86_headers:
        clone_tree(x86_headers, payload / "x86-headers", private=False)
        compile_flags += ["-idirafter", str(PAYLOAD / "x86-headers")]
    if not (symbols := attempt.inputs.symbols):
        return compile_flags, []
    order = write_link_order(
        symbols, setup.facts.linker_output, payload / "link-order", PAYLOAD / "link-order"
    )
    return [*compile_flags, *order.compile_flags], order.link_flags
