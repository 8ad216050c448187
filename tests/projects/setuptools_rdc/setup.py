"""Written for one x86 machine: a Makefile does the work, with fixed paths and a fixed GPU."""

import subprocess

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithMake(build_ext):
    def run(self):
        subprocess.run(["make"], check=True)
        super().run()


extension = Extension(
    "setuptools_rdc",
    ["module.cpp"],
    extra_objects=["kernel.o", "device.o", "linked.o"],
    include_dirs=["/usr/local/cuda/include", "/usr/include"],
    library_dirs=["/usr/local/cuda/lib64", "/usr/lib/x86_64-linux-gnu"],
    libraries=["cudart"],
    extra_compile_args=["-march=native"],
)
setup(name="setuptools-rdc", version="1.0", ext_modules=[extension], cmdclass={"build_ext": BuildWithMake})
