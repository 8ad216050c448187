"""Work out which systems, Pythons, GPUs and torch versions a published wheel fits, and how to install it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.tags import Tag

from tms_wheelkit.analysis.requirements import format_requirement, is_cuda_requirement
from tms_wheelkit.cuda.gpus import KnownGpu, known_gpus
from tms_wheelkit.cuda.torch import TORCH, allows_one_minor_only, allows_torch_version
from tms_wheelkit.index.selection import allows_python, python_tags
from tms_wheelkit.platforms import ARCHES, PythonVersion, known_pythons, promised_glibc
from tms_wheelkit.publish.state import PLAIN_CHANNEL, PublishedWheel, torch_requirement

# This stands for the site's address, which only the reader's browser knows.
SITE_URL = "SITE_URL"
ANY_SYSTEM = "any"
TorchMinor = tuple[int, int]  # (2, 9) for torch 2.9
# A bucket answers 403 for a project that it lacks, and by default uv then stops. This makes it search as pip does.
_SEARCH_ALL_INDEXES = "--index-strategy unsafe-best-match"


class SystemFit(NamedTuple):
    """A system that a wheel installs on, with a remark such as the glibc that it needs."""

    name: str  # the architecture for Linux with glibc, and otherwise the wheel's platform tag
    remark: str = ""


class GpuFit(NamedTuple):
    """A GPU that a wheel runs on, with a remark such as "JIT"."""

    gpu: KnownGpu
    remark: str = ""


@cache
def fitting_systems(tags: frozenset[Tag]) -> tuple[SystemFit, ...]:
    """Return the systems that a wheel with these tags installs on."""
    platforms_by_system = defaultdict(list)
    for platform in sorted({tag.platform for tag in tags}):
        platforms_by_system[_system_name(platform)].append(platform)
    systems = []
    for name, platforms in platforms_by_system.items():
        glibc = promised_glibc(platforms)
        systems.append(SystemFit(name, f"glibc {glibc[0]}.{glibc[1]}+" if glibc else ""))
    return tuple(systems)


def _system_name(platform: str) -> str:
    """Return the architecture of a platform tag for Linux with glibc, and any other tag unchanged."""
    for arch in ARCHES:
        if platform.startswith(("manylinux", "linux")) and platform.endswith(f"_{arch}"):
            return arch
    return platform


@cache
def fitting_pythons(tags: frozenset[Tag], requires_python: str | None) -> tuple[PythonVersion, ...]:
    """Return the CPython versions that can install a wheel, out of those that the tool knows or the tags name."""
    candidates = set(known_pythons())
    for tag in tags:
        if abi := re.fullmatch(r"cp3([0-9]{1,2})(t?)", tag.abi):
            candidates.add(PythonVersion(int(abi[1]), free_threaded=bool(abi[2])))
    wheel_tags = {(tag.interpreter, tag.abi) for tag in tags}
    return tuple(
        python
        for python in sorted(candidates)
        if not wheel_tags.isdisjoint(python_tags(python)) and allows_python(requires_python, python)
    )


def fitting_gpus(wheel: PublishedWheel, system: SystemFit) -> tuple[GpuFit, ...] | None:
    """Return the GPUs that can run all of a wheel's kernels on this system, or None if it has no kernels."""
    if not wheel.gpus:
        return None
    cuda_versions = [tuple(map(int, version.split("."))) for version in wheel.cuda]
    cuda = max(cuda_versions, default=())
    uses_cuda_from_pip = bool(cuda) and any(map(_installs_cuda, wheel.requires))
    fits = []
    for gpu in known_gpus().values():
        # A card goes in any machine. The other GPUs share a chip with an ARM CPU.
        is_possible = "x86_64" in gpu.hosts or system.name in (*gpu.hosts, ANY_SYSTEM)
        support = wheel.gpus.get(gpu.sm)
        if not is_possible or support not in ("native", "jit"):
            continue
        if uses_cuda_from_pip and not gpu.works_with(cuda[:1]):
            continue
        remarks = ["JIT"] if support == "jit" else []
        if uses_cuda_from_pip and not gpu.works_with((*cuda, 0)):
            remarks.append(f"only with CUDA {'.'.join(map(str, gpu.pip_since))}+")
        fits.append(GpuFit(gpu, ", ".join(remarks)))
    return tuple(fits)


