"""Patterns for the names that only an x86 compiler knows: headers, intrinsics, instructions and flags."""

import re

HEADER = (
    r"(?:(?:[a-z]?mm|x86|x86gpr|ia32|amx\w+|avx\w*|bmi2?|fma4?|f16c|xop|lzcnt|popcnt|adx|sha|rdseed|rtm|xsave\w*"
    r"|clflushopt|clwb|prfchw|gfni|vaes|vpclmulqdq|waitpkg|fxsr|tbm|sha512|sm[34]|keylocker"
    r"|enqcmd|clzero|usermsr|cet|wbnoinvd|serialize|mwaitx?|uintr|lwp|movdir|pconfig|tsxldtrk|prfchi|cldemote|pku"
    r"|cmpccxadd|hreset|xtest|sgx|raoint|)intrin\.h"
    r"|cpuid\.h|mm_malloc\.h|mm3dnow\.h|sys/io\.h|asm/(?:msr|prctl|ldt)\.h)"
)
# An intrinsic is a function or macro, such as _mm_pause, or a type, such as __m128.
FUNCTION = (
    r"(?:_mm(?:256|512)?_[a-z24]\w+|_m_(?:empty|prefetchw?|p[a-z]+|(?:to|from)_int\w*)|_MM_[A-Z]\w+"
    r"|__builtin_ia32_\w+|__builtin_cpu_(?:init|is|supports)|__?rdtscp?|__rdpmc|__pause"
    r"|__cpuid(?:ex|_count)?|__get_cpuid(?:_max|_count)?|_x[gs]etbv|_xbegin|_xend|_xabort|_xtest"
    r"|__?(?:pdep|pext|tzcnt|lzcnt|bzhi|bextr|blsi|blsr|blsmsk|andn|mulx|addcarryx?|subborrow)_u(?:16|32|64)"
    r"|_popcnt(?:32|64)|_bit_scan_(?:forward|reverse)|_bswap64|_rd(?:rand|seed)(?:16|32|64)_step"
    r"|_cvtsh_ss|_cvtss_sh|_cvt(?:mask\d+_u\d+|u\d+_mask\d+)|_k(?:and|or|xor|not)_mask\d+"
    r"|_tile_(?:loadd|stored|zero|release|loadconfig|dpb\w+))"
)
TYPE = r"(?:__m(?:64|(?:128|256|512)(?:[dih]|bh)?(?:_u)?)|__mmask(?:8|16|32|64)|__float80)"
INTRINSIC = rf"(?:{FUNCTION}|{TYPE})"
# The instruction set extensions, as in -mavx2.
_EXTENSION = (
    r"(?:mmx|3dnowa?|s?sse[\d.a]*|avx[\w.-]*|amx-\w+|fma4?|f16c|bmi2?|popcnt|lzcnt|abm|adx|aes|vaes|pclmul"
    r"|vpclmulqdq|sha|gfni|xop|cx16|movbe|rdrnd|rdseed|rtm|xsave\w*|prfchw|fsgsbase|crc32|clflushopt|clwb"
    r"|waitpkg|fxsr|sahf|hle|tbm|lwp|pku|sgx|rdpid|mwaitx?|clzero|movdiri|movdir64b|serialize|cldemote|sha512)"
)
# The CPU models that -march and -mtune take.
CPU = (
    r"(?:x86-64(?:-v\d)?|i[3-6]86|pentium[\w-]*|prescott|nocona|core2|corei7[\w-]*|core-avx[\w-]+|nehalem|westmere"
    r"|(?:sandy|ivy)bridge|haswell|broadwell|\w+lake(?:-\w+)?|\w+rapids|knl|atom|silvermont|goldmont|intel"
    r"|k8|opteron|athlon[\w-]*|amdfam10|barcelona|(?:bd|bt|zn)ver\d)"
)
FLAG = (
    rf"(?:-m(?:no-)?{_EXTENSION}|-m(?:arch|tune|cpu)={CPU}|-m(?:32|64|x32)|-mfpmath=[\w,+]+|-masm=\w+"
    r"|-m(?:no-)?(?:red-zone|vzeroupper)|-mstackrealign|-mprefer-vector-width=\w+|-mcmodel=medium"
    r"|-fcf-protection(?:=(?:full|branch|return))?(?!=))"
)
# Instructions. Any that A64 or PTX also has is left out, since their inline assembly looks much the same.
MNEMONIC = (
    r"(?:pause|rep[enz]*|lock|[lms]fence|rdtscp?|rdpmc|rdrand|rdseed|cpuid|xgetbv|int3?|ud2|emms|vzero\w+"
    r"|clflush\w*|prefetch(?:t[012]|nta|w)|(?:cmp)?xchg(?:[bwlq]|8b|16b)?|xadd[bwlq]?|bs[fr][wlq]?|bswap[lq]?"
    r"|(?:popcnt|lzcnt|tzcnt|pdep|mulx|adcx|adox)[wlq]?|(?:mov|add|sub|adc|sbb|mul|div|and|cmp|ror|neg)[lq]"
    r"|(?:imul|idiv|xor|or|inc|dec|lea|rol|sar|shr|push|test|bts|btr)[lq]|xor(?!\s+\.)|lea|imul|rol|jmp|jn?[ezc]|cmov\w+"
    r"|crc32[lq]|v?(?:ld|st)mxcsr|fn?(?:ld|st)[cs]w|fn?init|fistp\w*|fld[lst]?|fsin|fcos|syscall"
    r"|v?mov(?:[au]p[sd]|dq[au]\d*|nt\w+|s[sd])|(?!subps)v?(?:add|sub|mul|div|sqrt|xor)[ps][sd]|v?pxor|vp(?:add|sub|shuf)\w+)"
)
REGISTER = r"(?:[er][abcd]x|[er][sd]i|[er][sb]p|rip|[xyz]mm\d+)"

