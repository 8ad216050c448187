"""Provide the headers for --translate-x86. They have x86's names, such as immintrin.h, and include SIMDe."""

from collections.abc import Iterator
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.host import once_per_session
from tms_wheelkit.scan import x86
from tms_wheelkit.session import Session

# Each fused multiply-add, with the signs of the product, of the addend in even lanes, and of the addend in odd ones.
_FUSED_SIGNS = {
    "fmadd": "+++",
    "fmsub": "+--",
    "fnmadd": "-++",
    "fnmsub": "---",
    "fmaddsub": "+-+",
    "fmsubadd": "++-",
}
# For float and for double: the letter in an intrinsic's name, the bits, the vector type's suffix, and gcc's fma.
_FLOAT_TYPES = (("s", 32, "", "__builtin_fmaf"), ("d", 64, "d", "__builtin_fma"))
# In these files, SIMDe 0.8.2 rounds halves away from zero, or to odd, where x86 rounds to nearest, ties to even.
_FILES_WITH_WRONG_ROUNDING = ("sse.h", "sse2.h", "sse4.1.h", "avx.h")
_ROUNDING_FIXES = {
    "simde_math_round(": "simde_math_nearbyint(",
    "simde_math_roundf(": "simde_math_nearbyintf(",
    "vrndaq_f64(": "vrndnq_f64(",
    "vcvtxd_f32_f64(": "(float)(",
}


@once_per_session
def provision_headers(session: Session) -> Path:
    """Return the include directory with x86's headers for aarch64, and make it if the cache lacks it."""
    packages = conda.package_set("simde", host_arch(), "aarch64")
    texts = {name: _wrapper_header(parts) for name, parts in x86.TRANSLATED_HEADERS.items()}
    texts["wheelkit/prelude.h"] = (DATA / "x86_prelude.h").read_text("utf-8")
    texts["wheelkit/corrections.h"] = (DATA / "x86_corrections.h").read_text("utf-8")
    texts["wheelkit/negated.h"] = "\n".join(_negated_comparisons())
    texts["wheelkit/fused.h"] = "\n".join(_fused_intrinsics())

    def fill(folder: Path) -> None:
        """Install SIMDe, correct its rounding, and write the x86-named headers that include it."""
        # SIMDe goes outside the search path, so that it is not confused with a project's own copy.
        conda.install(packages, folder / "wheelkit", session)
        for name in _FILES_WITH_WRONG_ROUNDING:
            _fix_rounding(folder / "wheelkit" / "include" / "simde" / "x86" / name)
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")

    inputs = (conda.identity(packages), texts, _FILES_WITH_WRONG_ROUNDING, _ROUNDING_FIXES)
    return cache.part("toolchain", "x86-headers", inputs, fill, movable=True)


def _fix_rounding(header: Path) -> None:
    """Edit one of SIMDe's headers to round as x86 does."""
    text = header.read_text("utf-8")
    for wrong, right in _ROUNDING_FIXES.items():
        text = text.replace(wrong, right)
    header.unlink()  # it may be a hard link
    header.write_text(text, "utf-8")


def _wrapper_header(simde_headers: tuple[str, ...]) -> str:
    """Return the text of an x86 header that includes these headers of SIMDe, and then the corrections."""
    files = ["prelude.h", *(f"include/simde/x86/{name}.h" for name in simde_headers), "corrections.h"]
    return "".join(f'#include "wheelkit/{file}"\n' for file in files)


def _fused_intrinsics() -> Iterator[str]:
    """Yield the C lines that replace SIMDe's fused multiply-adds with versions that round only once."""
    for operation, signs in _FUSED_SIGNS.items():
        for letter, float_bits, type_suffix, fma in _FLOAT_TYPES:
            # Each form has a name, the bits of its vector, and the number of lanes that it computes.
            forms = [
                (f"_mm_{operation}_p{letter}", 128, 128 // float_bits),
                (f"_mm256_{operation}_p{letter}", 256, 256 // float_bits),
                (f"_mm512_{operation}_p{letter}", 512, 512 // float_bits),
            ]
            if signs[1] == signs[2]:  # an operation that alternates its sign has no scalar form
                forms.append((f"_mm_{operation}_s{letter}", 128, 1))
            for name, bits, lanes in forms:
                vector = f"__m{bits}{type_suffix}"
                yield f"WHEELKIT_FUSED({name}, {vector}, f{float_bits}, {fma}, {lanes}, {', '.join(signs)})"
                yield _redirect_intrinsic(name)


def _negated_comparisons() -> Iterator[str]:
    """Yield the C lines that replace SIMDe's negated comparisons, such as _mm_cmpnlt_ps, to be true for NaN."""
    for test in ("lt", "le", "gt", "ge"):
        for vector, packed, scalar in (("__m128", "ps", "ss"), ("__m128d", "pd", "sd")):
            yield f"WHEELKIT_NOT({test}, {vector}, {packed}, {scalar})"
            yield _redirect_intrinsic(f"_mm_cmpn{test}_{packed}")
            yield _redirect_intrinsic(f"_mm_cmpn{test}_{scalar}")


def _redirect_intrinsic(name: str) -> str:
    """Return the C lines that make an intrinsic's name refer to its corrected version."""
    return f"#undef {name}\n#define {name} wheelkit{name}\n"
