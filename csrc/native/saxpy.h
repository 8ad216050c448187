#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// Writes a * x + y to `result`, computed on the GPU. Returns NULL, or CUDA's words for what failed.
const char *demo_saxpy(float a, const float *x, const float *y, float *result, size_t count);

#ifdef __cplusplus
}
#endif
