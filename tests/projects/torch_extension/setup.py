"""Written as many are: it asks for this machine's GPU, and names its own GPUs and an old C++."""

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)

extension = CUDAExtension(
    "wheelkit_torch_demo._kernels",
    ["csrc/module.cpp", "csrc/scale_add.cu"],
    extra_compile_args={
        "cxx": ["-O1", "-std=c++14"],
        "nvcc": ["-gencode", "arch=compute_70,code=sm_70", "--threads", "8"],
    },
)
setup(packages=["wheelkit_torch_demo"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
