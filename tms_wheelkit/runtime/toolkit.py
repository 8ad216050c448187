"""Assemble a CUDA toolkit from NVIDIA's pip packages: nvcc for the host, headers and libraries for the target."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit import cache, process, progress
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import CudaVersion, check_buildable
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import link_or_copy
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.toolkit import ToolkitRelease, toolkit_release
from tms_wheelkit.platforms import Arch, PythonVersion, host_arch
from tms_wheelkit.runtime import conda, driver_stubs
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.host import clean_environment, write_script
from tms_wheelkit.runtime.installer import SITE_PACKAGES, unpacked_wheels
from tms_wheelkit.session import Session

# Every toolkit gets these, since they are small and nearly every build needs them. A release has only some of them.
_BASE_PACKAGES = (
    "nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-cuda-culibos", "nvidia-nvtx",
    "nvidia-cuda-profiler-api", "nvidia-nvml-dev",
)  # fmt: skip
# Despite its name, this package has no nvcc. It holds CUDA 12's crt headers.
_CUDA_12_COMPILER = "nvidia-cuda-nvcc-cu12"
# The compiler's packages, which are for the machine that builds.
HOST_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-nvvm")
_TOP_FOLDERS = ("bin", "include", "lib", "lib64", "nvvm")
_TARGET_FOLDERS: dict[Arch, tuple[str, ...]] = {
    "aarch64": ("sbsa-linux", "aarch64-linux"),
    "x86_64": ("x86_64-linux",),
}
_EMPTY_ARCHIVE = b"!<arch>\n"
# nvlink gets the link's libraries too, and fails on a linker script. This wrapper drops those of _add_link_names.
_NVLINK_WRAPPER = """\
here=$(dirname "$0")
for argument do
    shift
    case $argument in
        -l*_static) library=$here/../lib/lib${argument#-l}.a ;;
        *_static.a) library=$argument ;;
        *) library= ;;
    esac
    [ -f "$library" ] && [ "$(head -c 5 "$library")" = INPUT ] || set -- "$@" "$argument"
done
exec "$here/../libexec/nvlink" "$@\""""
# This replaces conda's nvcc.profile, which describes conda's layout.
_CUDA_12_PROFILE = """
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib/stubs" "-L$(TOP)/lib"
"""
# The file in a toolkit that keeps what nvcc printed for --list-gpu-code and --version.
_NVCC_OUTPUT = "nvcc.txt"

# A file of a package: where it is on the disk, and its path within the package.
_PackageFile = tuple[Path, PurePosixPath]


def is_base_package(name: str) -> bool:
    """Return whether every toolkit includes this NVIDIA package, without being asked for it."""
    return name.removesuffix("-cu12") in _BASE_PACKAGES or name == _CUDA_12_COMPILER


@dataclass(frozen=True)
class ToolkitChoice:
    """The packages that a toolkit is made of."""

    version: str  # the CUDA release, with its patch number
    conda_nvcc: str | None  # the version of nvcc to take from conda-forge, since pip has none for CUDA 12
    compiler: list[IndexFile]  # wheels for the host
    libraries: list[IndexFile]  # wheels for the target
    borrowed: list[Path]  # the .dist-info directories of installed packages that are used in place of wheels

    def identity(self, index: Index) -> object:
        """Return what stands for this toolkit in a cache key."""
        wheels = [(file.filename, index.content_hash(file)) for file in (*self.compiler, *self.libraries)]
        return self.version, self.conda_nvcc, wheels, list(map(str, self.borrowed))


