"""Find the switches that may turn a project's CUDA on, in its setup.py, Makefiles, CMake and Meson files."""

import ast
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tms_wheelkit.analysis.python_syntax import last_name, source_of
from tms_wheelkit.builder.source.undeclared_imports import setup_modules
from tms_wheelkit.scan.cmake import parse_cmake
from tms_wheelkit.scan.cuda_source import source_files

# Each value that means off, with the value that the same author would write for on.
_ON_FOR_OFF = {
    "0": "1",
    "OFF": "ON",
    "off": "on",
    "FALSE": "TRUE",
    "False": "True",
    "false": "true",
    "NO": "YES",
    "no": "yes",
    "N": "Y",
    "n": "y",
    "CPU": "CUDA",
    "cpu": "cuda",
    "disabled": "enabled",
}
_OFF_FOR_ON = {on: off for off, on in _ON_FOR_OFF.items()}
_NAMES_GPU = re.compile(r"(?i)cuda|(?<![a-z])gpu|nvcc")
_NAMES_BUILDING = re.compile(
    r"(?i)(?:^|_)(?:build|compile|ops|ext(?:ensions?)?|kernels?|backend|device)(?:_|$)"
)
_NEGATES = re.compile(r"(?i)(?:^|[-_])(?:no|skip|disable|without|cpu[-_]only|only[-_]cpu)(?:[-_]|$)")
# Names of paths and lists, which a build is given anyway, and of switches for something else.
_NOT_A_SWITCH = re.compile(
    r"(?i)(?:^|[-_])(?:home|path|root|dirs?|arch\w*|flags|args|level|jobs|type|version|threads|string|visible"
    r"|found|librar\w+|compiler|tests?|docs?|examples?|bench\w*|debug|ignore|hip|rocm)(?:[-_]|$)"
    r"|HOME$|^CMAKE_|^FORCE_CUDA$|^(?:PYTORCH_)?NVCC$|^CUDA(?:CXX|ARCHS|HOSTCXX)$"
)
_CONTROLS_ALL_CUDA = re.compile(r"(?i)(?:^|[-_])(?:cuda|gpu|cpu[-_]only|only[-_]cpu)$")
_USUAL_SWITCH_NAME = re.compile(r"\w*(?:USE|WITH|ENABLE|BUILD)_(?:CUDA|GPU)")
_MAKE_VARIABLE = re.compile(r"(?m)^(?:(\w+)\s*\?=\s*(\w*)\s*$|ifdef\s+(\w+))")
_MESON_OPTION = re.compile(r"option\s*\(\s*'([\w-]+)'\s*,[^)]*?type\s*:\s*'(boolean|feature)'")
# How each kind of switch is passed to `build`: the flag, and the templates of its key and value.
_FLAG_TEMPLATES = {
    "variable": ("--env", "{name}", "{value}"),
    "cmake-args": ("--env", "CMAKE_ARGS", "-D{name}={value}"),
    "scikit-build": ("-C", "cmake.define.{name}", "{value}"),
    "meson": ("-C", "setup-args", "-D{name}={value}"),
    "argument": ("-C", "--build-option", "{name}"),
}
SwitchKind = Literal["variable", "cmake-args", "scikit-build", "meson", "argument"]


class Switch(NamedTuple):
    """An option or a variable of a project's build, with the value to give it."""

    kind: SwitchKind
    name: str
    value: str
    depth: int = 0  # how deep in the project the build file is that has it

    @property
    def as_flag(self) -> tuple[str, str, str]:
        """The flag of `build` that passes this switch, and the key and the value to give that flag."""
        flag, key, value = _FLAG_TEMPLATES[self.kind]
        return flag, key.format(name=self.name), value.format(name=self.name, value=self.value)

    def __str__(self) -> str:
        flag, key, value = self.as_flag
        return shlex.join([flag, f"{key}={value}"])


def _is_off(value: str) -> bool:
    """Return whether an option's value is empty, or is a word for off."""
    return not value or value.lower() in _ON_FOR_OFF


def turns_cuda_off(name: str, value: str, switches: Sequence[Switch]) -> bool:
    """Return whether a setting turns CUDA off, through one of the project's switches or a name such as USE_CUDA."""
    if not _CONTROLS_ALL_CUDA.search(name) and not any(switch.name == name for switch in switches):
        return False
    if _NEGATES.search(name):
        return not _is_off(value)
    return _is_off(value)


