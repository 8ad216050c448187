"""Why a project's build failed, read from its log: the first real error, and any known cause."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from tms_wheelkit.builder.inputs import Attempt, Backend
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.nvidia_packages import packages_in_failure
from tms_wheelkit.errors import BuildError, WheelkitError
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.report.words import some
from tms_wheelkit.scan import advice, x86
from tms_wheelkit.settings.keys import Settings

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
_LONGEST_LINE = 400
_LINES_AROUND = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9\b"
    r"|terminated with signal 9\b|virtual memory exhausted|out of memory allocating|: memory exhausted"
    r"|Memory allocation failure|catastrophic error: out of memory|\[code=137\]|\] (?:Error 137|Killed)$"
    r"|^Killed$|: +\d+ Killed\b|died with <Signals\.SIGKILL|failed with exit (?:code|status) (?:-9|137)\b"
)
_COMPILER_ERROR = re.compile(
    r"^\S.*?(?::\d+:|\(\d+\):) (?:fatal |catastrophic |internal compiler )?[Ee]rror(?: #[\w-]+)?:"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) *:"
    r"|^\S*(?:cc1|cc1plus|g\+\+|c\+\+|cc|<command-line>): (?:fatal )?error:"
    r"|undefined reference to|multiple definition of|\bld(?:\.\w+)?: (?:cannot|error|unrecognized)"
)
_BUILD_TOOL_ERROR = re.compile(r"^CMake Error|meson\.build:\d+:\d+: ERROR:|^error\[E\d+\]: ")
_PYTHON_ERROR = re.compile(r"^(?!subprocess\.CalledProcessError)[\w.]*(?:Error|Exception)(?:: |$)")
_ANY_ERROR = re.compile(r"(?i)^(?!.*Backend subprocess exited)\W*(?:error|fatal)\b|: (?:command )?not found$")
_NAMES_VARIABLE = re.compile(r"(?i:\benv(?:ironment)? ?var)|^KeyError: '[A-Z][A-Z0-9_]+'$")
_PASS_VARIABLE = (
    "set the variable with --env NAME=VALUE, in which {arch}, {cuda} and {cuda_major} are filled in"
)
_FOREIGN_PROGRAM = re.compile(
    r"Exec format error|cannot execute binary file|(?<!sh): 1: Syntax error: |ELF.*: not found"
)
_WITHOUT_A_LINE = re.compile(
    rf"(?:\.s|input}}):\d+: Error: (?:.* -- '(\w+))?|undefined reference to '({x86.INTRINSIC})\b"
)
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_BOILERPLATE = re.compile(r"^(?:TIP |ERROR Backend |\* |\W*$)")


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


def _processor(name: str) -> str:
    return _flag(f"-march={name}")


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
    # This machine's cargo hands its own processor's objects to the target's linker.
    (
        r"error: linking with '(\S+)' failed(?s:.*)(?:option '-m64'|file in wrong format|incompatible with)"
        r"|(Cargo), the Rust package manager, is not installed",
        _fixed(
            "the build has no Rust compiler for the target: use --backend container, "
            "and install one with --before-build"
        ),
    ),
    (_missing(x86.HEADER), _header),
    (rf"(?:error|fatal).*(?:unrecognized|unsupported|[Uu]nknown).* option '({x86.FLAG})'", _flag),
    (rf"error: unknown value '({x86.PROCESSOR})' for '-m\w+'", _processor),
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


def known_cause(compiler_output: str, *, translated: bool = False) -> str | None:
    """One sentence on the earliest failure in a build's log that has a known cause, with its cure."""
    log = _COLOUR.sub("", compiler_output).translate(_QUOTES)
    # Command lines can be many kilobytes long, and hold no diagnosis.
    lines = (line[:1000] for line in log.splitlines())
    log = "\n".join(
        line for line in lines if re.search(r"rror|fatal|cannot|undefined|incompatible|not installed", line)
    )
    found = [(match, explain) for text, explain in _CAUSES if (match := re.search(text, log, re.MULTILINE))]
    if not found:
        return None
    match, explain = min(found, key=lambda pair: pair[0].start())
    subject = next(filter(None, match.groups()))
    cause = explain(subject)
    if explain not in (_header, _intrinsic, _assembly, _target, _flag, _processor):
        return cause
    if translated:
        return f"--translate-x86 cannot translate this; {cause}"
    what, _, fix = cause.partition(": ")
    return f"{what}: {advice.or_translate(fix, f'-march={subject}' if explain is _processor else subject)}"


