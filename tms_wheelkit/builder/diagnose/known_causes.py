"""Recognise the well-known ways for a build to fail by their messages, and give the fix for each."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.source.undeclared_imports import missing_module
from tms_wheelkit.cuda.torch import TORCH_FOR_CXX_17
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.report.text import join_names
from tms_wheelkit.scan import advice, build_needs, x86
from tms_wheelkit.scan.run import scan_source
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.values import conda_name

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SOURCE = r"[^\s':]+\.(?:c|cc|cpp|cxx|cu|pyx)"
_NO_SOURCE = re.compile(
    rf"{_SOURCE}'?(?:, needed by|: No such file| doesn't match any files)|Cannot find source file"
    r"|does not contain a CMakeLists\.txt|which is not an existing directory"
)
_NO_HEADER = re.compile(r"error: ([\w./+-]+): No such file|cannot open source file '([\w./+-]+)'")
_NO_LIBRARY = re.compile(
    r"cannot find -l\w|Could NOT find |Could not find a package configuration|Dependency '.*' not found"
)
_DOWNLOAD = re.compile(
    r"(?:downloading|Failed to clone repository:|unable to access) '(\w+://[^']+)'|URLError|Each download failed"
)
_LANGUAGE = re.compile(
    r"(?P<Rust>(?i:\b(?:rustc|rustup|cargo|rust compiler|puccinialin)\b))|(?P<Fortran>gfortran|CMAKE_Fortran_COMPILER)"
)
# Either cargo is missing, or this machine's cargo gave objects of its own architecture to the target's linker.
_NO_CARGO = re.compile(
    r"error: linking with '\S+' failed(?s:.*)(?:option '-m64'|file in wrong format|incompatible with)"
    r"|Cargo, the Rust package manager, is not installed"
)
# Turns every kind of quote into '. gcc's quotes depend on the locale, and nvcc and the assembler have their own.
_QUOTES = str.maketrans('\u2018\u2019`"', "''''")
_CUDA_HEADER = (
    r"(?:cuda\w*|cu(?:blas|sparse|solver|fft|rand|dnn|pti|file|tensor|Complex)\w*|nccl\w*|nv(?:rtc|ml|JitLink"
    r"|ToolsExt|shmem|jpeg)\w*|npp\w*|driver_types|vector_types|fatbinary_section)\.h"
    r"|(?:crt|nv|cuda|cub|thrust|nvtx3)/[\w./]+"
)
_CUDA_LIBRARY = (
    r"cuda\w*|cu(?:blas|sparse|solver|fft|rand|dnn|pti|file)\w*|nccl|nv(?:rtc|JitLink|ToolsExt|idia-ml)"
)
_REMOVED_IN_CUDA_13 = (
    "clockRate|computeMode|cooperativeMultiDeviceLaunch|deviceOverlap|kernelExecTimeoutEnabled"
    "|maxTexture1DLinear|memoryClockRate|singleToDoublePrecisionPerfRatio"
)
_NAMES_VARIABLE = re.compile(r"(?i:\benv(?:ironment)? ?var)|^KeyError: '[A-Z][A-Z0-9_]+'$")
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b|(?<=^KeyError: ')\w+")
# The assembler's and the linker's errors about x86 code, which name no line of the source.
_X86_ERROR_WITHOUT_LOCATION = re.compile(
    rf"(?:\.s|input}}):\d+: Error: (?:.* -- '(\w+))?|undefined reference to '({x86.INTRINSIC})\b"
)
_SOURCE_LOCATION = re.compile(r":\d+:\d+: |\(\d+\): ")
_MAY_BE_ERROR = re.compile(r"rror|fatal|cannot|undefined|incompatible")
# Command lines can be many kilobytes long, and hold no diagnosis.
_MAX_LINE_LENGTH = 1000


def _missing_header_pattern(header: str) -> str:
    """Return a pattern for the compilers' errors about a missing header whose name matches `header`."""
    return (
        rf"(?:error: |cannot open source file )'?({header})'?"
        r"(?:: No such file| file not found|(?<=')\s*$)"
    )


