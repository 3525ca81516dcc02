// The table of the instructions that the emulator knows.
#pragma once

#include <functional>
#include <unordered_map>

#include "isa/operands.h"

namespace gpu {

// What one instruction, with its operands, does to a wave.
using Action = std::function<void(Wave&)>;
using Builder = std::function<Action(Assembly&)>;
using Table = std::unordered_map<std::string, Builder>;

// Returns the action of a line of assembly. Throws a Fault if anything in the line is unknown.
Action build(const std::string& text, u16 immediate);

// Each family of instructions has a file of its own.
void add_control_flow(Table& table);
void add_scalar_arithmetic(Table& table);
void add_float_arithmetic(Table& table);
void add_integer_arithmetic(Table& table);
void add_conversions(Table& table);
void add_comparisons(Table& table);
void add_packed_arithmetic(Table& table);
void add_matrix_arithmetic(Table& table);
void add_lane_exchanges(Table& table);
void add_memory_accesses(Table& table);

// Builds an instruction whose first source comes from other lanes (a DPP instruction).
Action build_with_dpp(Assembly& assembly, const Builder& builder);

}  // namespace gpu
