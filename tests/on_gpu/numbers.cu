// Compiled twice. With relocatable device code, the kernel calls a function of the other object.
#ifdef SECOND
__device__ float curve(float x) { return sinf(x) * expf(-x / 100); }
#else
#ifdef __CUDACC_RDC__
__device__ float curve(float x);
#else
static __device__ float curve(float x) { return sinf(x) * expf(-x / 100); }
#endif

__global__ void fill(float *values) { values[threadIdx.x] = curve(threadIdx.x); }

extern "C" int numbers(float *values) {
    float *on_gpu;
    cudaMalloc(&on_gpu, 256 * sizeof(float));
    fill<<<1, 256>>>(on_gpu);
    int error = cudaGetLastError();
    return error ? error : cudaMemcpy(values, on_gpu, 256 * sizeof(float), cudaMemcpyDeviceToHost);
}
#endif
