// A stand-in for Linux's amdgpu driver, under the real ROCr, HIP, libdrm and amdsmi.
#pragma once

#include <linux/kfd_ioctl.h>

#include <string>

#include "isa/workgroup.h"

namespace gpu {

// Each of these returns 0 or an errno.
int kfd_ioctl(unsigned number, void* argument);
int drm_ioctl(unsigned number, void* argument);

// Returns a number from the GPU's properties in sysfs, which are the one description of the GPU.
u64 property(const std::string& name, const std::string& folder = ".");
u64 memory_size();
u64 memory_in_use();
u64 nanoseconds();

// Events, on which ROCr sleeps until a signal changes.
u32 create_event();
void set_event(u32 id);
void wait_for_events(kfd_ioctl_wait_events_args& arguments);

// Queues of AQL packets.
u32 create_queue(const kfd_ioctl_create_queue_args& arguments);
void destroy_queue(u32 id);
// Runs every packet that can run, on the calling thread. HIP's own waits would spin meanwhile.
void drain_queues();

// Runs a kernel. A fault ends the process with the kernel's name, as it does on a real GPU.
void dispatch(const Launch& launch);

}  // namespace gpu
