"""--translate-x86: headers with x86's names that lead to SIMDe."""

from collections.abc import Iterator
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.host import once_in_a_session
from tms_wheelkit.scan import x86
from tms_wheelkit.session import Session

# The signs of the product, and of the addend in even and in odd lanes.
_FUSED = {
    "fmadd": "+++", "fmsub": "+--", "fnmadd": "-++", "fnmsub": "---", "fmaddsub": "+-+", "fmsubadd": "++-",
}  # fmt: skip
# In these, SIMDe 0.8.2 rounds halves away from zero, or to odd, where x86 rounds to the nearest or even.
_ROUNDING_FILES = ("sse.h", "sse2.h", "sse4.1.h", "avx.h")
_ROUNDING = {
    "simde_math_round(": "simde_math_nearbyint(",
    "simde_math_roundf(": "simde_math_nearbyintf(",
    "vrndaq_f64(": "vrndnq_f64(",
    "vcvtxd_f32_f64(": "(float)(",
}


@once_in_a_session
def provision_headers(session: Session) -> Path:
    packages = conda.package_set("simde", host_arch(), "aarch64")
    texts = {name: _header(parts) for name, parts in x86.TRANSLATED_HEADERS.items()}
    texts["wheelkit/prelude.h"] = (DATA / "x86_prelude.h").read_text("utf-8")
    texts["wheelkit/corrections.h"] = (DATA / "x86_corrections.h").read_text("utf-8")
    texts["wheelkit/negated.h"] = "\n".join(_negated_comparisons())
    texts["wheelkit/fused.h"] = "\n".join(_fused_intrinsics())

    def fill(folder: Path) -> None:
        # Out of the search path, so that neither a project's own SIMDe nor ours is taken for the other.
        conda.install(packages, folder / "wheelkit", session)
        for name in _ROUNDING_FILES:
            file = folder / "wheelkit" / "include" / "simde" / "x86" / name
            text = file.read_text("utf-8")
            for wrong, right in _ROUNDING.items():
                text = text.replace(wrong, right)
            file.unlink()  # it may be a hard link
            file.write_text(text, "utf-8")
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")

    inputs = (conda.identity(packages), texts, _ROUNDING_FILES, _ROUNDING)
    return cache.part("toolchain", "x86-headers", inputs, fill, movable=True)


def _header(parts: tuple[str, ...]) -> str:
    files = ["prelude.h", *(f"include/simde/x86/{part}.h" for part in parts), "corrections.h"]
    return "".join(f'#include "wheelkit/{file}"\n' for file in files)


def _fused_intrinsics() -> Iterator[str]:
    for operation, signs in _FUSED.items():
        for letter, size, mark, fma in (("s", 32, "", "__builtin_fmaf"), ("d", 64, "d", "__builtin_fma")):
            forms = [(f"_mm{bits}_{operation}_p{letter}", bits, bits // size) for bits in (128, 256, 512)]
            if signs[1] == signs[2]:
                forms.append((f"_mm128_{operation}_s{letter}", 128, 1))
            for long_name, bits, lanes in forms:
                name = long_name.replace("_mm128", "_mm")
                yield f"WHEELKIT_FUSED({name}, __m{bits}{mark}, f{size}, {fma}, {lanes}, {', '.join(signs)})"
                yield _replaced(name)


def _negated_comparisons() -> Iterator[str]:
    for test in ("lt", "le", "gt", "ge"):
        for vector, packed, single in (("__m128", "ps", "ss"), ("__m128d", "pd", "sd")):
            yield f"WHEELKIT_NOT({test}, {vector}, {packed}, {single})"
            yield from (_replaced(f"_mm_cmpn{test}_{form}") for form in (packed, single))


def _replaced(name: str) -> str:
    return f"#undef {name}\n#define {name} wheelkit{name}\n"
