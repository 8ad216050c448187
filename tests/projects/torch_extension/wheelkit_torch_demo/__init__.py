import torch  # noqa: F401

from wheelkit_torch_demo._kernels import scale_add

__all__ = ["scale_add"]
