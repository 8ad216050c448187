#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

void launch_scale_add(float scale, const float* x, float* y, int64_t count, cudaStream_t stream);

torch::Tensor scale_add(double scale, const torch::Tensor& x, const torch::Tensor& y) {
  TORCH_CHECK(x.is_cuda() && y.is_cuda(), "x and y must be on the GPU");
  TORCH_CHECK(x.sizes() == y.sizes(), "x and y must have one shape");
  const c10::cuda::CUDAGuard device(x.device());
  auto input = x.contiguous();
  auto result = y.clone(torch::MemoryFormat::Contiguous);
  launch_scale_add(scale, input.data_ptr<float>(), result.data_ptr<float>(), x.numel(),
                   at::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scale_add", &scale_add, "scale * x + y"); }
