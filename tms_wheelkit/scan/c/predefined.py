"""The macros that GCC and glibc do and do not define on aarch64 Linux. Tests compare them with the compiler."""

import re

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.paths import FileKind

_DEFINED_AS_ONE = """__aarch64__ __AARCH64EL__ __ARM_64BIT_STATE __ARM_ARCH_ISA_A64 __ARM_NEON __ARM_FEATURE_FMA
    __ARM_FEATURE_CLZ __ARM_FEATURE_UNALIGNED __linux__ __linux __gnu_linux__ __unix__ __unix __ELF__ __LP64__
    _LP64 __STDC__ __STDC_HOSTED__ __CHAR_UNSIGNED__"""
# A value of None means that the macro is defined, but its value depends on the compiler's version or flags.
_ALWAYS: dict[str, str | None] = dict.fromkeys(_DEFINED_AS_ONE.split(), "1") | {
    "__GNUC__": "14",
    "__GNUC_MINOR__": "3",
    "__GNUC_PATCHLEVEL__": "0",
    "__ARM_ARCH": "8",
    "__ARM_FP": "14",
    "__CHAR_BIT__": "8",
    "__SIZEOF_INT__": "4",
    "__SIZEOF_LONG__": "8",
    "__SIZEOF_POINTER__": "8",
    "__SIZEOF_SIZE_T__": "8",
    "__SIZEOF_INT128__": "16",
    "__ORDER_LITTLE_ENDIAN__": "1234",
    "__ORDER_BIG_ENDIAN__": "4321",
    "__BYTE_ORDER__": "1234",
    "__VERSION__": None,
    "__has_include": None,
    "__has_builtin": None,
    "__has_attribute": None,
}
# These come from headers that nearly every file includes, directly or not.
FROM_LIBC = {
    "__GLIBC__": "2",
    "__WORDSIZE": "64",
    "__BYTE_ORDER": "1234",
    "__LITTLE_ENDIAN": "1234",
    "__BIG_ENDIAN": "4321",
    "CHAR_BIT": "8",
    "CHAR_MIN": "0",
    "CHAR_MAX": "255",
    "UINT_MAX": "0xffffffff",
    "UINT32_MAX": "0xffffffff",
    **dict.fromkeys(("UINT64_MAX", "ULONG_MAX", "UINTPTR_MAX", "SIZE_MAX"), "0xffffffffffffffff"),
    **dict.fromkeys(("INT64_MAX", "LONG_MAX", "INTPTR_MAX"), "0x7fffffffffffffff"),
}
_CPP: dict[str, str | None] = {"__cplusplus": "201703L", "__GNUG__": "14"}
_CUDA: dict[str, str | None] = {"__CUDACC__": "1", "__NVCC__": "1", "__CUDACC_VER_MAJOR__": None}
_BY_LANGUAGE: dict[FileKind, dict[str, str | None]] = {
    "c": {"__STDC_VERSION__": "201710L"},
    "c++": _CPP,
    "cuda": _CPP | _CUDA,
    "assembly": {"__ASSEMBLER__": "1"},
}
# Only some languages define these. A .cu file is read as in its host pass, which has no __CUDA_ARCH__.
LANGUAGE_MACROS = {"__CUDA_ARCH__"}.union(*_BY_LANGUAGE.values())

