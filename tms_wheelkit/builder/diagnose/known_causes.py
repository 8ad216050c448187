"""The well-known ways for a build to fail, by their words, each with its fix."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit.builder.source.undeclared_imports import missing_module
from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.report.words import some
from tms_wheelkit.scan import advice, build_needs, x86
from tms_wheelkit.settings.keys import Settings

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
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
# This machine's cargo hands its own architecture's objects to the target's linker.
_NO_CARGO = re.compile(
    r"error: linking with '\S+' failed(?s:.*)(?:option '-m64'|file in wrong format|incompatible with)"
    r"|Cargo, the Rust package manager, is not installed"
)
# gcc's quotes depend on the locale; nvcc and the assembler have their own.
_QUOTES = str.maketrans('\u2018\u2019`"', "''''")
_CUDA_HEADER = (
    r"(?:cuda\w*|cu(?:blas|sparse|solver|fft|rand|dnn|pti|file|tensor|Complex)\w*|nccl\w*|nv(?:rtc|ml|JitLink"
    r"|ToolsExt|shmem|jpeg)\w*|npp\w*|driver_types|vector_types|fatbinary_section)\.h"
    r"|(?:crt|nv|cuda|cub|thrust|nvtx3)/[\w./]+"
)
_CUDA_LIBRARY = (
    r"cuda\w*|cu(?:blas|sparse|solver|fft|rand|dnn|pti|file)\w*|nccl|nv(?:rtc|JitLink|ToolsExt|idia-ml)"
)
_SEE_ALL = "`tms-wheelkit scan` lists every such line"
_NAMES_VARIABLE = re.compile(r"(?i:\benv(?:ironment)? ?var)|^KeyError: '[A-Z][A-Z0-9_]+'$")
_PASS_VARIABLE = (
    "set the variable with --env NAME=VALUE, in which placeholders such as {cuda_major} are filled in"
)
_WITHOUT_A_LINE = re.compile(
    rf"(?:\.s|input}}):\d+: Error: (?:.* -- '(\w+))?|undefined reference to '({x86.INTRINSIC})\b"
)


def _missing(header: str) -> str:
    return (
        rf"(?:error: |cannot open source file )'?({header})'?"
        r"(?:: No such file| file not found|(?<=')\s*$)"
    )


class _X86Code(NamedTuple):
    subject: str
    fault: str
    fix: str

    def explained(self, *, translated: bool) -> str:
        if translated:
            return f"--translate-x86 cannot translate this; {self.fault}: {self.fix}. {_SEE_ALL}"
        return f"{self.fault}: {advice.or_translate(self.fix, self.subject)}. {_SEE_ALL}"


def _header(name: str) -> _X86Code:
    return _X86Code(name, f"{name} exists only on x86", advice.for_header(name))


def _intrinsic(name: str) -> _X86Code:
    return _X86Code(name, f"{name} exists only on x86", advice.for_intrinsic(name))


def _assembly(name: str) -> _X86Code:
    return _X86Code(name, "the source holds x86 assembly", advice.for_assembly(name))


def _flag(flag: str) -> _X86Code:
    return _X86Code(flag, f"{flag} is an option of x86 compilers only", advice.FOR_FLAG_ANYWHERE)


def _cpu(name: str) -> _X86Code:
    return _flag(f"-march={name}")


def _target(name: str) -> _X86Code:
    return _X86Code(name, f'target("{name}") names an x86 feature', advice.FOR_TARGET)


def _cuda_file(name: str) -> str:
    return (
        f"the compiler cannot find CUDA's {name}: have the build take its CUDA directory from CUDA_HOME; "
        "`tms-wheelkit doctor` says what an install lacks, "
        'and `eval "$(tms-wheelkit env)"` provides a whole one'
    )


def _fixed(text: str) -> Callable[[str], str]:
    return lambda name: text.format(name)


# Each pattern's first group that matched is handed to its explanation.
_CAUSES: tuple[tuple[str, Callable[[str], str | _X86Code]], ...] = (
    (_missing(x86.HEADER), _header),
    (rf"(?:error|fatal).*(?:unrecognized|unsupported|[Uu]nknown).* option '({x86.FLAG})'", _flag),
    (rf"error: unknown value '({x86.CPU})' for '-m\w+'", _cpu),
    (r"error: '(-fcf-protection=\w+)' is not supported", _flag),
    (
        r"error: unknown value '(native)' for '-m\w+'",
        _fixed("-march={} asks for the build machine's CPU, which is not the target's: drop the flag"),
    ),
    (
        r"error: inlining failed in call to 'always_inline' '.*?(\w+)(?:\(.*)?': target specific option mismatch",
        _fixed(
            "{} needs instructions that not every CPU has, and -march=native is always left out: "
            "name the CPU with --cpu, or for x86_64 with --env CFLAGS=-march=x86-64-v3 and the same for CXXFLAGS"
        ),
    ),
    (
        rf"error.*(?:'({x86.INTRINSIC})' (?:was not declared|undeclared|does not name|has not been|is undefined)"
        rf"|(?:declaration of function|unknown type name|undeclared \w+|no arguments to)"
        rf" '({x86.INTRINSIC})')"
        rf"|undefined (?:reference to '|symbol: )({x86.INTRINSIC})\b",
        _intrinsic,
    ),
    (rf"Error: unknown mnemonic '({x86.MNEMONIC})'", _assembly),
    (
        rf"error: unknown register name '%?({x86.REGISTER})'|error: (impossible constraint) in 'asm'",
        _assembly,
    ),
    (
        r"error: (?:pragma or attribute 'target\('|.*\barch extension ')"
        r"((?:no-)?(?:s?sse|avx|fma|bmi)[^']*)'",
        _target,
    ),
    (
        r"error.*narrowing conversion.* from '(?:const )?(char)' to '(?:signed char|int8_t)'",
        lambda _: f"plain char is unsigned on aarch64: {advice.FOR_NARROWED_CHAR}. {_SEE_ALL}",
    ),
    (
        r"error: narrowing conversion of '(-\d+)' from '\w+' to 'char'",
        lambda _: f"plain char is unsigned on aarch64: {advice.FOR_CHAR}. {_SEE_ALL}",
    ),
    (
        r"#error.*(C\+\+\d\d) or later compatible compiler is required",
        _fixed(
            "this torch needs {}, and the project asks for an older standard: "
            "name an older torch with --build-requires, or raise the standard with --patch"
        ),
    ),
    (_missing(_CUDA_HEADER), _cuda_file),
    (rf"cannot find -l({_CUDA_LIBRARY})\b", lambda name: _cuda_file(f"lib{name}.so")),
    (
        r"Unsupported gpu architecture '(\w+)'",
        _fixed("this CUDA cannot compile for {}: choose the GPUs with --gpu, or another --cuda"),
    ),
    (
        r"unsupported (GNU|clang) version",
        _fixed("nvcc refuses this {} compiler as too new: use an older one, or a newer --cuda"),
    ),
    (
        r"ld: (\S+): error adding symbols: file in wrong format"
        r"|skipping incompatible (\S+) when .*\n.*cannot find",
        _fixed(
            "{} was built for another architecture: build it from source, or take it out of the source tree"
        ),
    ),
)


def known_cause(compiler_output: str, *, translated: bool = False) -> str | None:
    """One sentence on the earliest failure in a build's log that has a known cause, with its fix."""
    log = COLOUR.sub("", compiler_output).translate(_QUOTES)
    # Command lines can be many kilobytes long, and hold no diagnosis.
    lines = (line[:1000] for line in log.splitlines())
    log = "\n".join(line for line in lines if re.search(r"rror|fatal|cannot|undefined|incompatible", line))
    found = [(match, explain) for text, explain in _CAUSES if (match := re.search(text, log, re.MULTILINE))]
    if not found:
        return None
    match, explain = min(found, key=lambda pair: pair[0].start())
    cause = explain(next(filter(None, match.groups())))
    return cause if isinstance(cause, str) else cause.explained(translated=translated)