@cache
def _installs_cuda(name: str) -> bool:
    """Return whether requiring this package makes pip install CUDA's libraries."""
    return name == TORCH or is_cuda_requirement(Requirement(name))


@cache
def _minors_named_by(specifier: str) -> tuple[TorchMinor, ...]:
    """Return, in order, the minor versions of torch that a specifier names in a pin or an inclusive lower bound."""
    minors = set()
    for clause in torch_requirement(specifier).specifier:
        version = re.match(r"([0-9])\.([0-9]{1,2})\b", clause.version)
        if version and clause.operator in ("==", "===", ">=", "~="):
            minors.add((int(version[1]), int(version[2])))
    return tuple(sorted(minors))


def torch_choices(wheels: Iterable[PublishedWheel]) -> list[TorchMinor]:
    """Return the torch versions to offer as a filter: from the oldest that a wheel names to one after the newest."""
    minors_by_major = defaultdict(list)
    for wheel in wheels:
        for major, minor in _minors_named_by(wheel.torch or ""):
            minors_by_major[major].append(minor)
    choices = []
    for major, minors in sorted(minors_by_major.items()):
        choices += [(major, minor) for minor in range(min(minors), max(minors) + 2)]
    return choices


@cache
def admits_torch(specifier: str, minor: TorchMinor) -> bool:
    """Return whether a specifier admits some release of this minor version of torch."""
    named = _minors_named_by(specifier)
    if named and minor == named[-1]:  # as with ==2.9.1+cu130, which admits no plain release
        return True
    return allows_torch_version([torch_requirement(specifier)], f"{minor[0]}.{minor[1]}")


@cache
def describe_torch(specifier: str | None, abi: str | None) -> tuple[str, str]:
    """Return a short text for the torch that a wheel needs, such as "2.9" or "any", and a remark."""
    if specifier is None:
        return "not needed", ""
    requirement = torch_requirement(specifier)
    text = format_requirement(requirement).removeprefix(TORCH)
    if not allows_one_minor_only(requirement.specifier):
        remark = "built for one release, which it does not name" if abi == "c++" else ""
        return text or "any", remark
    if whole_minor := re.match(r"(?:==|>=|~=)(\d+\.\d+)(?:\.[0*])?(?:,|$)", text):
        return whole_minor[1], ""
    return text.lstrip("="), ""


def install_commands(
    wheel: PublishedWheel, requires: Iterable[str], plain_projects: Container[str]
) -> dict[str, str]:
    """Return the pip and uv commands that install a wheel's version. `plain_projects` are those in simple/."""
    pin = shlex.quote(f"{wheel.name}=={wheel.version}")
    channel = f"{SITE_URL}/{wheel.channel}/"
    if wheel.channel == PLAIN_CHANNEL:
        # The default index may have this very version, and pip prefers no index to another. An installed
        # copy from there, or one with a local version, would satisfy the pin too.
        alone = (
            f"pip install {pin} --force-reinstall --no-deps --no-index --find-links {channel}{wheel.name}/"
        )
        return {
            "pip": f"{alone} &&\npip install {pin} --extra-index-url {channel}",
            "uv": f"uv pip install {pin} --reinstall-package {wheel.name} --index {channel} {_SEARCH_ALL_INDEXES}",
        }
    # PyPI refuses local versions, so the pin is enough.
    pip = f"pip install {pin} --extra-index-url {channel}"
    uv = f"uv pip install {pin} --index {channel}"
    if any(name in plain_projects for name in requires):
        pip += f" --extra-index-url {SITE_URL}/{PLAIN_CHANNEL}/"
        uv += f" --index {SITE_URL}/{PLAIN_CHANNEL}/"
    return {"pip": pip, "uv": f"{uv} {_SEARCH_ALL_INDEXES}"}
