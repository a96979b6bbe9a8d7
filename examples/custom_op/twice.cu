#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

__global__ void twice_kernel(float* values, int64_t count) {
  int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) values[index] *= 2;
}

at::Tensor twice(const at::Tensor& input) {
  TORCH_CHECK(input.is_cuda(), "the tensor must be on a GPU");
  at::Tensor result = input.clone(at::MemoryFormat::Contiguous);
  int64_t count = result.numel();
  twice_kernel<<<count / 256 + 1, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      result.data_ptr<float>(), count);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

TORCH_LIBRARY_FRAGMENT(example, library) { library.def("twice", &twice); }