@dataclass(frozen=True)
class AssembledToolkit:
    """A CUDA toolkit in the cache."""

    home: Path  # its CUDA_HOME
    version: CudaVersion  # the CUDA release, with its patch number
    gpu_codes: tuple[int, ...]  # the numbers in `nvcc --list-gpu-code`
    nvcc_version: str

    @property
    def nvcc(self) -> Path:
        """NVIDIA's own nvcc, which needs `-ccbin` to find the target's compiler."""
        return self.home / "bin" / "nvcc"

    @property
    def stubs(self) -> Path:
        """The directory with the stubs of the driver's libraries, to link against."""
        return self.home / "lib64" / "stubs"

    @property
    def has_device_runtime(self) -> bool:
        """Whether libcudadevrt.a is NVIDIA's real library, and not an empty stand-in."""
        return (self.home / "lib" / "libcudadevrt.a").stat().st_size > len(_EMPTY_ARCHIVE)


def provision_cuda(
    arch: Arch,
    cuda: CudaVersion,
    session: Session,
    packages: Iterable[str] = (),
    *,
    borrow_from: Sequence[Path] = (),
) -> AssembledToolkit:
    """Return a toolkit with nvcc, the CUDA runtime and driver stubs, and assemble it in the cache first if needed.

    `packages` and `borrow_from` are as for `lay_out_cuda`.
    """
    names = sorted({name for name in packages if not is_base_package(name)})
    chosen = choose_toolkit(session.index, arch, cuda, names, host=host_arch(), borrow_from=borrow_from)

    def fill(home: Path) -> None:
        """Lay out the toolkit, compile its driver stubs, and save nvcc's version and list of GPUs."""
        with_packages = f" with {', '.join(names)}" if names else ""
        progress.step(f"Setting up CUDA {cuda} for {arch}{with_packages}")
        lay_out_cuda(home, arch, cuda, session, names, borrow_from=borrow_from)
        for soname, source in driver_stubs.link_stub_sources(home / "include").items():
            stub = home / "lib" / "stubs" / soname.removesuffix(".1")
            stub.unlink(missing_ok=True)
            driver_stubs.compile_library(provision_compilers(arch, session), soname, source, stub)
        fix = "nvcc needs a Linux with glibc; use --backend container on another"
        output = ""
        for option in ("--list-gpu-code", "--version"):
            output += process.run([home / "bin" / "nvcc", option], env=clean_environment(), fix=fix)
        (home / _NVCC_OUTPUT).write_text(output)

    inputs = (chosen.identity(session.index), host_arch())
    home = cache.part("cuda", f"cuda-{chosen.version}-{arch}", inputs, fill, movable=True)
    nvcc_output = (home / _NVCC_OUTPUT).read_text()
    gpu_codes = {int(number) for number in re.findall(r"sm_(\d+)", nvcc_output)}
    return AssembledToolkit(
        home,
        version=CudaVersion.parse(chosen.version),
        gpu_codes=tuple(sorted(gpu_codes)),
        nvcc_version=re.findall(r", V([\d.]+)", nvcc_output)[0],
    )


def choose_toolkit(
    index: Index,
    arch: Arch,
    cuda: CudaVersion,
    packages: Iterable[str] = (),
    *,
    host: Arch,
    borrow_from: Sequence[Path] = (),
) -> ToolkitChoice:
    """Return the packages for a toolkit. Only the index's listings and metadata are read; no wheel is downloaded."""
    check_buildable(cuda)
    release = index.once(("toolkit", cuda, arch), lambda: toolkit_release(index, cuda, arch))
    borrowed = _find_borrowable(borrow_from, cuda)
    if cuda.major == 12:
        conda_nvcc = str(_find_wheel(index, release, _CUDA_12_COMPILER, arch).version)
        compiler = []
    else:
        conda_nvcc = None
        compiler = [_find_wheel(index, release, name, host) for name in HOST_PACKAGES]
    return ToolkitChoice(
        version=".".join(map(str, release.version.release[:3])),
        conda_nvcc=conda_nvcc,
        compiler=compiler,
        libraries=target_wheels(index, release, arch, sorted(packages), borrowed),
        borrowed=list(borrowed.values()),
    )


