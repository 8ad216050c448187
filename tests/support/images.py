"""Images that look like manylinux to cibuildwheel, made from Debian's packages and kept between runs.

Debian's compiler needs glibc 2.34, so their wheels are for tests only.
"""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.engine import HOME, locked, run
from tests.support.session import open_index
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.settings.keys import Settings

PYTHON = "3.11"
_DEBIAN_ARCHES = {"aarch64": "arm64", "x86_64": "amd64"}
_PACKAGES = (
    "base-files,bash,coreutils,dash,debianutils,findutils,g++,grep,gzip,libc-bin,libnuma-dev,libpython3-dev,"
    "make,mawk,python3,python3-venv,sed,tar"
)
_WHEELS = ("build", "packaging", "pip", "pyproject-hooks", "setuptools", "wheel")
# The packages are unpacked and not installed, which is minutes quicker. This does what their scripts would.
_FINISH = """
set -e
for pair in which.debianutils:which mawk:awk gcc:cc g++:c++; do ln -s "${pair%:*}" "/usr/bin/${pair#*:}"; done
echo root:x:0:0:root:/root:/bin/bash > /etc/passwd
mkdir -p /usr/local/bin
ldconfig
python3 -m venv --without-pip /opt/python/cp311-cp311
ln -s cp311-cp311 /opt/python/cp39-cp39
/opt/python/cp311-cp311/bin/python "$(ls /opt/wheels/pip-*)/pip" install --quiet pip build
python3 -m compileall -q -j 0 /usr/lib/python3.11 > /dev/null || true
"""
_VARIABLES = (
    "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PIP_NO_INDEX=1",
    "PIP_FIND_LINKS=/opt/wheels",
)
_RECIPE = hashlib.sha256(repr((_PACKAGES, _WHEELS, _FINISH, _VARIABLES)).encode()).hexdigest()[:8]


def plain_image(podman, arch, prefix=()):
    """Compilers, Python and libnuma, and no CUDA. `prefix` is from `emulation`."""
    name = f"localhost/wheelkit-test:{arch}-{_RECIPE}"
    with locked(f"image-{arch}"), tempfile.TemporaryDirectory(dir=HOME) as folder:
        if not podman.has(name):
            unfinished = import_folder(
                podman, _debian(Path(folder, "root"), arch), arch, f"{name}-unfinished"
            )
            container = podman(
                "create", "--pull=never", unfinished, "bash", "-c", _FINISH, prefix=prefix
            ).strip()
            try:
                podman("start", "--attach", container, prefix=prefix)
                podman("commit", '--change=CMD ["/bin/bash"]', container, name, prefix=prefix)
            finally:
                podman("rm", "--force", container, prefix=prefix)
                podman("untag", unfinished)
    return name


def cuda_image(podman, arch, prefix=(), cuda="13.0"):
    """The plain image with CUDA at /usr/local/cuda, added as the product does it."""
    name = f"localhost/wheelkit-test:{arch}-cuda{cuda}"
    script = (
        "import sys\n"
        "from tests.support.session import default_session\n"
        "from tms_wheelkit.builder.container.image import *\n"
        "engine, (name, arch, cuda) = Engine('podman'), sys.argv[1:]\n"
        "plain = engine.get_or_pull_image(name, arch, offline=True)\n"
        "print(image_with_cuda(engine, plain, CudaVersion.parse(cuda), default_session()).name)"
    )
    plain = plain_image(podman, arch, prefix)
    made = run(*prefix, sys.executable, "-c", script, plain, arch, cuda, env=os.environ | podman.variables)
    podman("tag", made.strip(), name)
    return name


def import_folder(podman, root, arch, name):
    def owned_by_root(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    archive = root.with_suffix(".tar")
    with tarfile.open(archive, "w") as tar:
        tar.add(root, ".", filter=owned_by_root)
    variables = (f"--change=ENV={variable}" for variable in _VARIABLES)
    podman("import", "--quiet", f"--arch={_DEBIAN_ARCHES[arch]}", *variables, archive, name)
    return name


def _debian(root, arch):
    run(
        "mmdebstrap", "--quiet", "--mode=chrootless", "--variant=extract", f"--include={_PACKAGES}",
        f"--architectures={_DEBIAN_ARCHES[arch]}", "bookworm", root,
    )  # fmt: skip
    for unused in ("doc", "info", "locale", "man"):
        shutil.rmtree(root / "usr/share" / unused, ignore_errors=True)
    (root / "opt/wheels").mkdir(parents=True)
    with open_index(Settings()) as index:
        for project in _WHEELS:
            wheel = index.best_wheel(Requirement(project), Platform(arch, PythonVersion.parse(PYTHON)))
            shutil.copy(index.download(wheel), root / "opt/wheels")
    return root
