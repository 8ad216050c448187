"""What a source says about its GPU code: whether it has any, and which switches may turn it on."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tms_wheelkit.analysis.python_syntax import last_name, source_of
from tms_wheelkit.builder.source.nvidia_packages import source_files
from tms_wheelkit.builder.source.undeclared_imports import setup_modules

_CMAKE_OPTION = re.compile(
    r'(?i)\boption\s*\(\s*(\w+)\s+"[^"]*"\s*(?:"?(?:OFF|FALSE|NO|0)"?\s*)?\)'
    r'|\bset\s*\(\s*(\w+)\s+"?(?:OFF|FALSE|NO|0)"?\s+CACHE\s+BOOL'
)
_MESON_OPTION = re.compile(r"option\s*\(\s*'([\w-]+)'\s*,[^)]*?type\s*:\s*'(boolean|feature)'")
_NAMES_GPU = re.compile(r"(?i)cuda|gpu|nvcc")
_NAMES_BUILDING = re.compile(
    r"(?i)(?:^|_)(?:build|compile|ops|ext(?:ensions?)?|kernels?|backend|device)(?:_|$)"
)
# Places and lists, which a build is given anyway, and switches that turn something off.
_NO_SWITCH = re.compile(
    r"(?i)(?:^|_)(?:home|path|root|dir|arch\w*|flags|args|level|jobs|type|version|threads|string|visible"
    r"|no|skip|disable|without|only|tests?|docs?|debug|ignore)(?:_|$)|HOME$|^FORCE_CUDA$|^(?:PYTORCH_)?NVCC$|^CUDA(?:CXX|ARCHS|HOSTCXX)$"
)


def first_kernel_file(files: Iterable[Path], source: Path) -> str | None:
    kernels = (file for file in files if file.suffix == ".cu")
    return next((file.relative_to(source).as_posix() for file in kernels), None)


def likely_switches(source: Path) -> list[str]:
    """As flags of ours, the likeliest first."""
    found = [*_variables(source), *_cmake_options(source), *_meson_options(source)]
    likely = [(name, flag) for name, flag in found if not _NO_SWITCH.search(name)]
    likely.sort(
        key=lambda each: ("cuda" not in each[0].lower(), not _NAMES_GPU.search(each[0]), len(each[0]))
    )
    return list(dict.fromkeys(flag for _, flag in likely))


def _variables(source: Path) -> Iterator[tuple[str, str]]:
    for module in setup_modules(source):
        for node in ast.walk(module.tree):
            name = _variable_read_by(node)
            if name and name.isidentifier() and (_NAMES_GPU.search(name) or _NAMES_BUILDING.search(name)):
                yield name, f"--env {name}={'cuda' if re.search('BACKEND|DEVICE', name) else 1}"


def _variable_read_by(node: ast.AST) -> str | None:
    match node:
        case ast.Call(function, [ast.Constant(str(name)), *_]) if "env" in source_of(function).lower():
            return name
        case ast.Subscript(table, ast.Constant(str(name))) if last_name(table) == "environ":
            return name
        case ast.Compare(ast.Constant(str(name)), _, [table]) if last_name(table) == "environ":
            return name
    return None


def _cmake_options(source: Path) -> Iterator[tuple[str, str]]:
    drivers = _text(source / "pyproject.toml") + _text(source / "setup.py")
    if not re.search(r"(?i)cmake|scikit.build|skbuild", drivers):
        return
    has_settings = "scikit_build_core" in drivers
    for file in source_files(source):
        if file.name == "CMakeLists.txt":
            for name in filter(_NAMES_GPU.search, map("".join, _CMAKE_OPTION.findall(_text(file)))):
                yield name, f"-C cmake.define.{name}=ON" if has_settings else f"--env CMAKE_ARGS=-D{name}=ON"


def _meson_options(source: Path) -> Iterator[tuple[str, str]]:
    for name, kind in _MESON_OPTION.findall(
        _text(source / "meson.options") + _text(source / "meson_options.txt")
    ):
        if _NAMES_GPU.search(name):
            yield name, f"-C setup-args=-D{name}={'true' if kind == 'boolean' else 'enabled'}"


def _text(file: Path) -> str:
    return file.read_text("utf-8", "replace") if file.is_file() else ""
