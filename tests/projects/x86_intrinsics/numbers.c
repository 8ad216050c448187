/* Prints a digest of what each intrinsic gives for the same inputs. It is valid as C, C++ and CUDA. */
#include <mm_malloc.h>
#include <stdio.h>
#include <string.h>
#include <x86intrin.h>

#ifdef __cplusplus
#define AUTO auto
#else
#define AUTO __auto_type
#endif
#define ROUNDS 64
static unsigned long long state = 1, digest;
static union {
  float f[8]; double d[4]; unsigned long long u[4];
  __m128 s; __m128d sd; __m128i si; __m256 w; __m256d wd; __m256i wi;
} f[ROUNDS][3], d[ROUNDS][3], n[ROUNDS][3], odd[ROUNDS][3];

static unsigned long long next(void) { return state = state * 6364136223846793005ull + 1442695040888963407ull; }

static __attribute__((noinline)) void add(const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) digest = (digest ^ ((const unsigned char *)bytes)[i]) * 1099511628211ull;
}

#define SHOW(inputs, field, call)                                                                          \
  digest = 1;                                                                                              \
  for (int i = 0; i < ROUNDS; i++) {                                                                       \
    __typeof__(inputs[0][0].field) a = inputs[i][0].field, b = inputs[i][1].field, c = inputs[i][2].field; \
    AUTO result = call;                                                                                    \
    add(&result, sizeof result);                                                                           \
    (void)a, (void)b, (void)c;                                                                             \
  }                                                                                                        \
  printf("%.*s %llx\n", (int)strcspn(#call, " ("), #call, digest);
#define FLOATS(name, arguments)                                                   \
  SHOW(f, s, _mm_##name##_ps arguments) SHOW(d, sd, _mm_##name##_pd arguments)    \
  SHOW(f, w, _mm256_##name##_ps arguments) SHOW(d, wd, _mm256_##name##_pd arguments)
#define FUSED(name) FLOATS(name, (a, b, c)) SHOW(f, s, _mm_##name##_ss(a, b, c)) SHOW(d, sd, _mm_##name##_sd(a, b, c))
#define INTEGERS(name, arguments) SHOW(n, si, _mm_##name arguments) SHOW(n, wi, _mm256_##name arguments)

#ifdef __CUDACC__
__global__ void kernel(float *x) { *x += 1; }
#endif

int main(void) {
  for (int i = 0; i < ROUNDS; i++)
    for (int j = 0; j < 3; j++)
      for (int k = 0; k < 8; k++) {
        /* Halves show how ties are rounded. */
        f[i][j].f[k] = (float)((long long)next() >> (i % 4 ? 40 : 58)) / (i % 4 ? 7777.0f : 2.0f);
        d[i][j].d[k / 2] = (double)((long long)next() >> (i % 4 ? 11 : 58)) / (i % 4 ? 7777777777.0 : 2.0);
        static const float edges[] = {0.0f, -0.0f, 3e9f, -3e9f, 2.5f, 1e-40f, __builtin_inff(), __builtin_nanf("")};
        odd[i][j].f[k] = edges[next() >> 61];
        n[i][j].u[k / 2] = i ? next() ^ state >> 32 : 0;
      }
  FLOATS(add, (a, b)) FLOATS(mul, (a, b)) FLOATS(min, (a, b)) FLOATS(max, (a, b)) FLOATS(hadd, (a, b))
  FLOATS(floor, (a)) FLOATS(round, (a, _MM_FROUND_TO_NEAREST_INT)) FLOATS(movemask, (a)) FLOATS(blendv, (a, b, c))
  FLOATS(cmp, (a, b, _CMP_LT_OQ)) FLOATS(shuffle, (a, b, 1)) FLOATS(unpackhi, (a, b))
  FUSED(fmadd) FUSED(fmsub) FUSED(fnmadd) FUSED(fnmsub) FLOATS(fmaddsub, (a, b, c)) FLOATS(fmsubadd, (a, b, c))
  SHOW(f, s, _mm_sqrt_ps(_mm_mul_ps(a, a))) SHOW(f, w, _mm256_div_ps(a, _mm256_set1_ps(3.0f)))
  SHOW(f, s, _mm_cvtps_epi32(a)) SHOW(f, w, _mm256_cvtps_epi32(a)) SHOW(f, w, _mm256_cvttps_epi32(a))
  SHOW(d, sd, _mm_cvtpd_epi32(a)) SHOW(d, wd, _mm256_cvtpd_ps(a)) SHOW(f, w, _mm256_cvtps_ph(a, 0))
  SHOW(f, s, _mm_cvtss_si32(a)) SHOW(f, s, _mm_cvtss_si64(a)) SHOW(d, sd, _mm_cvtsd_si32(a)) SHOW(d, sd, _mm_cvtsd_si64(a))
  SHOW(d, wd, _mm256_cvtpd_epi32(a)) SHOW(f, s, _mm_round_ss(a, b, 0)) SHOW(d, sd, _mm_round_sd(a, b, 0))
  SHOW(odd, s, _mm_min_ps(a, b)) SHOW(odd, s, _mm_max_ps(a, b)) SHOW(odd, w, _mm256_min_ps(a, b))
  SHOW(odd, w, _mm256_max_ps(a, b)) SHOW(odd, s, _mm_cvtps_epi32(a)) SHOW(odd, s, _mm_cvttps_epi32(a))
  SHOW(odd, w, _mm256_cvtps_epi32(a)) SHOW(odd, w, _mm256_cvttps_epi32(a)) SHOW(odd, w, _mm256_cmp_ps(a, b, _CMP_NEQ_UQ))
  SHOW(odd, s, _mm_cmpnlt_ps(a, b)) SHOW(odd, s, _mm_cmpnge_ss(a, b)) SHOW(f, s, _mm_cvtsd_ss(a, d[i][0].sd))
  SHOW(odd, s, _mm_cmpnle_pd(_mm_cvtps_pd(a), _mm_cvtps_pd(b))) SHOW(odd, s, _mm_cmpngt_sd(_mm_cvtps_pd(a), _mm_cvtps_pd(b)))
  INTEGERS(extract_epi8, (a, 3)) INTEGERS(extract_epi16, (a, 3))
  INTEGERS(add_epi32, (a, b)) INTEGERS(adds_epi16, (a, b)) INTEGERS(subs_epu8, (a, b)) INTEGERS(madd_epi16, (a, b))
  INTEGERS(maddubs_epi16, (a, b)) INTEGERS(mulhi_epi16, (a, b)) INTEGERS(mul_epu32, (a, b)) INTEGERS(sad_epu8, (a, b))
  INTEGERS(shuffle_epi8, (a, b)) INTEGERS(packs_epi32, (a, b)) INTEGERS(packus_epi16, (a, b)) INTEGERS(srai_epi32, (a, 5))
  INTEGERS(cmpgt_epi8, (a, b)) INTEGERS(movemask_epi8, (a)) INTEGERS(cvtepi32_ps, (a)) INTEGERS(alignr_epi8, (a, b, 3))
  SHOW(n, wi, _mm256_permutevar8x32_epi32(a, b)) SHOW(n, wi, _mm256_permute2x128_si256(a, b, 0x21))
  SHOW(n, u[0], _mm_popcnt_u64(a)) SHOW(n, u[0], _mm_popcnt_u32(a)) SHOW(n, u[0], _mm_crc32_u64(a, b))
  SHOW(n, u[0], _tzcnt_u64(a)) SHOW(n, u[0], _tzcnt_u32(a)) SHOW(n, u[0], _lzcnt_u64(a)) SHOW(n, u[0], _lzcnt_u32(a))
  void *memory = _mm_malloc(100, 256);
  unsigned long long before = __rdtsc();
  _mm_prefetch((const char *)memory, _MM_HINT_T0);
  _mm_pause();
  _mm_mfence();
  printf("aligned %d, steady %d\n", (size_t)memory % 256 == 0, __rdtsc() >= before);
  _mm_free(memory);
  return 0;
}