class BuildAdvice(NamedTuple):
    """What the user should do about a failed build."""

    text: str
    flags: tuple[str, ...] = ()  # the flags that carry it out, if there are any
    is_for_scan: bool = False  # whether `scan` can list every line that has this problem


class _X86Code(NamedTuple):
    """Code or a flag that works only on x86."""

    subject: str  # the header, intrinsic, instruction or flag
    problem: str
    fix: str

    def to_advice(self, *, translated: bool) -> BuildAdvice:
        """Return the advice, which offers --translate-x86 if that can help and was not used already."""
        if translated:
            text = f"--translate-x86 cannot translate this; {self.problem}: {self.fix}"
            return BuildAdvice(text, is_for_scan=True)
        fix = advice.with_translate_offer(self.fix, self.subject)
        flags = () if fix == self.fix else ("--translate-x86",)
        return BuildAdvice(f"{self.problem}: {fix}", flags, is_for_scan=True)


def _x86_header(name: str) -> _X86Code:
    return _X86Code(name, f"{name} exists only on x86", advice.fix_for_header(name))


def _x86_intrinsic(name: str) -> _X86Code:
    return _X86Code(name, f"{name} exists only on x86", advice.fix_for_intrinsic(name))


def _x86_assembly(name: str) -> _X86Code:
    return _X86Code(name, "the source holds x86 assembly", advice.fix_for_assembly(name))


def _x86_flag(flag: str) -> _X86Code:
    return _X86Code(flag, f"{flag} is an option of x86 compilers only", advice.FOR_FLAG_ANYWHERE)


def _x86_target_attribute(name: str) -> _X86Code:
    return _X86Code(name, f'target("{name}") names an x86 feature', advice.FOR_TARGET)


def _missing_cuda_file(name: str) -> BuildAdvice:
    """Return the advice for a header or a library of CUDA's that the compiler cannot find."""
    return BuildAdvice(
        f"the compiler cannot find CUDA's {name}: have the build take its CUDA directory from CUDA_HOME, "
        "or name a --cuda that has this file"
    )


def _standard_too_old_for_torch(standard: str) -> BuildAdvice:
    """Return the advice for a project that asks for an older C++ than torch's headers need."""
    cause = f"this torch needs {standard}, and the project asks for an older standard"
    if standard != "C++20":
        return BuildAdvice(f"{cause}: raise it with --patch")
    flags = ("--torch", TORCH_FOR_CXX_17)
    return BuildAdvice(
        f"{cause}: name an older torch, as with {' '.join(flags)}, or raise the standard with --patch", flags
    )


def _from_template(template: str) -> Callable[[str], BuildAdvice]:
    """Return a function that makes advice by putting its argument in place of the template's {}."""
    return lambda name: BuildAdvice(template.format(name))


