"""Write the compilers and the CUDA_HOME that a project's build sees.

Each attempt gets its own copy, so the build may write to them.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.builder.compile import install, link_order, translate_x86
from tms_wheelkit.builder.inputs import BuildAttempt, CompileCapacity
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.builder.toolchain.paths import cache_spellings, plain_path, prefix_maps
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.files import clone_tree
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.compilers import GCC_PROGRAMS, GccToolchain, provision_compilers
from tms_wheelkit.runtime.host import shell_quote, write_script
from tms_wheelkit.runtime.python import TargetPython, provision_python
from tms_wheelkit.runtime.spare_copies import Layer, copy_layers
from tms_wheelkit.runtime.toolkit import AssembledToolkit
from tms_wheelkit.runtime.venv import Venv
from tms_wheelkit.session import Session

# The programs in CUDA_HOME that go through the compiler driver, each with its role there.
_CUDA_PROGRAM_ROLES = {
    "bin/nvcc": "nvcc",
    "bin/cudafe++": "nvcc-part",
    "bin/nvlink": "nvcc-part",
    "nvvm/bin/cicc": "nvcc-part",
}
# The names that a build may call, each with the build tool that it runs.
_BUILD_TOOL_NAMES = {"pkg-config": "pkgconf", "pkgconf": "pkgconf", "make": "make", "gmake": "make"}


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """One attempt's compilers, CUDA toolkit and extra libraries."""

    root: Path  # spelled without spaces
    compilers: GccToolchain
    cuda: AssembledToolkit  # the toolkit in the cache, of which `cuda_home` is a copy
    gpus: tuple[GpuTarget, ...]
    conda_prefix: Path | None  # where the user's conda packages are installed
    capacity: CompileCapacity

    @property
    def is_cross(self) -> bool:
        """Whether the target's architecture differs from this machine's."""
        return self.compilers.arch != host_arch()

    @property
    def bin(self) -> Path:
        """The directory with gcc, binutils, make and pkg-config."""
        return self.root / "bin"

    @property
    def cuda_home(self) -> Path:
        """The attempt's copy of the CUDA toolkit."""
        return self.root / "cuda"

    @property
    def gpu_driver_stubs(self) -> Path:
        """The directory with the GPU driver's stubs under their sonames, for a build that loads what it links."""
        return self.root / "driver"


def write_toolchain(
    attempt: BuildAttempt,
    session: Session,
    *,
    cuda: AssembledToolkit,
    gpus: tuple[GpuTarget, ...],
    conda_prefix: Path | None,
    venv: Venv,
) -> Toolchain:
    """Write the compiler driver, the launchers for gcc and nvcc, and CUDA_HOME into the attempt's directory."""
    cores, memory, free_memory = process.usable_cores(), process.usable_memory(), process.free_memory()
    toolchain = Toolchain(
        root=plain_path(attempt.folder / "toolchain"),
        compilers=provision_compilers(attempt.job.arch, session),
        cuda=cuda,
        gpus=gpus,
        conda_prefix=plain_path(conda_prefix) if conda_prefix else None,
        capacity=CompileCapacity.for_machine(
            attempt.inputs, cores, memory, free_memory, with_torch=TORCH in venv.versions()
        ),
    )
    build_tools = install.provision_build_tools(host_arch(), session) / "bin"
    _write_driver(attempt, toolchain, build_tools / "ccache", venv, session)
    driver = install.driver_command(sys.executable, attempt.folder.resolve())
    _write_bin(toolchain, driver, build_tools)
    _write_cuda_home(toolchain, driver)
    return toolchain


def add_to_cuda_home(toolchain: Toolchain, cuda: AssembledToolkit) -> None:
    """Add to CUDA_HOME the files of a toolkit with more libraries. Files that the project has changed stay."""
    if cuda.home != toolchain.cuda.home:
        clone_tree(cuda.home, toolchain.cuda_home, private=True, without=[cache.MANIFEST], replace=False)


def _write_driver(
    attempt: BuildAttempt, toolchain: Toolchain, ccache: Path, venv: Venv, session: Session
) -> None:
    """Install the compiler driver, with the settings for this machine's paths."""
    folder = attempt.folder.resolve()
    source = copy_root(attempt.project_copy).resolve()
    # Links to the project and to torch's headers, whose names are the same for every project and every Python.
    (folder / "source").symlink_to(source.relative_to(folder))
    (folder / "packages").symlink_to(venv.site_packages.relative_to(attempt.folder))
    real_cache = str(cache.location().resolve())
    links = dict.fromkeys(cache_spellings(), real_cache)
    links[str(source)] = str(folder / "source")

    gcc_flags = _gcc_flags(attempt, toolchain, session)
    settings = install.shared_settings(attempt, toolchain.gpus, toolchain.capacity, session)
    next_pythons = [provision_python(attempt.job.arch, version, session) for version in attempt.next_pythons]
    settings = settings._replace(
        source=str(source),
        temporary=str(folder / "tmp"),
        gcc_flags=gcc_flags,
        cuda_home=str(toolchain.cuda_home),
        has_device_runtime=toolchain.cuda.has_device_runtime,
        host_compiler=str(toolchain.bin / "g++"),
        tool_cache=real_cache,
        links=links,
        prefix_maps=prefix_maps(folder, source),
        ccache=str(ccache),
        pinned_compilers=str(toolchain.compilers.root),
        objects=install.storage_url(attempt.objects) if attempt.objects else "",
        stub_compiler=str(toolchain.compilers.cc),
        python_headers=_headers_path_suffix(venv.target),
        next_python_headers=[_headers_path_suffix(python) for python in next_pythons],
    )
    install.write_driver(attempt, settings, folder, _linker_flags(toolchain))


