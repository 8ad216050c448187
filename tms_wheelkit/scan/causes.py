"""The known cause behind a failed build, read from what the compiler, assembler or linker said."""

import re
from collections.abc import Callable

from tms_wheelkit.scan import advice, x86

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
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


def _missing(header: str) -> str:
    return (
        rf"(?:error: |cannot open source file )'?({header})'?"
        r"(?:: No such file| file not found|(?<=')\s*$)"
    )


def _header(name: str) -> str:
    return f"{name} exists only on x86: {advice.for_header(name)}. {_SEE_ALL}"


def _intrinsic(name: str) -> str:
    return f"{name} exists only on x86: {advice.for_intrinsic(name)}. {_SEE_ALL}"


def _assembly(name: str) -> str:
    return f"the source holds x86 assembly: {advice.for_assembly(name)}. {_SEE_ALL}"


def _flag(flag: str) -> str:
    return f"{flag} is an option of x86 compilers only: {advice.FOR_FLAG_ANYWHERE}. {_SEE_ALL}"


def _target(name: str) -> str:
    return f'target("{name}") names an x86 feature: {advice.FOR_TARGET}. {_SEE_ALL}'


def _cuda_file(name: str) -> str:
    return (
        f"the compiler cannot find CUDA's {name}: have the build take its CUDA folder from CUDA_HOME; "
        "`tms-wheelkit doctor` says what an install lacks, "
        'and `eval "$(tms-wheelkit env)"` provides a whole one'
    )


def _fixed(text: str) -> Callable[[str], str]:
    return lambda name: text.format(name)


# Each pattern's first group that matched is handed to its explanation.
_CAUSES: tuple[tuple[str, Callable[[str], str]], ...] = (
    (_missing(x86.HEADER), _header),
    (rf"(?:error|fatal).*(?:unrecognized|unsupported|[Uu]nknown).* option '({x86.FLAG})'", _flag),
    (rf"error: unknown value '({x86.PROCESSOR})' for '-m\w+'", lambda name: _flag(f"-march={name}")),
    (r"error: '(-fcf-protection=\w+)' is not supported", _flag),
    (
        r"error: unknown value '(native)' for '-m\w+'",
        _fixed("-march={} asks for the build machine's processor, which is not the target's: drop the flag"),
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
        _fixed("{} was built for another processor: build it from source, or take it out of the source tree"),
    ),
)


def known_cause(compiler_output: str) -> str | None:
    """One sentence on the earliest failure in a build's log that has a known cause, with its cure."""
    log = _COLOUR.sub("", compiler_output).translate(_QUOTES)
    # Command lines can be many kilobytes long, and hold no diagnosis.
    lines = (line[:1000] for line in log.splitlines())
    log = "\n".join(line for line in lines if re.search(r"rror|fatal|cannot|undefined|incompatible", line))
    found = [(match, explain) for text, explain in _CAUSES if (match := re.search(text, log, re.MULTILINE))]
    if not found:
        return None
    match, explain = min(found, key=lambda pair: pair[0].start())
    return explain(next(filter(None, match.groups())))