# Each pattern comes with a function that explains it, given the first group that matched.
_CAUSES: tuple[tuple[str, Callable[[str], BuildAdvice | _X86Code]], ...] = (
    (_missing_header_pattern(x86.HEADER), _x86_header),
    (rf"(?:error|fatal).*(?:unrecognized|unsupported|[Uu]nknown).* option '({x86.FLAG})'", _x86_flag),
    (rf"error: unknown value '({x86.CPU})' for '-m\w+'", lambda cpu: _x86_flag(f"-march={cpu}")),
    (r"error: '(-fcf-protection=\w+)' is not supported", _x86_flag),
    (
        r"error: unknown value '(native)' for '-m\w+'",
        _from_template(
            "-march={} asks for the build machine's CPU, which is not the target's: drop the flag"
        ),
    ),
    (
        r"error: inlining failed in call to 'always_inline' '.*?(\w+)(?:\(.*)?': target specific option mismatch",
        _from_template(
            "{} needs instructions that not every CPU has, and -march=native is always left out: "
            "name the CPU with --cpu, or for x86_64 with --env CFLAGS=-march=x86-64-v3 and the same for CXXFLAGS"
        ),
    ),
    (
        rf"error.*(?:'({x86.INTRINSIC})' (?:was not declared|undeclared|does not name|has not been|is undefined)"
        rf"|(?:declaration of function|unknown type name|undeclared \w+|no arguments to)"
        rf" '({x86.INTRINSIC})')"
        rf"|undefined (?:reference to '|symbol: )({x86.INTRINSIC})\b",
        _x86_intrinsic,
    ),
    (rf"Error: unknown mnemonic '({x86.MNEMONIC})'", _x86_assembly),
    (
        rf"error: unknown register name '%?({x86.REGISTER})'|error: (impossible constraint) in 'asm'",
        _x86_assembly,
    ),
    (
        r"error: (?:pragma or attribute 'target\('|.*\barch extension ')"
        r"((?:no-)?(?:s?sse|avx|fma|bmi)[^']*)'",
        _x86_target_attribute,
    ),
    (
        r"error.*narrowing conversion.* from '(?:const )?(char)' to '(?:signed char|int8_t)'",
        lambda _: BuildAdvice(
            f"plain char is unsigned on aarch64: {advice.FOR_NARROWED_CHAR}", is_for_scan=True
        ),
    ),
    (
        r"error: narrowing conversion of '(-\d+)' from '\w+' to 'char'",
        lambda _: BuildAdvice(f"plain char is unsigned on aarch64: {advice.FOR_CHAR}", is_for_scan=True),
    ),
    (r"#error.*(C\+\+\d\d) or later compatible compiler is required", _standard_too_old_for_torch),
    (
        rf"error: .*cudaDeviceProp'.* has no member (?:named )?'({_REMOVED_IN_CUDA_13})'",
        _from_template(
            "CUDA 13 removed cudaDeviceProp's {}: build with --cuda 12.9, "
            "or use cudaDeviceGetAttribute in a --patch"
        ),
    ),
    (_missing_header_pattern(_CUDA_HEADER), _missing_cuda_file),
    (rf"cannot find -l({_CUDA_LIBRARY})\b", lambda name: _missing_cuda_file(f"lib{name}.so")),
    (
        r"Unsupported gpu architecture '(\w+)'",
        _from_template("this CUDA cannot compile for {}: choose the GPUs with --gpu, or another --cuda"),
    ),
    (
        r"unsupported (GNU|clang) version",
        _from_template("nvcc refuses this {} compiler as too new: use an older one, or a newer --cuda"),
    ),
    (
        r"ld: (\S+): error adding symbols: file in wrong format"
        r"|skipping incompatible (\S+) when .*\n.*cannot find",
        _from_template(
            "{} was built for another architecture: build it from source, or take it out of the source tree"
        ),
    ),
)


def known_cause_advice(compiler_output: str, *, translated: bool = False) -> BuildAdvice | None:
    """Return the advice for the earliest compiler or linker error that has a known cause.

    `translated` is whether the build already used --translate-x86.
    """
    output = COLOUR_CODE.sub("", compiler_output).translate(_QUOTES)
    lines = (line[:_MAX_LINE_LENGTH] for line in output.splitlines())
    errors = "\n".join(filter(_MAY_BE_ERROR.search, lines))
    matches = []
    for pattern, explain in _CAUSES:
        if match := re.search(pattern, errors, re.MULTILINE):
            matches.append((match, explain))
    if not matches:
        return None
    earliest, explain = min(matches, key=lambda pair: pair[0].start())
    subject = next(group for group in earliest.groups() if group)
    cause = explain(subject)
    if isinstance(cause, _X86Code):
        return cause.to_advice(translated=translated)
    return cause