def _x86_lines(source: Path, error: str) -> str:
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


def cure_or_raise(attempt: Attempt, backend: Backend) -> str:
    """Note in the hints what the next attempt needs, and say what that is. If nothing would help, raise."""
    job, log, hints = attempt.job, attempt.log, attempt.hints
    lacking = packages_in_failure("\n".join(_lines(log)), job)
    if lacking and backend.brings_own_cuda(attempt.inputs):
        cure = (
            f"the image lacks {', '.join(sorted(lacking))}: --image manylinux_2_28 gets what the source needs"
        )
        raise build_error(job, log, cure)
    if new := sorted(lacking - attempt.cuda_packages):
        hints.cuda_packages += new
        return ", ".join(new)
    is_cross = job.arch != host_arch() and backend.cross_compiles
    if is_cross and not hints.runs_foreign_programs and any(map(_FOREIGN_PROGRAM.search, _lines(log))):
        hints.runs_foreign_programs = True
        return "the emulator for the programs that the build compiles and runs"
    raise build_error(job, log, source=attempt.source, translated=attempt.inputs.translate_x86)


def build_error(
    job: Job, log: Path, cure: str | None = None, *, source: Path | None = None, translated: bool = False
) -> BuildError:
    """The error for a build that ended badly: its first real error, any known cause, and the log's path."""

    failed, see_log = f"the build for {job} failed", f"the full log is {log}"
    if any(map(_DISK_FULL.search, _lines(log))):
        return BuildError(
            f"{failed}: the disk is full",
            fix=f"free some space (tms-wheelkit cache clean), or move TMS_WHEELKIT_CACHE_DIR; {see_log}",
        )
    if any(map(_OUT_OF_MEMORY.search, _lines(log))):
        return BuildError(
            f"{failed}: a compiler was killed or ran out of memory",
            fix=f"run fewer compilers at once with --jobs (try --jobs 1), or name fewer GPUs; {see_log}",
        )
    error, context = first_error(log)
    if not cure and (module := _MISSING_MODULE.search(error)):
        cure = f"if the project needs it without saying so, add it: --build-requires {module[1]}"
    cause = cure or known_cause(context, translated=translated)
    if not cause and _NAMES_VARIABLE.search(error):
        cause = _PASS_VARIABLE
    if source and job.arch == "aarch64":
        error += _x86_lines(source, error)
    return BuildError(
        f"{failed}: {error.removesuffix('.')}", fix=f"{cause.rstrip('.')}; {see_log}" if cause else see_log
    )


def first_error(log: Path) -> tuple[str, str]:
    """The line that best says what went wrong, and the text around it."""
    # A compiler's later errors follow from its first. Of the others, the build survived all but the last.
    for pattern, choose in (
        (_COMPILER_ERROR, min),
        (_BUILD_TOOL_ERROR, min),
        (_PYTHON_ERROR, max),
        (_ANY_ERROR, max),
    ):
        number = choose((n for n, line in enumerate(_lines(log)) if pattern.search(line)), default=None)
        if number is not None:
            start = max(number - _LINES_AROUND, 0)
            around = list(islice(_lines(log), start, number + _LINES_AROUND + 1))
            line, *after = around[number - start :]
            return _shortened(_with_detail(line, after)), "\n".join(around)
    tail = deque((line for line in _lines(log) if not _BOILERPLATE.match(line)), maxlen=_LINES_AROUND)
    return _shortened(tail[-1]) if tail else "it printed nothing", "\n".join(tail)


def _with_detail(line: str, after: list[str]) -> str:
    """CMake's error line only says where; the words follow it."""
    if not line.endswith(":"):
        return line
    return " ".join([line, *"\n".join(after).strip().split("\n\n")[0].split()])


def _shortened(line: str) -> str:
    return (
        line
        if len(line) <= _LONGEST_LINE
        else f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    )


def _lines(log: Path) -> Iterator[str]:
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            # Command lines can be a megabyte long; no error is.
            yield _COLOUR.sub("", line[: 10 * _LONGEST_LINE]).strip()
