"""Builds a shared library of CUDA kernels, then the Python module that links it."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = "libdemo_kernels"
# One abi3 wheel serves Python 3.10 and later. Free-threaded Pythons have no stable ABI.
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")


def find_cuda() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        return Path(home)
    if nvcc := shutil.which("nvcc"):
        return Path(nvcc).resolve().parent.parent
    raise SystemExit("nvcc was not found: set CUDA_HOME, or build with tms-wheelkit")


class BuildWithNvcc(build_ext):
    def get_ext_filename(self, fullname):
        # The kernels are a plain library, whose name has no Python suffix.
        if fullname.endswith(KERNELS):
            return str(Path(*fullname.split("."))) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self):
        cuda = find_cuda()
        kernels, module = self.extensions
        library = Path(self.get_ext_fullpath(kernels.name))
        self.build_kernels(cuda, kernels.sources, library)
        module.include_dirs.append(str(cuda / "include"))
        # The stub stands in for the driver's libcuda.so.1, which build machines lack.
        module.library_dirs += [str(library.parent), str(cuda / "lib64" / "stubs")]
        self.build_extension(module)

    def build_kernels(self, cuda, sources, library):
        objects = [str(Path(self.build_temp, Path(source).stem + ".o")) for source in sources]
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        for source, output in zip(sources, objects, strict=True):
            # No -gencode flags: tms-wheelkit gives nvcc those for --gpu.
            command = [cuda / "bin" / "nvcc", "-O2", "-Xcompiler=-fPIC", "-c", source, "-o", output]
            if subprocess.run(command).returncode:
                raise SystemExit(f"nvcc could not compile {source}")
        self.compiler.link_shared_object(
            objects,
            str(library),
            libraries=["cudart"],
            library_dirs=[str(cuda / "lib64")],
            extra_postargs=[f"-Wl,-soname,{library.name}"],
            target_lang="c++",
        )


setup(
    ext_modules=[
        Extension(f"wheelkit_demo.{KERNELS}", ["native/saxpy.cu"]),
        Extension(
            "wheelkit_demo._native",
            ["native/module.c"],
            libraries=[KERNELS.removeprefix("lib"), "cuda"],
            extra_link_args=["-Wl,-rpath,$ORIGIN"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")] if ABI3 else [],
            py_limited_api=ABI3,
        ),
    ],
    cmdclass={"build_ext": BuildWithNvcc},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if ABI3 else {},
)