def locate_x86_code(source: Path, error: str) -> str:
    """Return a note on where the source has the x86 code behind an assembler's or linker's error, or "".

    The assembler names only a temporary file, and the linker only a function, so this runs `scan`.
    """
    match = _X86_ERROR_WITHOUT_LOCATION.search(error.translate(_QUOTES))
    if not match:
        return ""
    mnemonic, intrinsic = match.groups()
    check = "x86-intrinsic" if intrinsic else "x86-assembly"
    try:
        report = scan_source(source, Settings())
    except WheelkitError:
        return ""
    findings = [finding for finding in report.findings if finding.check == check]
    if not findings:
        return ""
    exact = [finding for finding in findings if finding.subject == (mnemonic or intrinsic)]
    locations = [f"{finding.file}:{finding.line}" for finding in exact or findings]
    return f" (scan finds x86 code at {join_names(locations)})"


def missing_compiler_advice(error: str, context: str) -> BuildAdvice | None:
    """Return the advice for a build that needs Rust or Fortran, which the toolchain does not have."""
    if _NO_CARGO.search(context.translate(_QUOTES)):
        return BuildAdvice(build_needs.fix_for_language("Rust"))
    # In a message about a line of C, a word such as "cargo" is only part of a path or a name.
    if _SOURCE_LOCATION.search(error):
        return None
    language = _LANGUAGE.search(error)
    if language and language.lastgroup:
        return BuildAdvice(build_needs.fix_for_language(language.lastgroup))
    return None


def is_missing_source_file(error: str) -> bool:
    """Return whether the error says that a source file or directory of the project does not exist."""
    return bool(_NO_SOURCE.search(error.translate(_QUOTES)))


def missing_input_advice(
    error: str, context: str, settings: Settings, *, in_container: bool
) -> BuildAdvice | None:
    """Return the advice for a build that lacks a Python module, a download, a system library or a variable.

    The advice never asks for something that `settings` already has.
    """
    error = error.translate(_QUOTES)
    if module := missing_module(error):
        return _missing_module_advice(module.name, settings)
    if _DOWNLOAD.search(error):
        addresses = _DOWNLOAD.findall(f"{error}\n{context}")
        address = next(filter(None, addresses), "a file")
        return BuildAdvice(f"the project downloads {address} as it builds: {build_needs.FOR_DOWNLOAD}")
    if _NO_HEADER.search(error) or _NO_LIBRARY.search(error):
        if in_container:
            return BuildAdvice("if a system package has it, install that with --before-build")
        return _missing_library_advice(error, settings)
    if _NAMES_VARIABLE.search(error):
        for name in _VARIABLE.findall(error) or ["NAME"]:
            if name not in settings.env:
                return BuildAdvice(
                    f"set it with --env {name}=VALUE, in which placeholders such as {{cuda_major}} are filled in"
                )
    return None


def _missing_module_advice(module: str, settings: Settings) -> BuildAdvice:
    """Return the advice for a Python module that the build could not import."""
    required = (requirement_name(Requirement(line)) for line in settings.build_requires)
    if canonicalize_name(module) in required:
        return BuildAdvice(
            f"the package {module} has no such module: name the package that does, or another version"
        )
    return BuildAdvice(
        f"if the project needs {module} without saying so, name its package with --build-requires"
    )


def _missing_library_advice(error: str, settings: Settings) -> BuildAdvice | None:
    """Return advice on which conda-forge packages have a missing header or library. None if already added."""
    header = _NO_HEADER.search(error)
    packages = build_needs.conda_packages_with_header(header[1] or header[2]) if header else []
    if not packages:
        return BuildAdvice(
            "if it belongs to a system library, add that from conda-forge with --conda-packages NAME"
        )
    already_added = set(map(conda_name, settings.conda_packages))
    flags: list[str] = []
    for package in packages:
        if package not in already_added:
            flags += ["--conda-packages", package]
    if not flags:
        return None
    text = f"the toolchain has no system libraries, so add it from conda-forge: {' '.join(flags)}"
    return BuildAdvice(text, tuple(flags))
