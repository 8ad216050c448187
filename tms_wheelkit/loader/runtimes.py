"""Recognize the libraries that a wheel must not bundle, even under a name that a repair tool has mangled."""

import re

from tms_wheelkit.cuda import catalogue

# Repair tools put a hash after the stem.
_HASH = r"(?:[-.][0-9a-f]{8,16})"
_ENDING = rf"{_HASH}*\.so[.\d]*"
# libibverbs opens the machine's providers, which register with the machine's libibverbs.
_RDMA_CORE = re.compile(
    r"lib(?:ibverbs|rdmacm|ibumad|ibmad|ibnetdisc|mlx[45]|efa|mana|hns|ionic|\w+-rdmav\d+)" + _ENDING
)
# These come with Jetson Linux, and must match its kernel.
_JETSON = re.compile(
    r"libnv(?:argus\w*|buf_\w+|bufsurf\w+|cudla|dla_\w+|media\w*|mm\w*|os|pva\w*|sci\w+|tvmr|v4l2|vic)"
    + _ENDING
)
_OPENMP = re.compile(r"lib(?:gomp|omp|iomp5|nvomp)" + _ENDING)


def without_hash(soname: str) -> str:
    """Return a library's name without the hash that a repair tool has added to it."""
    return re.sub(rf"{_HASH}+(?=\.so)", "", soname)


def is_rdma_core(soname: str) -> bool:
    """Return whether a library belongs to rdma-core, as libibverbs and its providers do."""
    return bool(_RDMA_CORE.fullmatch(soname))


def must_match_machine(soname: str) -> bool:
    """Return whether a library must match the machine's kernel or devices, so that a copy is useless."""
    is_driver = catalogue.is_driver_library(catalogue.unmangle(soname) or soname)
    return is_driver or is_rdma_core(soname) or bool(_JETSON.fullmatch(soname))


def is_openmp(soname: str) -> bool:
    """Return whether a library is the OpenMP runtime of GNU, LLVM, Intel or NVIDIA.

    Each copy in a process has a thread pool of its own.
    """
    return bool(_OPENMP.fullmatch(soname))
