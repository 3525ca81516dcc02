#include "isa/decoder.h"

#include <amd_comgr/amd_comgr.h>
#include <dlfcn.h>

#include <format>
#include <mutex>

namespace gpu {
namespace {

// HIP has loaded comgr by now, from wherever this ROCm keeps it.
void* comgr_function(const char* name) {
  void* library = dlopen("libamd_comgr.so.3", RTLD_NOW);
  if (!library) throw Fault(std::format("there is no disassembler: {}", dlerror()));
  return dlsym(library, name);
}
#define COMGR(name) reinterpret_cast<decltype(&(name))>(comgr_function(#name))

struct Disassembly {
  Encoding encoding;
  std::string text;
  u64 size = 0;
};

Disassembly disassemble(const Encoding& encoding) {
  static const auto run = COMGR(amd_comgr_disassemble_instruction);
  static const auto disassembler = [] {
    const auto read = [](u64 from, char* to, u64 size, void* result) {
      size = std::min(size, sizeof(Encoding) - from);
      const auto& encoding = static_cast<Disassembly*>(result)->encoding;
      std::memcpy(to, reinterpret_cast<const char*>(&encoding) + from, size);
      return size;
    };
    const auto print = [](const char* text, void* result) {
      static_cast<Disassembly*>(result)->text = text + std::strspn(text, " \t");
    };
    // gfx1150 has the same instructions.
    amd_comgr_disassembly_info_t made;
    COMGR(amd_comgr_create_disassembly_info)(
        "amdgcn-amd-amdhsa--gfx1151", read, print, [](u64, void*) {}, &made);
    return made;
  }();
  Disassembly result{.encoding = encoding, .text = {}};
  if (run(disassembler, 0, &result, &result.size) != AMD_COMGR_STATUS_SUCCESS) {
    throw Fault(std::format("unknown instruction: the word {:#010x}", encoding[0]));
  }
  return result;
}

}  // namespace

Decoder::Entry Decoder::decode(const u8* code) {
  static auto& known = *new std::unordered_map<std::string, Instruction>;
  static std::mutex mutex;
  const std::lock_guard held(mutex);
  Encoding encoding;
  std::memcpy(&encoding, code, sizeof encoding);
  const auto bytes = [&](size_t size) { return std::string(code, code + size); };
  for (const u32 size : {4, 8, 12}) {
    if (const auto found = known.find(bytes(size)); found != known.end()) {
      return {encoding, size, &found->second};
    }
  }
  const auto [_, text, size] = disassemble(encoding);
  try {
    const Instruction instruction{build(text, encoding[0]), text};
    return {encoding, static_cast<u32>(size), &(known[bytes(size)] = instruction)};
  } catch (const std::exception& error) {
    throw Fault(std::format("{}, in `{}`", error.what(), text));
  }
}

}  // namespace gpu
