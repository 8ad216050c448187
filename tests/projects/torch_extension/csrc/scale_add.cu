#include <cstdint>

__global__ void scale_add_kernel(float scale, const float* x, float* y, int64_t count) {
  int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] += scale * x[i];
}

void launch_scale_add(float scale, const float* x, float* y, int64_t count, cudaStream_t stream) {
  scale_add_kernel<<<count / 256 + 1, 256, 0, stream>>>(scale, x, y, count);
}