_X86 = (
    r"_*(?:x86_64|amd64|i[3-6]86|ia32|k8|X86|X64|AMD64|I86|IA32|THW_INTEL|INTEL)_*|__(?:tune|code_model)_\w+"
    r"|__(?:MMX\w*|3dNOW\w*|S?SSE\w*|AVX\w*|AMX\w+|FMA4?|F16C|BMI2?|POPCNT|LZCNT|ABM|ADX|V?AES|V?PCLMUL\w*|SHA|GFNI"
    r"|XOP|RDRND|RDSEED|RTM|XSAVE\w*|PRFCHW|MOVBE|CRC32|FXSR|WAITPKG|CET|SIZEOF_FLOAT(?:80|128)|znver\d|haswell|corei7\w*)__"
    r"|_+[A-Z]?(?:MM|X86)INTRIN_H(?:_INCLUDED)?"
)
_OTHER_ARCHITECTURES = (
    r"_M_\w+|_ARCH_(?:PPC|PWR)\w*|__ARM_ARCH_[2-7]\w*|__ARM_NEON__|__IWMMXT__"
    r"|__ARM_BIG_ENDIAN|__BIG_ENDIAN__|_?_ILP32_*"
    r"|__?(?:arm|arm64e?|ARM|ARM64|ARMEL|ARMEB|AARCH64EB|thumb2?|ia64|IA64|(?i:powerpc|ppc|mips|sparc)\w*|s390x?"
    r"|zarch|riscv\w*|loongarch\w*|alpha|hppa|m68k|sh|e2k|wasm\w*|hexagon|xtensa|ALTIVEC|VSX|VEC|VX|POWER\d+\w*)_*"
)
_OTHER_SYSTEMS = (
    r"_*WIN(?:32|64|DOWS|NT)_*|_WIN32_\w+|__(?:APPLE\w*|MACH|CYGWIN\w*|MINGW\w+|MSYS|ANDROID\w*|EMSCRIPTEN|wasi"
    r"|(?:Free|Net|Open)BSD\w*|DragonFly|sun|SVR4|hpux|HAIKU|QNX\w*|Fuchsia|OS2|MVS|native_client|pnacl)(?:__)?|_AIX"
    r"|TARGET_(?:OS|CPU)_\w+"
)
_OTHER_COMPILERS = (
    r"_MSC_\w+|_MSVC_\w+|__(?:clang\w*|llvm|apple_build_version|INTEL_\w+|ICC|ICL|ECC|BORLANDC|CODEGEARC|WATCOMC"
    r"|SUNPRO_CC?|IBMC(?:PP)?|xlC|ibmxl|PGI|NVCOMPILER|TINYC|DMC|MWERKS|CC_ARM|ARMCC_VERSION|ICCARM|ghs|HIP\w*"
    r"|CUDACC_RTC|SYCL_DEVICE_ONLY|OPENCL_VERSION|INTELLISENSE)(?:__)?"
)
_FOREIGN = re.compile("|".join((_X86, _OTHER_ARCHITECTURES, _OTHER_SYSTEMS, _OTHER_COMPILERS)))
_SYSTEM = re.compile(
    r"__(?:ARM_|has_|cpp_|GLIBC|STDC|NR_)\w*|_(?:POSIX|GLIBCXX|OPENMP)\w*|NDEBUG|CUDA(?:RT)?_VERSION"
)
STANDARD_HEADER = re.compile(
    r"(?:assert|complex|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|std(?:arg|atomic|bool|def"
    r"|int|io|lib)|strings?|time|wchar|unistd|fcntl|pthread|sched|dlfcn|dirent|endian|malloc|memory|getopt|features"
    r"|semaphore|poll|elf|arm_(?:neon|acle)|sys/(?:auxv|types|stat|time|mman|socket|param|syscall))\.h"
    r"|c(?:std\w+|math|string|assert|limits)|algorithm|array|atomic|memory|string|vector|thread|mutex|utility"
)


def predefined_macros(language: FileKind) -> dict[str, str | None]:
    """Return the macros that the compiler itself defines for a language, with their values."""
    return _ALWAYS | _BY_LANGUAGE.get(language, {})


def is_foreign(name: str) -> bool:
    """Return whether only another architecture, system or compiler defines this macro."""
    if probed := re.fullmatch(r"(?:\w+_)?HAVE_(\w+)_H", name):  # as configure scripts name them
        return x86.is_header(f"{probed[1].lower()}.h")
    return name.startswith(("_", "WIN", "TARGET_", "i386")) and bool(_FOREIGN.fullmatch(name))


def is_system_macro(name: str) -> bool:
    """Return whether system headers or flags may define this macro, even if a project has a fallback for it."""
    return bool(_SYSTEM.fullmatch(name))


def has_header(name: str) -> bool | None:
    """Return what `__has_include` says of a header that is not the project's, or None if that is not known."""
    if x86.is_header(name) or name.lower() == "windows.h":
        return False
    return True if STANDARD_HEADER.fullmatch(name) else None