_EVERY_PART = ("avx512", "avx2", "fma", "f16c", "aes", "clmul", "gfni")
# The headers that --translate-x86 provides, each with its parts of SIMDe. gcc forbids including others directly.
TRANSLATED_HEADERS: dict[str, tuple[str, ...]] = {
    "mm_malloc.h": (),
    "popcntintrin.h": (),
    "x86gprintrin.h": (),
    "mmintrin.h": ("mmx",),
    "xmmintrin.h": ("sse2",),  # as gcc's does
    "emmintrin.h": ("sse2",),
    "pmmintrin.h": ("sse3",),
    "tmmintrin.h": ("ssse3",),
    "smmintrin.h": ("sse4.2",),
    "nmmintrin.h": ("sse4.2",),
    "wmmintrin.h": ("aes", "clmul"),
    "immintrin.h": _EVERY_PART,
    "x86intrin.h": (*_EVERY_PART, "xop"),
}
# The intrinsics that --translate-x86 may provide. SIMDe has most of them, and only compiling shows which.
TRANSLATED_INTRINSIC = rf"(?:_mm\w+|_m_\w+|_MM_\w+|__?rdtsc|_[lt]zcnt_u(?:32|64)|(?!__float80){TYPE})"

_HEADER = re.compile(HEADER)
_TARGET = re.compile(rf"(?:no-)?{_EXTENSION}|(?:arch|tune)={CPU}")
_MENTION = re.compile(
    r"(?<![a-z])(?:x86|x64|amd64|i[3-6]86|ia32|intel|s?sse(?![a-z])|avx|mmx|amx|fma3|bmi2|aesni|p?clmul"
    r"|haswell|skylake|icelake|westmere)",
    re.IGNORECASE,
)
_ARM_MENTION = re.compile(r"aarch64|arm64|sbsa|(?<![a-z])(?:arm|neon)(?![a-uw-z])", re.IGNORECASE)


def is_header(name: str) -> bool:
    """Return whether only x86 compilers have this header."""
    return bool(_HEADER.fullmatch(name))


def is_target(name: str) -> bool:
    """Return whether `name`, in `__attribute__((target(...)))`, is a feature or CPU model of x86."""
    return bool(_TARGET.fullmatch(name))


def is_mentioned(text: str) -> bool:
    """Return whether the text names x86 or one of its extensions, as in kernels_avx2.c, HAVE_SSE41 or arch/x86/."""
    return bool(_MENTION.search(text))


def arm_is_mentioned(text: str) -> bool:
    """Return whether the text names ARM or NEON."""
    return bool(_ARM_MENTION.search(text))


def names_only_x86(text: str) -> bool:
    """Return whether a name or pattern names an x86 architecture, and no ARM one."""
    return bool(re.search(r"(?i)x86|amd64|x64|i[3-6.]86", text)) and not arm_is_mentioned(text)


def probe_needs_x86(text: str) -> bool:
    """Return whether a test compilation with this code or flag works only on x86."""
    return bool(re.search(rf"(?<![\w-])(?:{FLAG}|{INTRINSIC}|{HEADER})(?![\w-])|/arch:(?:AVX|SSE)", text))
