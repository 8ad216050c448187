/* Stands after SIMDe, in place of those of its intrinsics that give other numbers than x86.
   Each header includes this, and gets the sections for the parts of SIMDe that are there by then. */

#if defined(SIMDE_X86_SSE2_H) && !defined(WHEELKIT_SSE2)
#define WHEELKIT_SSE2
/* "Not less" is true of NaN. SIMDe takes it for "greater or equal". */
#define WHEELKIT_NOT(test, vector, packed, single)                                                        \
  WHEELKIT_INLINE simde##vector wheelkit_mm_cmpn##test##_##packed(simde##vector a, simde##vector b) {     \
    return simde_mm_or_##packed(simde_mm_cmpn##test##_##packed(a, b), simde_mm_cmpunord_##packed(a, b));  \
  }                                                                                                       \
  WHEELKIT_INLINE simde##vector wheelkit_mm_cmpn##test##_##single(simde##vector a, simde##vector b) {     \
    return simde_mm_move_##single(a, wheelkit_mm_cmpn##test##_##packed(a, b));                            \
  }
#include "negated.h"
#endif

/* x86 extends these with zeros, and SIMDe with the sign. */
#if defined(SIMDE_X86_SSE4_1_H) && !defined(WHEELKIT_SSE4)
#define WHEELKIT_SSE4
#undef _mm_extract_epi8
#define _mm_extract_epi8(a, index) (simde_mm_extract_epi8(a, index) & 0xff)
#endif

#if defined(SIMDE_X86_AVX512_H) && !defined(WHEELKIT_AVX)
#define WHEELKIT_AVX
#undef _mm256_extract_epi8
#undef _mm256_extract_epi16
#define _mm256_extract_epi8(a, index) (simde_mm256_extract_epi8(a, index) & 0xff)
#define _mm256_extract_epi16(a, index) (simde_mm256_extract_epi16(a, index) & 0xffff)

/* For NaN and what does not fit, x86 gives INT_MIN. SIMDe does so only in the 128-bit forms. */
#define WHEELKIT_BY_HALVES(name)                                                     \
  WHEELKIT_INLINE simde__m256i wheelkit_mm256_##name(simde__m256 a) {                \
    return simde_mm256_set_m128i(simde_mm_##name(simde_mm256_extractf128_ps(a, 1)),  \
                                 simde_mm_##name(simde_mm256_extractf128_ps(a, 0))); \
  }
WHEELKIT_BY_HALVES(cvtps_epi32)
WHEELKIT_BY_HALVES(cvttps_epi32)
#undef _mm256_cvtps_epi32
#undef _mm256_cvttps_epi32
#define _mm256_cvtps_epi32 wheelkit_mm256_cvtps_epi32
#define _mm256_cvttps_epi32 wheelkit_mm256_cvttps_epi32

/* x86's FMA rounds once. Most of SIMDe's round twice, unless the optimizer happens to fuse them.
   In the first `lanes`, a * b + c, with a sign for the product, and for c in even and in odd lanes. */
#define WHEELKIT_FUSED(name, vector, field, fma, lanes, product, even, odd)                         \
  WHEELKIT_INLINE simde##vector wheelkit##name(simde##vector a, simde##vector b, simde##vector c) { \
    simde##vector##_private x = simde##vector##_to_private(a), y = simde##vector##_to_private(b),   \
                            z = simde##vector##_to_private(c);                                      \
    int i;                                                                                          \
    for (i = 0; i < lanes; i++)                                                                     \
      x.field[i] = fma(product x.field[i], y.field[i], i % 2 ? odd z.field[i] : even z.field[i]);   \
    return simde##vector##_from_private(x);                                                         \
  }
#include "fused.h"
#endif
