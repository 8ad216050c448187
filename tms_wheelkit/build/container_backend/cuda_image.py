"""Adding CUDA to an image that has none, from the packages that the toolchain backend uses."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.build.container_backend.engine import Engine, Image
from tms_wheelkit.build.container_backend.probe import INSIDE
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain.cuda_layout import lay_out_cuda
from tms_wheelkit.toolchain.driver_stub import link_stub_sources
from tms_wheelkit.version import __version__

_REPOSITORY = "localhost/tms-wheelkit-cuda"
# Not /usr/local/cuda-X.Y, where a project's before-all may install NVIDIA's RPMs.
_HOME = "/opt/cuda"
_INSTALLER = "install_cuda.sh"


def write_toolkit(
    home: Path, arch: Arch, cuda: CudaVersion, settings: Settings, packages: Iterable[str]
) -> None:
    """A toolkit for a container of `arch`. Running the script at its top, in that container, completes it."""
    lay_out_cuda(home, arch, cuda, settings, packages, host=arch)
    for soname, source in link_stub_sources(home / "include").items():
        (home / "lib" / "stubs" / f"{soname}.c").write_text(source, "utf-8")
    shutil.copyfile(INSIDE / _INSTALLER, home / _INSTALLER)


def with_cuda(
    engine: Engine, base: Image, cuda: CudaVersion, settings: Settings, packages: Iterable[str] = ()
) -> Image:
    """`base` with the toolkit added. The engine keeps the result for the next build."""
    names = sorted(set(packages))
    digest = hashlib.sha256(repr((__version__, base.id, names)).encode()).hexdigest()[:12]
    name = f"{_REPOSITORY}:{cuda}-{base.arch}-{digest}"
    with cache.locked(cache.section("scratch") / f"image-{digest}"):
        if image := engine.local_image(name, base.arch):
            return image
        progress.step(f"{base.name} has no CUDA: adding {cuda} to it, as {name}")
        with cache.scratch("toolkit") as folder, engine.labelled() as label:
            write_toolkit(folder / "cuda", base.arch, cuda, settings, names)
            command = ["/bin/bash", f"{_HOME}/{_INSTALLER}"]
            container = engine.run("create", "--network=none", label, *base.run_arguments, *command).strip()
            engine.run("cp", folder / "cuda", f"{container}:{_HOME}")
            engine.run("start", "--attach", container)
            engine.run("commit", '--change=CMD ["/bin/bash"]', container, name)
    return engine.image(name, base.arch, offline=True)