def x86_lines(source: Path, error: str) -> str:
    """The assembler names only a temporary file, and the linker only a function, so scan says where."""
    match = _WITHOUT_A_LINE.search(error.translate(_QUOTES))
    if not match:
        return ""
    from tms_wheelkit.scan.run import scan_source

    check, subject = "x86-intrinsic" if match[2] else "x86-assembly", match[1] or match[2]
    try:
        found = [each for each in scan_source(source, Settings()).findings if each.check == check]
    except WheelkitError:
        return ""
    found = [each for each in found if each.subject == subject] or found
    return (
        f" (scan finds x86 code at {some([f'{each.file}:{each.line}' for each in found])})" if found else ""
    )


def missing_compiler(error: str, context: str) -> str | None:
    """The fix for a language that the toolchain does not have."""
    if _NO_CARGO.search(context.translate(_QUOTES)):
        return build_needs.for_language("Rust")
    # In a message about a line of C, such a word is only part of a path or a name.
    language = None if re.search(r":\d+:\d+: |\(\d+\): ", error) else _LANGUAGE.search(error)
    return build_needs.for_language(language.lastgroup) if language and language.lastgroup else None


def what_it_lacks(error: str, context: str, *, in_container: bool = False) -> str | None:
    """The fix for a build that lacks a module, a variable, a file, a library or the network."""
    error = error.translate(_QUOTES)
    if module := missing_module(error):
        return f"if the project needs {module[0]} without saying so, name its package with --build-requires"
    if _NO_SOURCE.search(error):
        return f"the source lacks a file that it builds: {build_needs.FOR_MISSING_SOURCE}"
    if _DOWNLOAD.search(error):
        address = next(filter(None, _DOWNLOAD.findall(f"{error}\n{context}")), "a file")
        return f"the project downloads {address} as it builds: {build_needs.FOR_DOWNLOAD}"
    if (header := _NO_HEADER.search(error)) or _NO_LIBRARY.search(error):
        if in_container:
            return "if a system package has it, install that with --before-build"
        if flags := header and build_needs.for_system_header(header[1] or header[2]):
            return f"the toolchain has no system libraries, so add it from conda-forge: {flags}"
        return "if it belongs to a system library, add that from conda-forge with --conda-packages NAME"
    return _PASS_VARIABLE if _NAMES_VARIABLE.search(error) else None
