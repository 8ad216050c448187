"""Which machines a listed wheel fits, and the commands that install it."""

import re
import shlex
from collections.abc import Container, Iterable
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.tags import Tag

from tms_wheelkit.analysis.requirements import is_cuda_requirement, spelled
from tms_wheelkit.cuda.gpus import Gpu, known_gpus
from tms_wheelkit.cuda.torch import TORCH, admits_named, admits_one_minor
from tms_wheelkit.index.selection import admits_python, python_tags
from tms_wheelkit.platforms import ARCHES, PythonVersion, known_pythons, promised_glibc
from tms_wheelkit.publish.state import PLAIN_CHANNEL, Listed, torch_requirement

# Stands for the site's address, which only the reader's browser knows.
SITE_URL = "SITE_URL"
ANY_SYSTEM = "any"
Minor = tuple[int, int]
# A bucket answers 403 for a project that it lacks, and by default uv then stops. This is how pip searches.
_PAST_A_403 = "--index-strategy unsafe-best-match"


class System(NamedTuple):
    name: str  # an architecture of Linux with glibc, or else the wheel's own tag
    remark: str = ""


class GpuFit(NamedTuple):
    gpu: Gpu
    remark: str = ""


@cache
def systems(tags: frozenset[Tag]) -> tuple[System, ...]:
    platforms: dict[str, list[str]] = {}
    for platform in sorted({tag.platform for tag in tags}):
        is_glibc = platform.startswith(("manylinux", "linux"))
        arch = next((arch for arch in ARCHES if is_glibc and platform.endswith(f"_{arch}")), platform)
        platforms.setdefault(arch, []).append(platform)
    floors = {name: promised_glibc(own) for name, own in platforms.items()}
    return tuple(System(name, f"glibc {at[0]}.{at[1]}+" if at else "") for name, at in floors.items())


@cache
def pythons(tags: frozenset[Tag], requires_python: str | None) -> tuple[PythonVersion, ...]:
    """Of the CPythons that we know or that its tags name."""
    named = filter(None, (re.fullmatch(r"cp3([0-9]{1,2})(t?)", tag.abi) for tag in tags))
    candidates = {*known_pythons(), *(PythonVersion(int(match[1]), bool(match[2])) for match in named)}
    pairs = {(tag.interpreter, tag.abi) for tag in tags}
    fitting = (each for each in sorted(candidates) if not pairs.isdisjoint(python_tags(each)))
    return tuple(each for each in fitting if admits_python(requires_python, each))


def gpus(wheel: Listed, system: System) -> tuple[GpuFit, ...] | None:
    """Those that run all its kernels. None if it has no kernels."""
    if not wheel.gpus:
        return None
    cuda = max((tuple(map(int, each.split("."))) for each in wheel.cuda), default=())
    has_pips_cuda = bool(cuda) and any(map(_brings_cuda, wheel.requires))
    fits = []
    for gpu in known_gpus().values():
        # A card goes in any machine, but the others are one chip with an ARM CPU.
        is_possible = "x86_64" in gpu.hosts or system.name in (*gpu.hosts, ANY_SYSTEM)
        if not is_possible or (support := wheel.gpus.get(gpu.sm)) not in ("native", "jit"):
            continue
        remarks = ["JIT"] if support == "jit" else []
        if has_pips_cuda and not gpu.works_with(cuda[:1]):
            continue
        if has_pips_cuda and not gpu.works_with((*cuda, 0)):
            remarks.append(f"only with CUDA {'.'.join(map(str, gpu.pip_since))}+")
        fits.append(GpuFit(gpu, ", ".join(remarks)))
    return tuple(fits)


@cache
def _brings_cuda(name: str) -> bool:
    return name == TORCH or is_cuda_requirement(Requirement(name))


@cache
def _minors_named(releases: str) -> tuple[Minor, ...]:
    """By the bounds that are admitted themselves."""
    clauses = torch_requirement(releases).specifier
    bounds = (each.version for each in clauses if each.operator in ("==", "===", ">=", "~="))
    named = filter(None, (re.match(r"([0-9])\.([0-9]{1,2})\b", bound) for bound in bounds))
    return tuple(sorted({(int(match[1]), int(match[2])) for match in named}))


def torch_choices(wheels: Iterable[Listed]) -> list[Minor]:
    """From the oldest release that a wheel names to one after the newest."""
    named = {minor for wheel in wheels for minor in _minors_named(wheel.torch or "")}
    choices = []
    for major in sorted({major for major, _ in named}):
        own = [minor for each, minor in named if each == major]
        choices += [(major, minor) for minor in range(min(own), max(own) + 2)]
    return choices


@cache
def admits_torch(releases: str, minor: Minor) -> bool:
    is_named = minor in _minors_named(releases)[-1:]  # as by ==2.9.1+cu130, which admits no plain release
    return is_named or admits_named([torch_requirement(releases)], f"{minor[0]}.{minor[1]}")


@cache
def torch_words(releases: str | None, abi: str | None) -> tuple[str, str]:
    """What to say of the torch that it needs, and a remark."""
    if releases is None:
        return "not needed", ""
    requirement = torch_requirement(releases)
    spelt = spelled(requirement).removeprefix(TORCH)
    if not admits_one_minor(requirement.specifier):
        return spelt or "any", "built for one release, which it does not name" if abi == "c++" else ""
    if first := re.match(r"(?:==|>=|~=)(\d+\.\d+)(?:\.[0*])?(?:,|$)", spelt):
        return first[1], ""
    return spelt.lstrip("="), ""


def install_commands(wheel: Listed, requires: Iterable[str], in_plain: Container[str]) -> dict[str, str]:
    """By installer. `in_plain` are the projects of the plain channel."""
    pin = shlex.quote(f"{wheel.name}=={wheel.version}")
    own = f"{SITE_URL}/{wheel.channel}/"
    if wheel.channel == PLAIN_CHANNEL:
        # The default index may have this very version, and pip prefers no index to another. An installed
        # copy from there, or one with a local version, would satisfy the pin too.
        alone = f"pip install {pin} --force-reinstall --no-deps --no-index --find-links {own}{wheel.name}/"
        return {
            "pip": f"{alone} &&\npip install {pin} --extra-index-url {own}",
            "uv": f"uv pip install {pin} --reinstall-package {wheel.name} --index {own} {_PAST_A_403}",
        }
    # PyPI refuses local versions, so the pin is enough.
    indexes = [own]
    if any(name in in_plain for name in requires):
        indexes.append(f"{SITE_URL}/{PLAIN_CHANNEL}/")
    return {
        "pip": " --extra-index-url ".join([f"pip install {pin}", *indexes]),
        "uv": " --index ".join([f"uv pip install {pin}", *indexes]) + f" {_PAST_A_403}",
    }
