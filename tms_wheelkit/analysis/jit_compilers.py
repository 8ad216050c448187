"""The ptxas and NVRTC with which a wheel compiles kernels on the user's machine."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.analysis.target import host_elves
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.store import Entry
from tms_wheelkit.wheel.inventory import Inventory, Member
from tms_wheelkit.wheel.read import search_member

_NVRTC, _NVCC_PACKAGE = "libnvrtc.so", "nvidia-cuda-nvcc"
_BANNER = re.compile(rb"Cuda compilation tools, release [0-9][0-9]\.[0-9][0-9]?,")


class Compiler(NamedTuple):
    file: str | None
    words: str  # they read on from the file's name
    cuda: tuple[int, int]


def newest_compilers(wheel: WheelAnalysis) -> list[Compiler]:
    """Of each kind. A wheel may hold a second ptxas for the newest GPUs, or libraries for two CUDA majors."""
    kinds = (
        [*_bundled(wheel, "ptxas"), *_required_ptxas(wheel)],
        [*_bundled(wheel, _NVRTC), *_required_nvrtc(wheel)],
    )
    return [max(kind, key=lambda compiler: compiler.cuda) for kind in kinds if kind]


def _bundled(wheel: WheelAnalysis, kind: str) -> Iterator[Compiler]:
    for member, elf in host_elves(wheel.inventory):
        name = posixpath.basename(member.name)
        is_one = (catalogue.unmangle(name) or name).startswith(kind) and elf.machine == wheel.platform.arch
        if is_one and member.sha256 and (cuda := _release(wheel.inventory, member)):
            yield Compiler(member.name, f"is the {kind.removeprefix('lib').removesuffix('.so')}", cuda)


def _release(inventory: Inventory, member: Member) -> tuple[int, int] | None:
    entry = Entry(cache.section("index") / "facts", ["analysis/jit_compilers.py"], member.sha256)
    if (banners := entry.read()) is None:
        entry.write(banners := [found.decode() for found in search_member(inventory, member.name, _BANNER)])
    numbers = (re.findall(r"\d+", banner) for banner in banners)
    return max(((int(major), int(minor)) for major, minor in numbers), default=None)


def _required_ptxas(wheel: WheelAnalysis) -> Iterator[Compiler]:
    asked = set(map(name_of, wheel.resolved.in_force()))
    for each in wheel.resolved.base.installed:
        is_own = each.name in asked or wheel.inventory.name in each.required_by
        if is_own and each.name.startswith(_NVCC_PACKAGE):
            yield Compiler(
                None, f"the wheel gets from {each.name} the ptxas", (each.version.major, each.version.minor)
            )


def _required_nvrtc(wheel: WheelAnalysis) -> Iterator[Compiler]:
    for file, elf in wheel.own.items():
        for name in (*elf.needed, *sorted(elf.dlopen_names)):
            for provider, _ in wheel.resolved.shipping(name) if name.startswith(_NVRTC) else ():
                if catalogue.package_named(provider.name):
                    words = f"gets from {provider.name} the nvrtc"
                    yield Compiler(file.label, words, (provider.version.major, provider.version.minor))
