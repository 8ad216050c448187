"""The container backend, which builds in a manylinux image with CUDA, through cibuildwheel."""
