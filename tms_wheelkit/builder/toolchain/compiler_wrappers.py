"""The compilers and CUDA_HOME as a project's build sees them. Each attempt gets its own, and may write to them."""

import os
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.builder import link_order
from tms_wheelkit.builder.inputs import Attempt
from tms_wheelkit.builder.nvcc_wrapper import Words, nvcc_wrapper, packaged_text
from tms_wheelkit.builder.source import copy_root
from tms_wheelkit.builder.toolchain.places import Places, with_plain_paths, write_nvcc_host, write_nvlink
from tms_wheelkit.builder.wrappers import compile_cache, job_limit, memory, stubs, translate_x86
from tms_wheelkit.builder.wrappers.gcc_wrapper import gcc_wrapper
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.files import clone_tree
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.compilers import DRIVERS, Compilers, provision_compilers
from tms_wheelkit.runtime.cpus import Cpu, find_cpu
from tms_wheelkit.runtime.host import words, write_executable, write_script
from tms_wheelkit.runtime.installer import FIXED_DATE
from tms_wheelkit.runtime.toolkit import CudaFolder
from tms_wheelkit.runtime.venv import Venv
from tms_wheelkit.session import Session


@dataclass(frozen=True)
class Toolchain:
    root: Path
    compilers: Compilers
    cuda: CudaFolder  # what CUDA_HOME is a copy of
    gpus: tuple[GpuTarget, ...]
    libraries: Path | None  # the prefix of the user's conda packages
    cpu: Cpu | None
    x86_headers: Path | None  # for --translate-x86
    jobs: int | None  # the user's limit

    @property
    def foreign(self) -> bool:
        return self.compilers.arch != host_arch()

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def cuda_home(self) -> Path:
        return self.root / "cuda"

    @property
    def slots(self) -> Path:
        return self.root / "slots"

    @property
    def driver(self) -> Path:
        """The driver's stubs by their sonames, for a build that loads what it has linked."""
        return self.root / "driver"


def write_toolchain(
    attempt: Attempt,
    session: Session,
    cuda: CudaFolder,
    gpus: tuple[GpuTarget, ...],
    libraries: Path | None,
    venv: Venv,
) -> Toolchain:
    compilers = provision_compilers(attempt.job.arch, session)
    tools = compile_cache.provision_build_tools(host_arch(), session) / "bin"
    inputs = attempt.inputs
    toolchain = Toolchain(
        attempt.folder / "toolchain",
        compilers,
        cuda,
        gpus,
        libraries,
        cpu=find_cpu(inputs.cpu, session) if inputs.cpu else None,
        x86_headers=translate_x86.provision_headers(session) if inputs.translate_x86 else None,
        jobs=inputs.compilers_at_once,
    )
    places = Places.of(attempt.folder, copy_root(attempt.source), venv.site_packages)
    with_torch = TORCH in venv.versions()
    caching = compile_cache.Caching(
        ccache=tools / "ccache",
        attempt=places.attempt,
        temporary=places.plain_attempt / "tmp",
        places=places.shell_code,
        moving_folders=places.cache_spellings,
        memory_gate=memory.write_gate(attempt, len(gpus), process.free_memory(), with_torch=with_torch),
        stub=stubs.stub_command(attempt, compilers.cc, places.source, places.attempt / "tmp"),
    )
    _write_compilers(toolchain, caching, places, inputs.symbols)
    _write_cuda_home(toolchain, caching, places, attempt.job.cuda, orders_text=bool(inputs.symbols))
    # Many projects put a cache of their own before the compilers, which would key nvcc on one pass.
    for name in ("ccache", "sccache"):
        write_script(toolchain.bin / name, packaged_text("no_cache.sh"))
    (toolchain.bin / "pkg-config").symlink_to(tools / "pkgconf")
    for name in ("make", "gmake"):
        if toolchain.jobs:
            job_limit.write_limited(
                toolchain.bin / name, toolchain.jobs, with_plain_paths(str(tools / "make"))
            )
        else:
            (toolchain.bin / name).symlink_to(tools / "make")
    if toolchain.foreign:
        arch = compilers.arch
        write_script(
            toolchain.bin / "uname", f'command -p uname "$@" | sed {words(f"s/{host_arch()}/{arch}/g")}'
        )
        write_script(toolchain.bin / "arch", f"echo {arch}")
    return toolchain


def add_to_cuda_home(toolchain: Toolchain, cuda: CudaFolder) -> None:
    """The libraries that came with later requirements. What the project has changed stays."""
    if cuda.home != toolchain.cuda.home:
        clone_tree(cuda.home, toolchain.cuda_home, private=True, without=[cache.MANIFEST], replace=False)


