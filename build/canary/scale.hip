// Needs what vLLM's kernels need: libstdc++, the device libraries, and torch's HIP headers.
#include <c10/hip/HIPStream.h>
#include <c10/util/Half.h>
#include <hip/hip_runtime.h>

#include <cmath>

__global__ void scale_kernel(c10::Half* values, int count, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = std::fma(static_cast<float>(values[i]), factor, 0.0f);
}

const char* scale(void* values, int count, float factor) {
  hipLaunchKernelGGL(scale_kernel, dim3((count + 63) / 64), dim3(64), 0,
                     c10::cuda::getCurrentCUDAStream().stream(), static_cast<c10::Half*>(values),
                     count, factor);
  const hipError_t status = hipGetLastError();
  return status == hipSuccess ? nullptr : hipGetErrorString(status);
}