def target_wheels(
    index: Index, release: ToolkitRelease, arch: Arch, named: Iterable[str], available: Collection[str]
) -> list[IndexFile]:
    """Return the target's CUDA wheels: those of every toolkit, and the `named` ones with the ones they require.

    Packages in `available` are left out, unless every toolkit includes them.
    """
    base = [name for name in release.pins if is_base_package(name)]
    queue = [*base, *(name for name in named if name not in available)]
    chosen: dict[str, IndexFile] = {}
    while queue:
        name = canonicalize_name(queue.pop(0))
        if name in chosen:
            continue
        chosen[name] = _find_wheel(index, release, name, arch)
        required = [canonicalize_name(requirement.name) for requirement in index.requires(chosen[name])]
        if name not in base:
            queue += [other for other in required if other in release.pins and other not in available]
    return list(chosen.values())


def _find_wheel(index: Index, release: ToolkitRelease, name: str, arch: Arch) -> IndexFile:
    """Return a package's wheel in the version that a CUDA release pins, or in the newest if it pins none.

    A library has no pin if it is released separately, or if the index lacks the release's version of it.
    """
    is_compiler = name in (*HOST_PACKAGES, _CUDA_12_COMPILER)
    version = release.all_pins.get(canonicalize_name(name)) if is_compiler else release.pins.get(name)
    requirement = Requirement(f"{name}=={version}" if version else name)
    file = index.best_wheel(requirement, Platform(arch, PythonVersion.running()))
    if not file:
        raise SettingsError(
            f"the index has no {requirement} for {arch}, which CUDA {release.version} needs here",
            fix="choose another --cuda, or add an index that has it",
        )
    return file


def _find_borrowable(site_packages: Sequence[Path], cuda: CudaVersion) -> dict[str, Path]:
    """Return the .dist-info directory of each installed NVIDIA library for this CUDA major, by package name.

    The packages that must match the compiler exactly are left out.
    """
    borrowable: dict[str, Path] = {}
    for site in site_packages:
        for dist_info in sorted(site.glob("nv*.dist-info")):
            name = canonicalize_name(dist_info.name.partition("-")[0])
            package = catalogue.package_named(name)
            must_match_compiler = is_base_package(name) or name in HOST_PACKAGES
            if package and package.cuda_major in (None, cuda.major) and not must_match_compiler:
                borrowable[name] = dist_info
    return borrowable


def lay_out_cuda(
    home: Path,
    arch: Arch,
    cuda: CudaVersion,
    session: Session,
    packages: Iterable[str] = (),
    *,
    host: Arch | None = None,
    borrow_from: Sequence[Path] = (),
) -> str:
    """Fill `home` with a relocatable toolkit that has no driver stubs yet, and return the release's version.

    `packages` are the pip names of NVIDIA's libraries to add. `host` is the architecture that nvcc will run on.
    `borrow_from` are site-packages directories whose NVIDIA libraries are used as they are, which saves downloading
    again what torch brought.
    """
    host = host or host_arch()
    chosen = choose_toolkit(session.index, arch, cuda, packages, host=host, borrow_from=borrow_from)
    compiler_folders = [folder / SITE_PACKAGES for folder in unpacked_wheels(session.index, chosen.compiler)]
    library_folders = [folder / SITE_PACKAGES for folder in unpacked_wheels(session.index, chosen.libraries)]
    if chosen.conda_nvcc:
        nvcc = conda.package_set("nvcc-12", host, arch, version=chosen.conda_nvcc)
        compiler_folders = [conda.cached_prefix(f"nvcc-{chosen.conda_nvcc}", nvcc, session)]
        (home / "bin").mkdir(parents=True)
        (home / "bin" / "nvcc.profile").write_text(_CUDA_12_PROFILE)
    for folder in compiler_folders:
        _add_files(home, _files_below(folder), for_host=True)
    for folder in library_folders:
        _add_files(home, _files_below(folder), for_host=False)
    for dist_info in chosen.borrowed:
        _add_files(home, _files_in_record(dist_info), for_host=False)
    _complete_layout(home, arch)
    (home / "version.json").write_text(f'{{"cuda": {{"name": "CUDA SDK", "version": "{chosen.version}"}}}}\n')
    return chosen.version