def likely_switches(source: Path) -> list[Switch]:
    """Return the switches that may turn the project's CUDA on and are off by default, the likeliest first."""
    found = [
        *_setup_py_switches(source),
        *_makefile_switches(source),
        *_cmake_switches(source),
        *_meson_switches(source),
    ]
    likely = sorted((switch for switch in found if not _NOT_A_SWITCH.search(switch.name)), key=_rank)
    return list(dict.fromkeys(switch._replace(depth=0) for switch in likely))


def _rank(switch: Switch) -> tuple[bool, bool, int, int]:
    """Return the sort key that puts the likeliest switch first.

    An outer project's switch goes before that of a library inside it, whose kernels it might leave unused.
    """
    mentions_cuda = "cuda" in (switch.name + switch.value).lower()
    return not mentions_cuda, not _NAMES_GPU.search(switch.name), switch.depth, len(switch.name)


def force_build_switches(source: Path) -> list[Switch]:
    """Return the variables that make a setup.py compile, where it would otherwise download a built wheel."""
    if "urlretrieve" not in _read_if_exists(source / "setup.py"):
        return []
    return [switch for switch in _setup_py_switches(source) if switch.name.endswith("FORCE_BUILD")]


def _value_that_turns_on(name: str, default: str, compared: Sequence[str] = ()) -> str | None:
    """Return the value of a switch that turns CUDA on, or None if its default already does.

    `compared` are the values that the build compares the switch with.
    """
    if _NEGATES.search(name):
        return _OFF_FOR_ON.get(default) if _NAMES_GPU.search(name) else None
    if default in _OFF_FOR_ON:
        return None
    for value in compared:
        if value.lower() == "cuda":
            return value
    if re.search("BACKEND|DEVICE", name):
        return "cuda"
    for value in compared:
        if value in _OFF_FOR_ON:
            return value
    return _ON_FOR_OFF.get(default, "1")


def _setup_py_switches(source: Path) -> Iterator[Switch]:
    """Yield the command-line arguments and environment variables that setup.py tests."""
    for module in setup_modules(source):
        nodes = list(ast.walk(module.tree))
        yield from _argument_switches(nodes)
        yield from _variable_switches(nodes)


def _argument_switches(nodes: Sequence[ast.AST]) -> Iterator[Switch]:
    """Yield a switch for each test such as `"--cuda" in sys.argv`."""
    for node in nodes:
        match node:
            case ast.Compare(ast.Constant(str(name)), _, [container]) if last_name(container) == "argv":
                if _NAMES_GPU.search(name) and not _NEGATES.search(name):
                    yield Switch("argument", name, "")


def _variable_switches(nodes: Sequence[ast.AST]) -> Iterator[Switch]:
    """Yield a switch for each environment variable that is read and whose name is about GPUs or building."""
    compared_with = _comparisons(nodes)
    values: dict[str, str | None] = {}
    for node in nodes:
        name, default = _variable_read_by(node)
        if name.isidentifier() and (_NAMES_GPU.search(name) or _NAMES_BUILDING.search(name)):
            compared = _constants_in(compared_with[node]) if node in compared_with else []
            # A bare read says less than one with a default or a comparison, so it replaces nothing.
            if default or compared or name not in values:
                values[name] = _value_that_turns_on(name, default, compared)
    for name, value in values.items():
        if value:
            yield Switch("variable", name, value)


def _comparisons(nodes: Sequence[ast.AST]) -> dict[ast.AST, ast.expr]:
    """Return what each node's value is compared with, either where it stands or through a Python variable."""
    compared_with: dict[ast.AST, ast.expr] = {}
    for node in nodes:
        if isinstance(node, ast.Compare):
            compared_with.update(dict.fromkeys(ast.walk(node.left), node.comparators[0]))
    by_variable = {node.id: right for node, right in compared_with.items() if isinstance(node, ast.Name)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(variable)], value) if variable in by_variable:
                for part in ast.walk(value):
                    compared_with.setdefault(part, by_variable[variable])
    return compared_with


