__device__ int twice(int value);
__global__ void kernel(int* value) { *value = twice(*value); }
