#include <cuda_runtime.h>

#include "saxpy.h"
#include "spin_wait.h"

#define RETURN_IF_FAILED(call)                                        \
    do {                                                              \
        const cudaError_t status = (call);                            \
        if (status != cudaSuccess) return cudaGetErrorString(status); \
    } while (0)

namespace {

constexpr unsigned kThreadsPerBlock = 256;

struct DeviceArray {
    float *data = nullptr;

    ~DeviceArray() { cudaFree(data); }

    cudaError_t upload(const float *values, size_t bytes) {
        const cudaError_t status = cudaMalloc(&data, bytes);
        return status == cudaSuccess ? cudaMemcpy(data, values, bytes, cudaMemcpyHostToDevice) : status;
    }
};

__global__ void saxpy(float a, const float *x, float *y, size_t count) {
    const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}

cudaError_t spin_until_done(cudaStream_t stream) {
    cudaError_t status;
    while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) cpu_relax();
    return status;
}

}  // namespace

const char *demo_saxpy(float a, const float *x, const float *y, float *result, size_t count) {
    if (count == 0) return nullptr;
    const size_t bytes = count * sizeof(float);
    DeviceArray device_x, device_y;
    RETURN_IF_FAILED(device_x.upload(x, bytes));
    RETURN_IF_FAILED(device_y.upload(y, bytes));

    const unsigned blocks = (count + kThreadsPerBlock - 1) / kThreadsPerBlock;
    saxpy<<<blocks, kThreadsPerBlock>>>(a, device_x.data, device_y.data, count);
    RETURN_IF_FAILED(cudaGetLastError());
    RETURN_IF_FAILED(spin_until_done(nullptr));

    RETURN_IF_FAILED(cudaMemcpy(result, device_y.data, bytes, cudaMemcpyDeviceToHost));
    return nullptr;
}