def _variable_read_by(node: ast.AST) -> tuple[str, str]:
    """Return the name of the environment variable that a node reads, and its default. Either may be empty."""
    match node:
        case ast.Call(function, [ast.Constant(str(name)), *rest]):
            # A project's own helper, as in is_enabled("USE_CUDA"), probably reads a variable too.
            may_be_helper = isinstance(function, ast.Name) and "_" in name and name.isupper()
            if may_be_helper or "env" in source_of(function).lower():
                default = getattr(rest[0], "value", None) if rest else None
                return name, str(default or "")
        case ast.Subscript(table, ast.Constant(str(name)), ast.Load()) if last_name(table) == "environ":
            return name, ""
        case ast.Compare(ast.Constant(str(name)), _, [table]) if last_name(table) == "environ":
            return name, ""
    return "", ""


def _constants_in(expression: ast.AST) -> list[str]:
    """Return every literal in an expression, as text."""
    return [str(node.value) for node in ast.walk(expression) if isinstance(node, ast.Constant)]


def _makefile_switches(source: Path) -> Iterator[Switch]:
    """Yield the variables that a Makefile sets with ?= or tests with ifdef, if the build may run make."""
    if not re.search(r"\bmake\b", _python_build_files(source)):
        return
    for file in source_files(source):
        if file.name.lower() in ("makefile", "gnumakefile"):
            for assigned, default, tested in _MAKE_VARIABLE.findall(_read_if_exists(file)):
                name = assigned or tested
                if _NAMES_GPU.search(name) and _is_off(default) and not _NEGATES.search(name):
                    yield Switch("variable", name, _ON_FOR_OFF.get(default, "1"), _depth(file, source))


def _cmake_switches(source: Path) -> Iterator[Switch]:
    """Yield the CMake options that are about GPUs, if the build may run CMake."""
    python_side = _python_build_files(source)
    if not re.search(r"(?i)cmake|scikit.build|skbuild", python_side):
        return
    kind: SwitchKind
    if "scikit_build_core.build" in python_side:
        kind = "scikit-build"
    elif re.search(r"""["']CMAKE_ARGS|scikit.build|skbuild""", python_side):
        kind = "cmake-args"
    else:
        kind = "variable"  # such a setup.py may pass its environment on to CMake
    for file in source_files(source):
        if file.name != "CMakeLists.txt" and file.suffix != ".cmake":
            continue
        for name, default in _cmake_options(_read_if_exists(file)):
            # If the Python side mentions an option, it may turn off what CMake has on by default.
            value = _value_that_turns_on(name, "" if name in python_side else default)
            if value and _NAMES_GPU.search(name):
                yield Switch(kind, name, "OFF" if _is_off(value) else "ON", _depth(file, source))


def _cmake_options(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and default of each option in a CMake file, and of each switch that it tests but never sets."""
    if not _NAMES_GPU.search(text):
        return
    for command, arguments in parse_cmake(text):
        match command, [argument.text for argument in arguments]:
            case "option" | "cmake_dependent_option", [name, _, *rest]:
                yield name, rest[0].upper() if rest else ""
            case "set", [name, default, "CACHE", "BOOL" | "STRING", *_] if _is_off(default):
                yield name, default.upper()
            case "if", [name] if _USUAL_SWITCH_NAME.fullmatch(name):
                if not re.search(rf"(?i:set|option)\s*\(\s*{name}\b", text):
                    yield name, ""


def _meson_switches(source: Path) -> Iterator[Switch]:
    """Yield the Meson options that are about GPUs."""
    text = _read_if_exists(source / "meson.options") + _read_if_exists(source / "meson_options.txt")
    for name, option_type in _MESON_OPTION.findall(text):
        if _NAMES_GPU.search(name) and not _NEGATES.search(name):
            yield Switch("meson", name, "true" if option_type == "boolean" else "enabled")


def _python_build_files(source: Path) -> str:
    """Return the text of pyproject.toml and setup.py, which shows what build tools the project runs."""
    return _read_if_exists(source / "pyproject.toml") + _read_if_exists(source / "setup.py")


def _depth(file: Path, source: Path) -> int:
    """Return the number of parts in a file's path below `source`."""
    return len(file.relative_to(source).parts)


def _read_if_exists(file: Path) -> str:
    return file.read_text("utf-8", "replace") if file.is_file() else ""
