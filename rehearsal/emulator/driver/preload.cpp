// Every process in the root loads this small library. Only one that calls the GPU's driver goes on
// to load the emulator.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

namespace {

// The GPU's device files are all /dev/zero, so that mapping one gives fresh memory.
bool is_for_gpu(int file, unsigned long request) {
  struct stat status;
  return (_IOC_TYPE(request) == 'K' || _IOC_TYPE(request) == 'd') && fstat(file, &status) == 0 &&
         status.st_rdev == makedev(1, 5);
}

}  // namespace

extern "C" int ioctl(int file, unsigned long request, ...) noexcept {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (!is_for_gpu(file, request)) return syscall(SYS_ioctl, file, request, argument);

  void* emulator = dlopen("/opt/emulated-gpu/libemulator.so", RTLD_NOW);
  if (!emulator) {
    fprintf(stderr, "emulated GPU: %s\n", dlerror());
    abort();
  }
  using Handler = int(unsigned long, void*);
  return reinterpret_cast<Handler*>(dlsym(emulator, "emulated_ioctl"))(request, argument);
}

// vLLM 0.32.0 loads libtorch_cpu.so before it imports torch. That would put the stand-in's empty
// CUDA run time ahead of ours, so ours is loaded first.
// clang makes no tail call from a noexcept function such as dlopen, hence the other name.
extern "C" void* open_library(const char* path, int flags) asm("dlopen");
extern "C" void* open_library(const char* path, int flags) {
  const auto real = reinterpret_cast<decltype(&open_library)>(dlsym(RTLD_NEXT, "dlopen"));
  if (path && (flags & RTLD_GLOBAL) && strstr(path, "/libtorch_cpu.so")) {
    real("/opt/emulated-gpu/libcuda_runtime.so", RTLD_NOW | RTLD_GLOBAL);
  }
  // A tail call, because the search path is that of the library in which the call returns.
  [[clang::musttail]] return real(path, flags);
}
