"""The fixes for x86-only code. Tests compile the code between backticks with the aarch64 compiler."""

import re
from functools import cache

from tms_wheelkit.scan import x86

_GUARD = "`#if defined(__x86_64__)`"
_YIELD = 'asm volatile("yield");'  # not __yield(), which GCC 11 lacks
_COUNTER = 'unsigned long ticks; asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));'
_FEATURES = "unsigned long features = getauxval(AT_HWCAP);"
_FENCE = "__atomic_thread_fence(__ATOMIC_SEQ_CST);"

# Each row has a pattern for intrinsics and instructions, the statement that replaces them on aarch64, and its header.
REPLACEMENTS: tuple[tuple[str, str, str | None], ...] = (
    (r"(_mm_|__|__builtin_ia32_)?pause|rep", _YIELD, None),
    (r"(_+|__builtin_ia32_)?rdtscp?", _COUNTER, None),
    (r"(_mm_|__builtin_ia32_)?[lms]fence", _FENCE, None),
    (r"(_mm?_)?prefetch\w*|_MM_HINT_\w+", "__builtin_prefetch(p);", None),
    (r"\w*cpuid\w*|_?xgetbv|__builtin_cpu_\w+", _FEATURES, "sys/auxv.h"),
    (r"(_mm)?_?popcnt\w*", "n = __builtin_popcountll(x);", None),
    (r"_*(tzcnt\w*|bit_scan_forward|bsf\w?)", "n = x ? __builtin_ctzll(x) : 64;", None),
    (r"_*lzcnt\w*", "n = x ? __builtin_clzll(x) : 64;", None),
    (r"_bit_scan_reverse|bsr\w?", "n = 63 - __builtin_clzll(x);", None),
    (r"_?bswap\w*", "x = __builtin_bswap64(x);", None),
    (r"_mm_malloc", "p = aligned_alloc(64, n);", "stdlib.h"),
    (r"_mm_free", "free(p);", "stdlib.h"),
    (r"_?rd(rand|seed)\w*", "n = getrandom(&x, sizeof x, 0);", "sys/random.h"),
    (r"cmpxchg\w*", "__sync_val_compare_and_swap(&x, n, n + 1);", None),
    (r"xchg\w?", "n = __atomic_exchange_n(&x, n, __ATOMIC_SEQ_CST);", None),
    (r"lock|xadd\w?", "__atomic_fetch_add(&x, n, __ATOMIC_SEQ_CST);", None),
    (r"int3?|ud2", "__builtin_trap();", None),
    (r"_mm\d*_(add|sub|mul|div)_ps", r"float32x4_t c = v\1q_f32(a, b);", "arm_neon.h"),
    (r"_mm\d*_(min|max)_ps", r"float32x4_t c = v\1q_f32(a, b);", "arm_neon.h"),
    (r"_mm\d*_fmadd_ps", "float32x4_t c = vfmaq_f32(a, a, b);", "arm_neon.h"),
    (r"_mm\d*_loadu?_ps", "float32x4_t c = vld1q_f32((const float *)p);", "arm_neon.h"),
    (r"_mm\d*_storeu?_ps", "vst1q_f32((float *)p, a);", "arm_neon.h"),
    (r"_mm\d*_set(?:1|zero)_ps", "float32x4_t c = vdupq_n_f32(0.0f);", "arm_neon.h"),
    (r"__m(128|256|512)", "float32x4_t c;", "arm_neon.h"),
    (r"__m(128|256|512)d", "float64x2_t c;", "arm_neon.h"),
    (r"__m(128|256|512)i", "int32x4_t c;", "arm_neon.h"),
)
_REPLACEMENT_HEADERS = {"cpuid.h": "sys/auxv.h", "mm_malloc.h": "stdlib.h"}

FOR_TARGET = f"put the function under {_GUARD}"
FOR_CHAR = "write `signed char` (`int` for what getc returns), or compile with -fsigned-char"
FOR_NARROWED_CHAR = "convert it with `static_cast<signed char>(value)`"
FOR_FLAG_ANYWHERE = "pass it only when the target is x86_64"
FOR_FLAG_IN_PYTHON = 'pass it only under `if platform.machine() in ("x86_64", "AMD64"):`'
FOR_FLAG_IN_CMAKE = 'pass it only under `if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")`'


def with_translate_offer(fix: str, subject: str) -> str:
    """Return `fix`, with an offer of --translate-x86 first if that handles this header, intrinsic or flag."""
    if subject in x86.TRANSLATED_HEADERS or re.fullmatch(f"{x86.TRANSLATED_INTRINSIC}|{x86.FLAG}", subject):
        return f"build with --translate-x86, or {fix}"
    return fix


def fix_for_header(name: str) -> str:
    """Return the fix for an `#include` of an x86-only header."""
    replacement = "arm_neon.h" if name.endswith("intrin.h") else _REPLACEMENT_HEADERS.get(name)
    if replacement:
        return f"put it under {_GUARD}, and on aarch64 use `#include <{replacement}>`"
    return f"put it under {_GUARD}"


@cache
def fix_for_intrinsic(name: str) -> str:
    """Return the fix for a use of an x86 intrinsic."""
    general = f"put it under {_GUARD}, and on aarch64 use plain C, or NEON with `#include <arm_neon.h>`"
    return _fix_with_replacement(name) or general


@cache
def fix_for_assembly(mnemonic: str) -> str:
    """Return the fix for an x86 instruction in inline assembly."""
    general = f"put it under {_GUARD}, with plain C for other architectures"
    return _fix_with_replacement(mnemonic) or general


def _fix_with_replacement(name: str) -> str | None:
    """Return a fix that gives the aarch64 code for an intrinsic or instruction, or None if none is listed."""
    for pattern, statement, header in REPLACEMENTS:
        if match := re.fullmatch(pattern, name):
            include = f" with `#include <{header}>`" if header else ""
            return f"put it under {_GUARD}, and on aarch64 write `{match.expand(statement)}`{include}"
    return None