def _headers_path_suffix(python: TargetPython) -> str:
    """Return the end of the path to a Python's headers: the part that differs between Pythons."""
    return f"{python.root.name}/include/python{python.version}"


def _link_dirs(toolchain: Toolchain) -> list[Path]:
    """Return the library directories that every link searches."""
    # Spelled as in CUDA_HOME, so that CMake sees that the compiler searches there, and adds no RPATH.
    folders = [toolchain.cuda_home / "lib64", toolchain.cuda_home / "lib64" / "stubs"]
    if toolchain.conda_prefix:
        folders.append(toolchain.conda_prefix / "lib")
    return folders


def _gcc_flags(attempt: BuildAttempt, toolchain: Toolchain, session: Session) -> list[str]:
    """Return the flags that every gcc command gets, and write the linker script for --prioritized-text."""
    include_dirs = [toolchain.cuda_home / "include", toolchain.cuda_home / "include" / "cccl"]
    if toolchain.conda_prefix:
        include_dirs.append(toolchain.conda_prefix / "include")
    if attempt.inputs.translate_x86:
        include_dirs.append(translate_x86.provision_headers(session))
    flags = [f"-idirafter{folder}" for folder in include_dirs]
    flags += [f"-L{folder}" for folder in _link_dirs(toolchain)]

    symbols = attempt.inputs.prioritized_symbols
    if symbols:
        print_script = [str(toolchain.compilers.ld), *link_order.DEFAULT_SCRIPT_ARGUMENTS]
        linker_output = process.run(print_script, fix="run tms-wheelkit cache clean")
        flags += link_order.write_link_order(symbols, linker_output, toolchain.root / "link-order")
    return flags


def _linker_flags(toolchain: Toolchain) -> list[str]:
    """Return the flags that ld gets in every link."""
    folders = [*_link_dirs(toolchain), toolchain.gpu_driver_stubs]
    flags = [f"-rpath-link={folder}" for folder in folders]
    return [*flags, "--exclude-libs=libstdc++.a"]


def _write_driver_launcher(path: Path, driver: str, role: str, real_program: Path) -> None:
    """Write a script that runs a compiler through the driver. `driver` is the command that starts the driver."""
    write_script(path, f'exec {driver} {shell_quote(role, real_program)} "$0" "$@"')


def _write_cuda_home(toolchain: Toolchain, driver: str) -> None:
    """Copy the CUDA toolkit, and put launchers in place of nvcc and its tools."""
    home = toolchain.cuda_home
    copy_layers([Layer(toolchain.cuda.home)], home.resolve())
    toolchain.gpu_driver_stubs.mkdir()
    for stub in (home / "lib" / "stubs").glob("*.so"):
        (toolchain.gpu_driver_stubs / f"{stub.name}.1").symlink_to(stub)
    for name, role in _CUDA_PROGRAM_ROLES.items():
        # The real program stays in its directory, from which it finds the rest of the toolkit.
        real_program = (home / name).rename(home / f"{name}-real")
        _write_driver_launcher(home / name, driver, role, real_program)


def _write_bin(toolchain: Toolchain, driver: str, build_tools: Path) -> None:
    """Fill the toolchain's bin directory with the target's compilers and binutils, and the build tools."""
    folder, arch = toolchain.bin, toolchain.compilers.arch
    for name in ("ccache", "sccache"):
        write_script(folder / name, install.CACHE_BYPASS_SCRIPT)
    for tool in toolchain.compilers.tools.iterdir():
        if tool.name in GCC_PROGRAMS:
            _write_driver_launcher(folder / tool.name, driver, "gcc", tool)
        else:
            (folder / tool.name).symlink_to(tool)
        # A build that is written for Debian, or for a cross compiler, calls the tool by this name.
        (folder / f"{arch}-linux-gnu-{tool.name}").symlink_to(tool.name)
    for name, tool_name in _BUILD_TOOL_NAMES.items():
        (folder / name).symlink_to(build_tools / tool_name)
    if toolchain.is_cross:  # shells and Makefiles run natively, but must see the target's architecture
        replace_arch = shell_quote(f"s/{host_arch()}/{arch}/g")
        write_script(folder / "uname", f'command -p uname "$@" | sed {replace_arch}')
        write_script(folder / "arch", f"echo {arch}")
