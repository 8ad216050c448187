"""Telling a vendored library from one that an earlier build left."""

import shutil
import subprocess

from tests.support.binaries import compilers, library, module
from tests.support.projects import write_files
from tms_wheelkit.builder.plan import plan_jobs
from tms_wheelkit.builder.source.copy import ProjectSource, make_private_copy
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.settings.keys import Settings


def test_only_libraries_for_the_target_with_no_sign_of_a_build_are_kept(tmp_path):
    project = write_files(tmp_path / "project", {"setup.py": "", "made/Makefile": "", "pkg/_C.abi3.so": ""})
    binaries = {
        "vendor/libarm.so": library(needs=["libcudart.so.13"]),
        "vendor/libx86.so": library(arch="x86_64"),
        "vendor/libcu12.so": library(needs=["libcudart.so.12"]),
        "vendor/_C.so": module(),
        "made/libmade.so": library(),
        "pkg/libinplace.so": library(),
        "cpp/build/out/libout.so": library(),
    }
    for name, binary in binaries.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(binary, project / name)
    for arch in ARCHES:
        subprocess.run(
            [compilers(arch).tools / "ar", "rc", project / f"vendor/lib{arch}.a", library(arch=arch)],
            check=True,
        )

    (job,) = plan_jobs(Settings(arch="aarch64", cuda="13.0"))
    copy = make_private_copy(ProjectSource(project), job, Settings(), tmp_path / "copy")

    kept = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.suffix in (".so", ".a")}
    assert kept == {"vendor/libarm.so", "vendor/libaarch64.a"}