def lay_out_libraries(home: Path, wheels: Sequence[IndexFile], session: Session) -> None:
    """Fill `home` with the include/ and lib/ of these packages, to be added to another toolkit."""
    for folder in unpacked_wheels(session.index, wheels):
        _add_files(home, _files_below(folder / SITE_PACKAGES), for_host=False)
    _add_link_names(home)


def _files_below(folder: Path) -> Iterator[_PackageFile]:
    """Yield every file below a directory."""
    for path in folder.rglob("*"):
        if path.is_file():
            yield path, PurePosixPath(path.relative_to(folder))


def _files_in_record(dist_info: Path) -> list[_PackageFile]:
    """Return the files that an installed package's RECORD lists."""
    return [(dist_info.parent / file, file) for file in PathDistribution(dist_info).files or ()]


def _add_files(home: Path, files: Iterable[_PackageFile], *, for_host: bool) -> None:
    """Link or copy a package's files to their places in a toolkit. A file that is there already stays."""
    for file, path_in_package in files:
        path = _path_in_toolkit(path_in_package, for_host=for_host)
        if path and not (home / path).exists():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file, home / path)


def _path_in_toolkit(path: PurePosixPath, *, for_host: bool) -> PurePosixPath | None:
    """Return where a package's file goes in a toolkit, or None if it is left out.

    Programs come from the host's packages, libraries from the target's, and headers from both.
    """
    start = next((n for n, part in enumerate(path.parts[:-1]) if part in _TOP_FOLDERS), None)
    if start is None or path.suffix in (".py", ".pyc"):
        return None
    top, *rest = path.parts[start:]
    if path.name.startswith("libnvvm.so"):  # nvlink opens the host's copy for link-time optimization
        return PurePosixPath("nvvm/lib64" if for_host else "lib", path.name)
    if top in ("lib", "lib64"):
        return None if for_host else PurePosixPath("lib", *rest)
    if for_host or top == "include":
        return PurePosixPath(top, *rest)
    return None


def _complete_layout(home: Path, arch: Arch) -> None:
    """Add the links and files that NVIDIA's installer would make and that builds expect, and wrap nvlink."""
    lib = home / "lib"
    (lib / "stubs").mkdir(parents=True, exist_ok=True)
    (home / "lib64").symlink_to("lib")
    for name in _TARGET_FOLDERS[arch]:
        target = home / "targets" / name
        target.mkdir(parents=True)
        for link, folder in (("include", "include"), ("lib", "lib"), ("lib64", "lib")):
            (target / link).symlink_to(f"../../{folder}")
    _add_link_names(home)
    # nvcc and CMake always link these, and CUDA 12.8's packages have neither.
    for name in ("libcudadevrt.a", "libculibos.a"):
        if not (lib / name).exists():
            (lib / name).write_bytes(_EMPTY_ARCHIVE)
    (home / "libexec").mkdir()
    (home / "bin" / "nvlink").rename(home / "libexec" / "nvlink")
    write_script(home / "bin" / "nvlink", _NVLINK_WRAPPER)


def _add_link_names(home: Path) -> None:
    """Add libX.so and libX_static.a for each libX.so.N, so that -lX and -lX_static both link."""
    for library in sorted([*home.glob("lib/*.so.*"), *home.glob("nvvm/lib64/*.so.*")]):
        unversioned = library.with_name(re.sub(r"\.so\..*", ".so", library.name))
        if not unversioned.exists():
            unversioned.symlink_to(library.name)
    # pip's packages have few static libraries. In place of a missing one, a linker script names the shared library,
    # which then becomes a requirement of the wheel.
    for library in sorted(home.glob("lib/*.so")):
        static = library.with_name(f"{library.stem}_static.a")
        if not static.exists():
            static.write_text(f"INPUT ( {library.name} )\n")
