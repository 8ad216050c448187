"""Suggest settings for `init` from a project's own files, without running any of them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, TORCH_LIBRARY_PREFIXES
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.selection import allows_python
from tms_wheelkit.platforms import ARCHES, LOCKED_MINORS, PythonVersion
from tms_wheelkit.settings.sources import read_toml

_CIBUILDWHEEL_FILES = ("cibuildwheel.toml", ".cibuildwheel.toml")  # it reads these before pyproject.toml
_STABLE_ABI = re.compile(
    r"""py[_-]limited[_-]api["']?\s*[=:]\s*(?!\s|[Ff]alse|None|0\b|""|'')|"py-api": "cp3|"limited-api": true"""
)
# CUDA's version in the name of an image or a package: cuda:12.8, cuda12_8, -cu12 or -cuda12x.
_CUDA_IN_NAME = re.compile(r"cuda[-_:/]?(1[2-9])[._-](\d)\b|cuda(1[2-9])_(\d)|(?:-cu|-cuda)(1[2-9])x?\b")
# An indented `import torch` does not count: it is mostly optional, and torch is gigabytes.
_IMPORTS_TORCH = re.compile(r"(?m)^(?:import|from) torch\b|torch\.utils\.cpp_extension")


class SuggestedSetting(NamedTuple):
    """One line of [tool.tms-wheelkit], with the reason to put beside it as a comment."""

    key: str
    value: str | bool | list[str]
    reason: str = ""


def suggest_settings(project: Path, pyproject: Mapping[str, Any]) -> Iterator[SuggestedSetting]:
    """Yield the settings that a project's pyproject.toml, setup files and cibuildwheel settings suggest."""
    setup = "\n".join(_read_without_comments(project / name) for name in ("setup.py", "setup.cfg"))
    cibuildwheel = _cibuildwheel_settings(project, pyproject)
    images = " ".join(re.findall(r'"manylinux-(?:aarch64|x86_64)-image": "([^"]*cuda[^"]*)"', cibuildwheel))
    requirements = _as_json(pyproject, "project", "dependencies") + _as_json(pyproject, "build-system")
    yield SuggestedSetting("arch", list(ARCHES))
    yield _suggest_cuda(images, requirements)
    yield _suggest_pythons(pyproject, setup)
    if images or re.search(r"\b(?:yum|dnf) ", cibuildwheel):
        yield SuggestedSetting("backend", "container", "[tool.cibuildwheel] relies on a container")
    declares_torch = re.search(r'"torch(?![\w-])', _as_json(pyproject, "build-system", "requires"))
    if _IMPORTS_TORCH.search(setup) and not declares_torch:
        reason = "setup.py imports it; pin the version to build against"
        yield SuggestedSetting("build-requires", [TORCH], reason)
    excluded = re.findall(r"""--exclude[ =](?:'|\\")?([\w.*+-]+)""", cibuildwheel)
    still_needed = [pattern for pattern in dict.fromkeys(excluded) if not _is_excluded_by_default(pattern)]
    if still_needed:
        yield SuggestedSetting("exclude", still_needed, "as in the repair command of [tool.cibuildwheel]")


def _cibuildwheel_settings(project: Path, pyproject: Mapping[str, Any]) -> str:
    """Return the project's [tool.cibuildwheel] table as JSON text."""
    for name in _CIBUILDWHEEL_FILES:
        if (project / name).is_file():
            return _as_json(read_toml(project / name), "tool", "cibuildwheel")
    return _as_json(pyproject, "tool", "cibuildwheel")


def _suggest_cuda(images: str, requirements: str) -> SuggestedSetting:
    """Suggest the CUDA version that the project's images or requirements name, or else the default."""
    for text, reason in (
        (images, "as in the project's image"),
        (requirements, "as in the project's requirements"),
    ):
        if match := _CUDA_IN_NAME.search(text):
            named = CudaVersion.parse(".".join(number for number in match.groups() if number))
            # A bare major means the oldest that can be built with.
            oldest = CudaVersion.parse(str(named.major))
            cuda = named if named.release > oldest.release else oldest
            return SuggestedSetting("cuda", [str(cuda)], reason)
    return SuggestedSetting("cuda", [str(DEFAULT_CUDA)])


def _suggest_pythons(pyproject: Mapping[str, Any], setup: str) -> SuggestedSetting:
    """Suggest every Python that the project supports, or only the oldest if it uses the stable ABI."""
    requires_python = json.loads(_as_json(pyproject, "project", "requires-python"))
    if not requires_python:
        in_setup = re.search(r"""python_requires\s*=\s*["']?([<>=!~][^"'\n]*)""", setup)
        requires_python = in_setup[1] if in_setup else ""
    pythons = [PythonVersion(minor) for minor in LOCKED_MINORS]
    versions = [str(python) for python in pythons if allows_python(str(requires_python), python)]
    if not versions:
        raise SettingsError(
            f"the project requires Python {requires_python}, and wheels can be built for "
            f"3.{LOCKED_MINORS[0]} to 3.{LOCKED_MINORS[-1]}",
            fix="widen requires-python",
        )
    if _STABLE_ABI.search(setup + _as_json(pyproject, "tool")):
        return SuggestedSetting("python", versions[:1], "an abi3 wheel covers the later ones too")
    return SuggestedSetting("python", versions)


def _is_excluded_by_default(pattern: str) -> bool:
    """Return whether an `--exclude` for auditwheel names a library of NVIDIA or torch, which repair leaves out."""
    name = pattern.replace("*", "").partition(".so")[0] + ".so"
    return (
        catalogue.is_nvidia_library(name)
        or catalogue.is_driver_library(name)
        or name.startswith(TORCH_LIBRARY_PREFIXES)
    )


def _as_json(document: object, *keys: str) -> str:
    """Return the part of a TOML document under these keys as JSON text, which can be searched whatever its shape."""
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return json.dumps(document, default=str)


def _read_without_comments(path: Path) -> str:
    """Return a file's text without the lines that are comments, or "" if there is no such file."""
    if not path.is_file():
        return ""
    return re.sub(r"(?m)^[ \t]*#.*", "", path.read_text("utf-8-sig", "replace"))
