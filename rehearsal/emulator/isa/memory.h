// The addresses that kernels may touch. The GPU's memory is the process's own.
#pragma once

#include <map>
#include <mutex>

#include "isa/wave.h"

namespace gpu {

struct Range {
  u64 begin = 0, end = 0;
  u64 to_host = 0;  // Added to a GPU address, this gives the host's address of the same byte.

  bool holds(u64 address, u64 size) const {
    return address >= begin && address < end && size <= end - address;
  }
};

class Memory {
 public:
  // Lets kernels use `size` bytes at `address`, which the host has at `host_address`.
  void allow(u64 address, u64 size, u64 host_address);
  void deny(u64 address, u64 size);

  // Returns the range that holds `address`, or an empty one.
  Range find(u64 address) const;
  // Returns the host's pointer to `size` bytes. Throws a Fault unless one range holds them all.
  u8* at(u64 address, u64 size) const;

  // Keeps the ranges as they are. A kernel holds this while it runs, so that reading needs no lock.
  std::unique_lock<std::recursive_mutex> hold() { return std::unique_lock(mutex_); }

 private:
  std::map<u64, Range> by_end_;
  std::recursive_mutex mutex_;
};

Memory& memory();

}  // namespace gpu
