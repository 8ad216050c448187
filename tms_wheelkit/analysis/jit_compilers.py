"""Find the ptxas and NVRTC with which a wheel compiles kernels on the user's machine."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.store import CacheEntry
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.read import search_member

_NVRTC = "libnvrtc.so"
_NVCC_PACKAGE = "nvidia-cuda-nvcc"
_BANNER = re.compile(rb"Cuda compilation tools, release [0-9][0-9]\.[0-9][0-9]?,")


class JitCompiler(NamedTuple):
    """A ptxas or NVRTC that a wheel bundles or requires."""

    file: str | None  # the wheel's file that is the compiler, or that uses it
    description: str  # the start of a finding's message, which follows the file's name
    cuda: tuple[int, int]


def newest_compilers(wheel: WheelAnalysis) -> list[JitCompiler]:
    """Return the newest ptxas and the newest NVRTC that a wheel has.

    A wheel may hold a second ptxas for the newest GPUs, or libraries for two CUDA majors.
    """
    ptxas = [*_bundled_compilers(wheel, "ptxas"), *_required_ptxas(wheel)]
    nvrtc = [*_bundled_compilers(wheel, _NVRTC), *_required_nvrtc(wheel)]
    return [max(compilers, key=lambda each: each.cuda) for compilers in (ptxas, nvrtc) if compilers]


def _bundled_compilers(wheel: WheelAnalysis, prefix: str) -> Iterator[JitCompiler]:
    """Yield the compilers in the wheel whose file names start with `prefix`."""
    tool = prefix.removeprefix("lib").removesuffix(".so")
    for member, elf in host_binaries(wheel.inventory):
        name = posixpath.basename(member.name)
        name = catalogue.unmangle(name) or name
        if not name.startswith(prefix) or elf.machine != wheel.platform.arch or not member.sha256:
            continue
        cuda = _release_in_banner(wheel.inventory, member)
        if cuda:
            yield JitCompiler(member.name, f"is the {tool}", cuda)


def _release_in_banner(inventory: Inventory, member: WheelMember) -> tuple[int, int] | None:
    """Return the CUDA release in a compiler's version banner. The search is cached by the file's hash."""
    entry = CacheEntry(cache.section("index") / "facts", ["analysis/jit_compilers.py"], member.sha256)
    banners = entry.read()
    if banners is None:
        banners = [found.decode() for found in search_member(inventory, member.name, _BANNER)]
        entry.write(banners)
    numbers = (re.findall(r"\d+", banner) for banner in banners)
    return max(((int(major), int(minor)) for major, minor in numbers), default=None)


def _required_ptxas(wheel: WheelAnalysis) -> Iterator[JitCompiler]:
    """Yield the ptxas of each nvcc package that the wheel requires directly."""
    required = {requirement_name(requirement) for requirement in wheel.resolved.applicable()}
    for package in wheel.resolved.base.installed:
        is_direct = package.name in required or wheel.inventory.name in package.required_by
        if is_direct and package.name.startswith(_NVCC_PACKAGE):
            cuda = (package.version.major, package.version.minor)
            yield JitCompiler(None, f"the wheel gets from {package.name} the ptxas", cuda)


def _required_nvrtc(wheel: WheelAnalysis) -> Iterator[JitCompiler]:
    """Yield each NVRTC that the wheel's binaries link or open, and that one of NVIDIA's packages provides."""
    for file, elf in wheel.own.items():
        for name in (*elf.needed, *sorted(elf.dlopen_names)):
            if not name.startswith(_NVRTC):
                continue
            for provider, _ in wheel.resolved.providers_of(name):
                if catalogue.package_named(provider.name):
                    cuda = (provider.version.major, provider.version.minor)
                    yield JitCompiler(file.label, f"gets from {provider.name} the nvrtc", cuda)
