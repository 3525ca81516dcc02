// The stand-in torch is a CUDA build underneath. This sends its calls of CUDA's run time to HIP.
// There is one device, and every stream is the null stream. Trailing arguments that don't matter,
// such as streams, are left out of the signatures.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include "driver/driver.h"

namespace {

constexpr int kCudaVersion = 13000;

int wait() {
  gpu::drain_queues();
  return hipSuccess;
}

template <class T>
int give(T* place, std::type_identity_t<T> value) {
  *place = value;
  return hipSuccess;
}

hipDeviceProp_t& hip_properties() {
  static hipDeviceProp_t properties = [] {
    hipDeviceProp_t found;
    if (hipGetDeviceProperties(&found, 0)) throw gpu::Fault("HIP finds no emulated GPU");
    return found;
  }();
  return properties;
}

// cudaDeviceProp as CUDA 13 lays it out, with names for the fields that torch reads.
struct CudaProperties {
  char name[256];
  char unused_1[32];
  size_t total_memory, shared_per_block;
  int registers_per_block, warp_size;
  size_t unused_2;
  int most_threads_per_block;
  char unused_3[36];
  int major, minor;
  char unused_4[16];
  int processors;
  char unused_5[216];
  int most_threads_per_processor;
  char unused_6[24];
  int registers_per_processor;
  char unused_7[372];
};
static_assert(sizeof(CudaProperties) == 1008);

CudaProperties& cuda_properties() {
  static CudaProperties properties = [] {
    const hipDeviceProp_t& hip = hip_properties();
    CudaProperties cuda{};
    std::memcpy(cuda.name, hip.name, sizeof cuda.name);
    cuda.total_memory = hip.totalGlobalMem;
    cuda.shared_per_block = hip.sharedMemPerBlock;
    cuda.registers_per_block = hip.regsPerBlock;
    cuda.warp_size = hip.warpSize;
    cuda.most_threads_per_block = hip.maxThreadsPerBlock;
    cuda.major = hip.major;
    cuda.minor = hip.minor;
    cuda.processors = hip.multiProcessorCount;
    cuda.most_threads_per_processor = hip.maxThreadsPerMultiProcessor;
    cuda.registers_per_processor = hip.regsPerMultiprocessor;
    return cuda;
  }();
  return properties;
}

// torch's libraries were compiled with CUDA's layout of the properties, and vLLM's with HIP's.
void* properties_for(void* caller) {
  Dl_info library;
  if (dladdr(caller, &library) && std::strstr(library.dli_fname, "/libtorch")) {
    return &cuda_properties();
  }
  return &hip_properties();
}

[[noreturn]] void refuse_kernel() {
  throw gpu::Fault(
      "the stand-in torch can't run its own GPU kernels: see ALSO in emulated_torch.py");
}

struct PointerAttributes {
  int type, device;
  void *on_device, *on_host;
};

}  // namespace

namespace at::cuda {
void* getCurrentDeviceProperties() { return properties_for(__builtin_return_address(0)); }
void* getDeviceProperties(signed char) { return properties_for(__builtin_return_address(0)); }
}  // namespace at::cuda

namespace c10::cuda {
bool hasPrimaryContext(signed char) { return true; }
}  // namespace c10::cuda

extern "C" {

const char* emulated_architecture() { return hip_properties().gcnArchName; }

int cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
int cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }
int cudaGetDeviceCount(int* count) { return hipGetDeviceCount(count); }
int cudaGetDevice(int* device) { return hipGetDevice(device); }
int cudaSetDevice(int device) { return hipSetDevice(device); }
int cudaGetDeviceProperties(void* place) {
  return give(static_cast<CudaProperties*>(place), cuda_properties());
}
int cudaGetLastError() { return hipGetLastError(); }
int cudaPeekAtLastError() { return hipPeekAtLastError(); }
const char* cudaGetErrorString(hipError_t error) { return hipGetErrorString(error); }

int cudaMemGetInfo(size_t* free, size_t* total) { return hipMemGetInfo(free, total); }
int cudaHostAlloc(void** pointer, size_t size) { return hipHostMalloc(pointer, size, 0); }
int cudaFreeHost(void* pointer) { return hipHostFree(pointer); }
int cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  return hipHostRegister(pointer, size, flags);
}
int cudaHostUnregister(void* pointer) { return hipHostUnregister(pointer); }
int cudaPointerGetAttributes(void* place, void* pointer) {
  hipPointerAttribute_t found{};
  if (hipPointerGetAttributes(&found, pointer)) std::ignore = hipGetLastError();  // Not HIP's.
  return give(static_cast<PointerAttributes*>(place), {found.type, 0, pointer, pointer});
}
int cudaMemcpy(void* to, const void* from, size_t size) {
  wait();
  std::memmove(to, from, size);
  return hipSuccess;
}
int cudaMemset(void* to, int byte, size_t size) {
  wait();
  std::memset(to, byte, size);
  return hipSuccess;
}
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void* to, int byte, size_t size) { return cudaMemset(to, byte, size); }

int cudaDeviceSynchronize() { return wait(); }
int cudaStreamSynchronize() { return wait(); }
int cudaStreamQuery() { return wait(); }
int cudaStreamWaitEvent() { return wait(); }
int cudaStreamDestroy() { return wait(); }
int cudaStreamCreateWithPriority(void** stream) { return give(stream, nullptr); }
int cudaStreamGetPriority(void*, int* priority) { return give(priority, 0); }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return give(least, 0) | give(most, -1);
}
int cudaStreamIsCapturing(void*, int* status) { return give(status, 0); }
int cudaStreamGetCaptureInfo(void*, int* status) { return give(status, 0); }
int cudaThreadExchangeStreamCaptureMode() { return hipSuccess; }

// An event is the time at which it was recorded.
int cudaEventCreate(gpu::u64** event) { return give(event, new gpu::u64(0)); }
int cudaEventCreateWithFlags(gpu::u64** event) { return cudaEventCreate(event); }
int cudaEventRecord(gpu::u64* event) {
  wait();
  return give(event, gpu::nanoseconds());
}
int cudaEventRecordWithFlags(gpu::u64* event) { return cudaEventRecord(event); }
int cudaEventQuery() { return wait(); }
int cudaEventSynchronize() { return wait(); }
int cudaEventElapsedTime(float* milliseconds, const gpu::u64* start, const gpu::u64* end) {
  return give(milliseconds, (*end - *start) / 1e6);
}
int cudaEventDestroy(const gpu::u64* event) {
  delete event;
  return hipSuccess;
}

// Were these to return an error, as the stand-in's other stubs do, a launch would be skipped in
// silence.
int __cudaPushCallConfiguration() { refuse_kernel(); }
int cudaLaunchKernel() { refuse_kernel(); }
int cudaLaunchKernelExC() { refuse_kernel(); }
int cudaLaunchCooperativeKernel() { refuse_kernel(); }

}  // extern "C"
