// Runs a whole kernel, on all of the host's cores.
#pragma once

#include "isa/workgroup.h"

namespace gpu {

// Returns the number of instructions that the kernel's waves ran. Throws a Fault.
u64 run_kernel(const Launch& launch);

}  // namespace gpu
