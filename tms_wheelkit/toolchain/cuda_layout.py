"""Arranging NVIDIA's pip packages as the toolkit that build systems expect."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, host_arch
from tms_wheelkit.providers.index import Index
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain import conda, cuda_packages
from tms_wheelkit.toolchain.cuda_packages import files_below, unpacked
from tms_wheelkit.toolchain.links import link_or_copy
from tms_wheelkit.toolchain.pins import package_set
from tms_wheelkit.toolchain.scripts import write_script

_TOP_FOLDERS = ("bin", "include", "lib", "lib64", "nvvm")
_TARGET_FOLDERS: dict[Arch, tuple[str, ...]] = {
    "aarch64": ("sbsa-linux", "aarch64-linux"),
    "x86_64": ("x86_64-linux",),
}
EMPTY_ARCHIVE = b"!<arch>\n"
# nvlink is handed the link's libraries too, and fails on a linker script.
_NVLINK = """\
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
# conda's profile describes conda's layout.
_CUDA_12_PROFILE = """
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib/stubs" "-L$(TOP)/lib"
"""


def lay_out_cuda(
    home: Path,
    arch: Arch,
    cuda: CudaVersion,
    settings: Settings,
    packages: Iterable[str] = (),
    *,
    host: Arch | None = None,
    borrow_from: Path | None = None,
) -> str:
    """Fill `home` with a toolkit that can be moved, all but its driver stubs. Return the release's version.

    `host` is the processor that nvcc will run on. `borrow_from` is a site-packages folder whose NVIDIA
    libraries are used as they are, which saves downloading again what torch brought.
    """
    host = host or host_arch()
    borrowed = cuda_packages.installed_packages(borrow_from) if borrow_from else {}
    with Index(settings) as index:
        release = cuda_packages.buildable_release(index, cuda, arch)
        if cuda.major == 12:
            version = str(release.pins[cuda_packages.CUDA_12_COMPILER])
            compiler = [
                conda.prefix(f"nvcc-{version}", package_set("nvcc-12", host, arch, version=version), settings)
            ]
            (home / "bin").mkdir(parents=True)
            (home / "bin" / "nvcc.profile").write_text(_CUDA_12_PROFILE)
        else:
            wheels = (
                cuda_packages.wheel_of(index, release, name, host) for name in cuda_packages.HOST_PACKAGES
            )
            compiler = [unpacked(index, wheel) for wheel in wheels]
        libraries = [
            unpacked(index, wheel)
            for wheel in cuda_packages.target_wheels(index, release, arch, packages, borrowed)
        ]
    for folder in compiler:
        _add(home, files_below(folder), for_host=True)
    for files in (*map(files_below, libraries), *borrowed.values()):
        _add(home, files, for_host=False)
    _complete(home, arch)
    version = ".".join(map(str, release.version.release[:3]))
    (home / "version.json").write_text(f'{{"cuda": {{"name": "CUDA SDK", "version": "{version}"}}}}\n')
    return version


def _add(home: Path, files: Iterable[tuple[Path, PurePosixPath]], *, for_host: bool) -> None:
    for file, name in files:
        if place := _place(name, for_host=for_host):
            link_or_copy(file, home / place)


def _place(name: PurePosixPath, *, for_host: bool) -> PurePosixPath | None:
    """Where a package's file goes. Programs are the host's, and lib/ is the target's."""
    start = next((n for n, part in enumerate(name.parts[:-1]) if part in _TOP_FOLDERS), None)
    if start is None or name.suffix in (".py", ".pyc"):
        return None
    top, *rest = name.parts[start:]
    if name.name.startswith("libnvvm.so"):  # nvlink opens the host's for link-time optimization
        return PurePosixPath("nvvm/lib64" if for_host else "lib", name.name)
    if top.startswith("lib"):
        return None if for_host else PurePosixPath("lib", *rest)
    return PurePosixPath(top, *rest) if for_host or top == "include" else None


def _complete(home: Path, arch: Arch) -> None:
    libraries = home / "lib"
    (libraries / "stubs").mkdir(parents=True, exist_ok=True)
    (home / "lib64").symlink_to("lib")
    for name in _TARGET_FOLDERS[arch]:
        target = home / "targets" / name
        target.mkdir(parents=True)
        for link, folder in (("include", "include"), ("lib", "lib"), ("lib64", "lib")):
            (target / link).symlink_to(f"../../{folder}")
    for library in sorted([*libraries.glob("*.so.*"), *home.glob("nvvm/lib64/*.so.*")]):
        plain = library.with_name(re.sub(r"\.so\..*", ".so", library.name))
        if not plain.exists():
            plain.symlink_to(library.name)
    # nvcc and CMake link these unasked, and 12.8's package has none of them.
    for name in ("libcudadevrt.a", "libculibos.a"):
        if not (libraries / name).exists():
            (libraries / name).write_bytes(EMPTY_ARCHIVE)
    # pip's packages have few static libraries. The shared one serves, and becomes a requirement of the wheel.
    for library in sorted(libraries.glob("*.so")):
        if not (static := libraries / f"{library.stem}_static.a").exists():
            static.write_text(f"INPUT ( {library.name} )\n")
    (home / "libexec").mkdir()
    (home / "bin" / "nvlink").rename(home / "libexec" / "nvlink")
    write_script(home / "bin" / "nvlink", _NVLINK)
