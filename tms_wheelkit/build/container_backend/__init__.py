"""Builds in a manylinux CUDA container, through cibuildwheel."""

from tms_wheelkit.build.container_backend.backend import ContainerBackend

__all__ = ["ContainerBackend"]
