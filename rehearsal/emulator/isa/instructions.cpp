#include "isa/instructions.h"

namespace gpu {
namespace {

const Table& table() {
  static const Table& all = *[] {
    auto* table = new Table;  // Never destroyed: kernels may run while the process exits.
    for (const auto add :
         {add_control_flow, add_scalar_arithmetic, add_float_arithmetic, add_integer_arithmetic,
          add_conversions, add_comparisons, add_packed_arithmetic, add_matrix_arithmetic,
          add_lane_exchanges, add_memory_accesses}) {
      add(*table);
    }
    return table;
  }();
  return all;
}

Action build_single(Assembly assembly) {
  // On integers, clamp means saturation, and the table has that as another instruction.
  if (table().contains(assembly.name + " clamp") && assembly.take("clamp")) {
    assembly.name += " clamp";
  }
  const auto found = table().find(assembly.name);
  if (found == table().end()) throw Fault("unknown instruction");
  const bool dpp = assembly.modifiers.contains("row_mask") || assembly.modifiers.contains("dpp8");
  Action action = dpp ? build_with_dpp(assembly, found->second) : found->second(assembly);
  for (const char* cache_hint : {"glc", "slc", "dlc"}) assembly.take(cache_hint);
  if (!assembly.modifiers.empty()) {
    throw Fault("unknown instruction modifier " + assembly.modifiers.begin()->first);
  }
  return action;
}

}  // namespace

Action build(const std::string& text, u16 immediate) {
  const size_t gap = text.find("::");
  const Assembly first(text.substr(0, gap), immediate);
  if (gap == std::string::npos) return build_single(first);

  // Both halves of a dual-issue instruction read their sources before either writes.
  const Assembly second(text.substr(gap + 2), immediate);
  return [x = build_single(first), y = build_single(second),
          target = first.operands.at(0).index](Wave& wave) {
    const Register before = wave.v[target];
    x(wave);
    const Register after = wave.v[target];
    wave.v[target] = before;
    y(wave);
    wave.v[target] = after;
  };
}

}  // namespace gpu
