// Machine code to actions. ROCm's own disassembler does the decoding.
#pragma once

#include <cstring>

#include "isa/instructions.h"

namespace gpu {

// Twelve bytes of code: the longest instruction, or a shorter one and what follows it.
using Encoding = std::array<u32, 3>;

struct Instruction {
  Action action;
  std::string text;
};

// Remembers instructions by their encoding, so code that is replaced needs no invalidation.
// Each thread has a decoder of its own.
class Decoder {
 public:
  struct Entry {
    Encoding encoding;
    u32 size;
    const Instruction* instruction;
  };

  const Entry& at(const u8* code) {
    Entry& entry = recent_[reinterpret_cast<u64>(code) / 4 % kEntries];
    if (!entry.instruction || std::memcmp(code, &entry.encoding, sizeof(Encoding)) != 0)
        [[unlikely]] {
      entry = decode(code);
    }
    return entry;
  }

 private:
  static constexpr size_t kEntries = 1 << 18;
  static Entry decode(const u8* code);
  std::vector<Entry> recent_ = std::vector<Entry>(kEntries);
};

}  // namespace gpu
