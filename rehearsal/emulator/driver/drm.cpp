// The calls of /dev/dri/renderD128, through which libdrm learns what the GPU is.
#include <libdrm/amdgpu_drm.h>

#include "driver/driver.h"

namespace gpu {
namespace {

void describe_driver(drm_version& version) {
  version.version_major = 3;
  version.version_minor = 64;
  // The caller asks twice: first for the lengths, and then for the texts.
  const auto give = [](std::string_view text, char* place, size_t& length) {
    if (place) text.copy(place, length);
    length = text.size();
  };
  give("amdgpu", version.name, version.name_len);
  give("0", version.date, version.date_len);
  give("AMD GPU", version.desc, version.desc_len);
}

drm_amdgpu_info_device describe_device() {
  drm_amdgpu_info_device device{};
  device.device_id = property("device_id");
  device.family = AMDGPU_FAMILY_GC_11_5_0;
  device.ids_flags = AMDGPU_IDS_FLAGS_FUSION;
  device.cu_active_number = property("simd_count") / property("simd_per_cu");
  device.gpu_counter_freq = 1'000'000;  // In kHz: the signals' time stamps are nanoseconds.
  device.virtual_address_alignment = 4096;
  device.virtual_address_offset = 0x10000;
  device.virtual_address_max = 0x8000'0000'0000;
  return device;
}

// Answers a question, with zeros for all that the emulated GPU doesn't have.
void inform(const drm_amdgpu_info& question) {
  void* place = reinterpret_cast<void*>(question.return_pointer);
  const auto answer = [&](const auto& value) {
    std::memcpy(place, &value, std::min<size_t>(sizeof value, question.return_size));
  };
  std::memset(place, 0, question.return_size);
  if (question.query == AMDGPU_INFO_ACCEL_WORKING) answer(u32{1});
  if (question.query == AMDGPU_INFO_DEV_INFO) answer(describe_device());
  if (question.query == AMDGPU_INFO_MEMORY) {
    const drm_amdgpu_heap_info heap = {memory_size(), memory_size(), memory_in_use(),
                                       memory_size()};
    answer(drm_amdgpu_memory_info{heap, heap, heap});
  }
}

}  // namespace

int drm_ioctl(unsigned number, void* argument) {
  switch (number) {
    case _IOC_NR(DRM_IOCTL_VERSION):
      describe_driver(*static_cast<drm_version*>(argument));
      return 0;
    case _IOC_NR(DRM_IOCTL_GET_CLIENT): static_cast<drm_client*>(argument)->auth = 0; return 0;
    case _IOC_NR(DRM_IOCTL_AMDGPU_INFO): inform(*static_cast<drm_amdgpu_info*>(argument)); return 0;
    default: return EINVAL;
  }
}

}  // namespace gpu