def _write_cuda_home(
    toolchain: Toolchain,
    caching: compile_cache.Caching,
    places: Places,
    cuda: CudaVersion,
    *,
    orders_text: bool,
) -> None:
    home, root = toolchain.cuda_home, toolchain.root
    clone_tree(toolchain.cuda.home, home, private=True, without=[cache.MANIFEST])
    toolchain.driver.mkdir()
    for stub in (home / "lib" / "stubs").glob("*.so"):
        (toolchain.driver / f"{stub.name}.1").symlink_to(stub)
    # Each stays in its folder, by which it finds the rest.
    for part in (home / "bin" / "cudafe++", home / "nvvm" / "bin" / "cicc"):
        part.rename(f"{part}-real")
        os.utime(write_executable(part, packaged_text("nvcc_part.sh")), (FIXED_DATE, FIXED_DATE))
    (home / "bin" / "nvlink").rename(home / "bin" / "nvlink-real")
    write_nvlink(home / "bin" / "nvlink", places)
    real = Path(with_plain_paths(str((home / "bin" / "nvcc").rename(home / "bin" / "nvcc-real"))))
    host = write_nvcc_host(root / "nvcc-host" / "g++", root / "uncached" / "g++", places)
    passes = compile_cache.write_nvcc_passes(
        root / "passes" / "nvcc",
        words(real.parent.parent),
        words(real, "-ccbin", with_plain_paths(str(host))),
    )
    identity = compile_cache.nvcc_identity(
        f"{toolchain.compilers.root.name} {toolchain.cuda.nvcc_version}",
        toolchain.cpu,
        toolchain.x86_headers,
        orders_text=orders_text,
    )
    cached = compile_cache.write_cached(root / "cached" / "nvcc", passes, identity, caching)
    nvcc = nvcc_wrapper(
        [job_limit.in_slot(cached, toolchain.slots, toolchain.jobs)],
        toolchain.gpus,
        cuda=cuda,
        has_host_compiler=True,
        device_runtime=toolchain.cuda.has_device_runtime,
    )
    write_executable(home / "bin" / "nvcc", nvcc)


def _write_compilers(
    toolchain: Toolchain, caching: compile_cache.Caching, places: Places, symbols: tuple[str, ...]
) -> None:
    compile_flags, link_flags = _flags(toolchain, symbols)
    compilers, root = toolchain.compilers, toolchain.root
    for name in DRIVERS:
        # Ours go first, so that a project's own prefix maps win.
        real = write_script(
            root / "real" / name, f'exec {words(compilers.tools / name, *places.prefix_maps)} "$@"'
        )
        cached = compile_cache.write_cached(
            root / "cached" / name, real, words(f"{compilers.root.name} {name}"), caching
        )
        limited = job_limit.in_slot(cached, toolchain.slots, toolchain.jobs)
        # nvcc's whole run is cached and has a slot, so its host compiler needs neither.
        for folder, command in ((toolchain.bin, limited), (root / "uncached", real)):
            home = Path(with_plain_paths(str(toolchain.cuda_home)))
            script = gcc_wrapper(
                [command],
                home,
                foreign=toolchain.foreign,
                compile_flags=compile_flags,
                link_flags=link_flags,
                mcpu=toolchain.cpu.mcpu if toolchain.cpu else "",
                drops_x86_flags=bool(toolchain.x86_headers),
            )
            write_executable(folder / name, script)
    for tool in compilers.tools.iterdir():
        if tool.name not in DRIVERS:
            (toolchain.bin / tool.name).symlink_to(tool)
        # The names that a build written for Debian, or for a cross compiler, calls.
        (toolchain.bin / f"{compilers.arch}-linux-gnu-{tool.name}").symlink_to(tool.name)


def _flags(toolchain: Toolchain, symbols: tuple[str, ...]) -> tuple[Words, Words]:
    # Spelled as in CUDA_HOME, so that CMake sees that the compiler searches there, and adds no RPATH.
    home = Path(with_plain_paths(str(toolchain.cuda_home)))
    includes = [home / "include", home / "include" / "cccl"]
    folders = [home / "lib64", home / "lib64" / "stubs"]
    if toolchain.libraries:
        includes.append(toolchain.libraries / "include")
        folders.append(toolchain.libraries / "lib")
    if toolchain.x86_headers:
        includes.append(toolchain.x86_headers)
    compile_flags = [word for folder in includes for word in ("-idirafter", str(folder))]
    link_flags = [f"-L{folder}" for folder in folders]
    link_flags += [
        word for folder in (*folders, toolchain.driver) for word in ("-Xlinker", f"-rpath-link={folder}")
    ]
    link_flags.append("-Wl,--exclude-libs,libstdc++.a")
    if symbols:
        default = process.run(
            [toolchain.compilers.ld, *link_order.DEFAULT_SCRIPT_ARGUMENTS], fix="run tms-wheelkit cache clean"
        )
        order = link_order.write_link_order(symbols, default, toolchain.root / "link-order")
        compile_flags += order.compile_flags
        link_flags += order.link_flags
    return compile_flags, link_flags
