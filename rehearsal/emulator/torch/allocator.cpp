// The stand-in torch's GPU memory. Kernels may touch each tensor's own bytes and no others, so an
// access out of bounds, or after a tensor is freed, is a fault.
#include <hip/hip_runtime_api.h>

#include "driver/driver.h"

namespace {

using gpu::u64;

constexpr u64 kGuardBytes = 4096;
// Smaller blocks are kept for reuse, since torch's own cache of blocks is turned off.
constexpr u64 kLargestKept = 8 << 20;
// Memory that nothing wrote reads as NaN. Filling all of a large cache would take long.
constexpr u64 kMostPoisoned = 64 << 20;

std::mutex mutex;
auto& block_sizes = *new std::unordered_map<void*, u64>;
auto& free_blocks = *new std::unordered_map<u64, std::vector<void*>>;

}  // namespace

extern "C" int cudaMalloc(void** pointer, size_t size) {
  const std::lock_guard held(mutex);
  const u64 guarded = size + kGuardBytes;
  const u64 block_size = guarded <= kLargestKept ? std::bit_ceil(guarded) : guarded;
  if (auto& kept = free_blocks[block_size]; !kept.empty()) {
    *pointer = kept.back();
    kept.pop_back();
  } else if (const hipError_t error = hipMalloc(pointer, block_size)) {
    return error;
  }
  block_sizes[*pointer] = block_size;
  const u64 address = reinterpret_cast<u64>(*pointer);
  gpu::memory().deny(address, block_size);
  gpu::memory().allow(address, (size + 3) & ~3ULL, address);  // Scalar loads read whole words.
  std::memset(*pointer, 0xff, std::min<u64>(size, kMostPoisoned));
  return hipSuccess;
}

extern "C" int cudaFree(void* pointer) {
  if (!pointer) return hipSuccess;
  gpu::drain_queues();
  const std::lock_guard held(mutex);
  const u64 block_size = block_sizes.extract(pointer).mapped();
  if (block_size > kLargestKept) return hipFree(pointer);
  gpu::memory().deny(reinterpret_cast<u64>(pointer), block_size);
  free_blocks[block_size].push_back(pointer);
  return hipSuccess;
}
