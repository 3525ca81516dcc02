// The calls of /dev/kfd, the driver's compute interface.
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <fstream>

#include "driver/driver.h"

namespace gpu {
namespace {

std::mutex buffers_mutex;
auto& buffers = *new std::map<u64, kfd_ioctl_alloc_memory_of_gpu_args>;
std::atomic<u64> in_use;

bool is_video_memory(const kfd_ioctl_alloc_memory_of_gpu_args& buffer) {
  return buffer.flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM;
}

int allocate(kfd_ioctl_alloc_memory_of_gpu_args& buffer) {
  if (is_video_memory(buffer) && buffer.size > memory_size() - in_use) return ENOMEM;
  if (buffer.flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR) {
    memory().allow(buffer.va_addr, buffer.size, buffer.mmap_offset);
  } else {
    // ROCr has only reserved these addresses, and maps just those that the CPU will use.
    buffer.mmap_offset = 0;
    if (buffer.va_addr) {
      if (mmap(reinterpret_cast<void*>(buffer.va_addr), buffer.size, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
        return ENOMEM;
      }
      memory().allow(buffer.va_addr, buffer.size, buffer.va_addr);
    }
  }
  if (is_video_memory(buffer)) in_use += buffer.size;
  const std::lock_guard held(buffers_mutex);
  buffer.handle = buffers.empty() ? 1 : buffers.rbegin()->first + 1;
  buffers[buffer.handle] = buffer;
  return 0;
}

int release(const kfd_ioctl_free_memory_of_gpu_args& arguments) {
  const std::lock_guard held(buffers_mutex);
  const auto found = buffers.extract(arguments.handle);
  if (!found) return EINVAL;
  const auto& buffer = found.mapped();
  if (is_video_memory(buffer)) in_use -= buffer.size;
  memory().deny(buffer.va_addr, buffer.size);
  return 0;
}

void describe_apertures(kfd_ioctl_get_process_apertures_new_args& arguments) {
  arguments.num_of_nodes = 1;
  if (const u64 place = arguments.kfd_process_device_apertures_ptr) {
    *reinterpret_cast<kfd_process_device_apertures*>(place) = {
        .lds_base = kSharedBase,
        .lds_limit = kSharedBase + 0xffff'ffff,
        .scratch_base = kPrivateBase,
        .scratch_limit = kPrivateBase + 0xffff'ffff,
        .gpuvm_base = 0x10000,
        .gpuvm_limit = 0x7fff'ffff'ffff,
        .gpu_id = static_cast<u32>(property("gfx_target_version")),
        .pad = 0,
    };
  }
}

}  // namespace

u64 property(const std::string& name, const std::string& folder) {
  std::ifstream file("/sys/class/kfd/kfd/topology/nodes/1/" + folder + "/properties");
  std::string key;
  for (u64 value = 0; file >> key >> value;) {
    if (key == name) return value;
  }
  throw Fault("the emulated GPU has no property " + name);
}

u64 memory_size() {
  static const u64 size = property("size_in_bytes", "mem_banks/0");
  return size;
}

u64 memory_in_use() { return in_use; }

u64 nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

#define CALL(NAME) _IOC_NR(AMDKFD_IOC_##NAME)
#define ARGUMENTS(name) (*static_cast<kfd_ioctl_##name##_args*>(argument))

int kfd_ioctl(unsigned number, void* argument) {
  switch (number) {
    case CALL(GET_VERSION): ARGUMENTS(get_version) = {1, 20}; return 0;
    case CALL(GET_PROCESS_APERTURES_NEW):
      describe_apertures(ARGUMENTS(get_process_apertures_new));
      return 0;
    case CALL(GET_CLOCK_COUNTERS): {
      auto& clocks = ARGUMENTS(get_clock_counters);
      clocks.gpu_clock_counter = clocks.cpu_clock_counter = nanoseconds();
      clocks.system_clock_counter = clocks.cpu_clock_counter;
      clocks.system_clock_freq = 1'000'000'000;
      return 0;
    }
    case CALL(GET_TILE_CONFIG): {
      auto& tiles = ARGUMENTS(get_tile_config);
      tiles.num_tile_configs = tiles.num_macro_tile_configs = 0;
      tiles.gb_addr_config = 0x343;
      return 0;
    }
    case CALL(SET_XNACK_MODE): ARGUMENTS(set_xnack_mode).xnack_enabled = 0; return 0;

    case CALL(AVAILABLE_MEMORY):
      ARGUMENTS(get_available_memory).available = memory_size() - in_use;
      return 0;
    case CALL(ALLOC_MEMORY_OF_GPU): return allocate(ARGUMENTS(alloc_memory_of_gpu));
    case CALL(FREE_MEMORY_OF_GPU): return release(ARGUMENTS(free_memory_of_gpu));
    case CALL(MAP_MEMORY_TO_GPU):
    case CALL(UNMAP_MEMORY_FROM_GPU):  // The two have the same arguments.
      ARGUMENTS(map_memory_to_gpu).n_success = ARGUMENTS(map_memory_to_gpu).n_devices;
      return 0;

    case CALL(CREATE_EVENT): {
      auto& event = ARGUMENTS(create_event);
      event.event_id = event.event_trigger_data = create_event();
      event.event_slot_index = event.event_id % KFD_SIGNAL_EVENT_LIMIT;
      return 0;
    }
    case CALL(SET_EVENT): set_event(ARGUMENTS(set_event).event_id); return 0;
    case CALL(WAIT_EVENTS): wait_for_events(ARGUMENTS(wait_events)); return 0;

    case CALL(CREATE_QUEUE): {
      auto& queue = ARGUMENTS(create_queue);
      if (queue.queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) return EINVAL;
      queue.queue_id = create_queue(queue);
      queue.doorbell_offset = queue.queue_id % 512 * 8;
      return 0;
    }
    case CALL(DESTROY_QUEUE): destroy_queue(ARGUMENTS(destroy_queue).queue_id); return 0;

    // These set up hardware that the emulator doesn't have.
    case CALL(ACQUIRE_VM):
    case CALL(DESTROY_EVENT):
    case CALL(RESET_EVENT):
    case CALL(RUNTIME_ENABLE):
    case CALL(SET_CU_MASK):
    case CALL(SET_MEMORY_POLICY):
    case CALL(SET_SCRATCH_BACKING_VA):
    case CALL(SET_TRAP_HANDLER):
    case CALL(UPDATE_QUEUE): return 0;
    default: return EINVAL;
  }
}

}  // namespace gpu

// The preloaded library sends every ioctl of the GPU's device files here.
extern "C" int emulated_ioctl(unsigned long request, void* argument) {
  const auto handler = _IOC_TYPE(request) == 'K' ? gpu::kfd_ioctl : gpu::drm_ioctl;
  const int error = handler(_IOC_NR(request), argument);
  errno = error;
  return error ? -1 : 0;
}
