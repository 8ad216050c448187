"""CUDA versions, NVIDIA's packages, GPUs and fatbins."""
