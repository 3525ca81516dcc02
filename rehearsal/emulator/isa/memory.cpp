#include "isa/memory.h"

#include <format>

namespace gpu {

void Memory::allow(u64 address, u64 size, u64 host_address) {
  const auto held = hold();
  deny(address, size);
  if (size) by_end_[address + size] = {address, address + size, host_address - address};
}

void Memory::deny(u64 address, u64 size) {
  const auto held = hold();
  const u64 end = address + size;
  auto next = by_end_.upper_bound(address);
  while (next != by_end_.end() && next->second.begin < end) {
    const Range old = next->second;
    next = by_end_.erase(next);
    if (old.begin < address) by_end_[address] = {old.begin, address, old.to_host};
    if (old.end > end) by_end_[old.end] = {end, old.end, old.to_host};
  }
}

Range Memory::find(u64 address) const {
  const auto found = by_end_.upper_bound(address);
  return found != by_end_.end() && found->second.begin <= address ? found->second : Range{};
}

u8* Memory::at(u64 address, u64 size) const {
  const Range range = find(address);
  if (range.holds(address, size)) return reinterpret_cast<u8*>(address + range.to_host);
  std::string place;
  if (auto before = by_end_.lower_bound(address + size); before != by_end_.begin()) {
    const Range& nearest = (--before)->second;
    place = std::format(", at offset {} of an allocation of {} bytes", address - nearest.begin,
                        nearest.end - nearest.begin);
  }
  throw Fault(std::format("{} bytes at {:#x} are out of bounds{}", size, address, place));
}

Memory& memory() {
  static Memory& only = *new Memory;  // Never destroyed: HIP frees memory as the process exits.
  return only;
}

}  // namespace gpu
