/* Stands before SIMDe in each translated header, with the scalar intrinsics that SIMDe lacks. */
#ifndef WHEELKIT_X86_PRELUDE_H
#define WHEELKIT_X86_PRELUDE_H

#ifndef SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_ENABLE_NATIVE_ALIASES
#endif
/* nvcc cannot parse gcc's arm_neon.h. */
#if defined(__CUDACC__) && !defined(SIMDE_NO_NATIVE)
#define SIMDE_NO_NATIVE
#endif

#include <stdlib.h>

#define WHEELKIT_INLINE static __inline__ __attribute__((__unused__))

/* By another name, since strict C hides the declaration. */
extern int wheelkit_memalign(void **, size_t, size_t) __asm__("posix_memalign");

WHEELKIT_INLINE void *_mm_malloc(size_t size, size_t alignment) {
  void *memory;
  return wheelkit_memalign(&memory, alignment < sizeof memory ? sizeof memory : alignment, size) ? NULL : memory;
}
WHEELKIT_INLINE void _mm_free(void *memory) { free(memory); }

WHEELKIT_INLINE int _mm_popcnt_u32(unsigned x) { return __builtin_popcount(x); }
WHEELKIT_INLINE long long _mm_popcnt_u64(unsigned long long x) { return __builtin_popcountll(x); }
WHEELKIT_INLINE unsigned _tzcnt_u32(unsigned x) { return x ? __builtin_ctz(x) : 32; }
WHEELKIT_INLINE unsigned long long _tzcnt_u64(unsigned long long x) { return x ? __builtin_ctzll(x) : 64; }
WHEELKIT_INLINE unsigned _lzcnt_u32(unsigned x) { return x ? __builtin_clz(x) : 32; }
WHEELKIT_INLINE unsigned long long _lzcnt_u64(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }

/* A steady counter, as x86's is, but at a rate of its own. */
WHEELKIT_INLINE unsigned long long __rdtsc(void) {
  unsigned long long ticks;
  __asm__ __volatile__("mrs %0, cntvct_el0" : "=r"(ticks));
  return ticks;
}
#define _rdtsc() __rdtsc()

#endif
