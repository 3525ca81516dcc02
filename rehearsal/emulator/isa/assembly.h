// One line of LLVM's AMDGPU assembly, taken apart.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "isa/wave.h"

namespace gpu {

struct Operand {
  enum class Kind : u8 { vector, scalar, scc, integer, literal, real, aperture, off };

  Kind kind = Kind::off;
  bool high = false;  // A 16-bit operand lies in the upper half of its register.
  bool negate = false;
  bool absolute = false;
  int index = 0;  // The first register.
  u64 bits = 0;   // A constant. A real constant is kept as a double.

  static Operand vector(int index) { return {.kind = Kind::vector, .index = index}; }
  static Operand scalar(int index) { return {.kind = Kind::scalar, .index = index}; }
  bool is_vector() const { return kind == Kind::vector; }
};

struct Assembly {
  std::string name;  // Without the suffix that names the encoding, such as _e64.
  std::vector<Operand> operands;
  // The builder of an instruction takes the modifiers that it knows. Any other is a fault.
  std::map<std::string, std::vector<int>> modifiers;
  u16 immediate = 0;  // The encoding's low 16 bits, which LLVM often prints as symbols.

  Assembly(const std::string& text, u16 immediate);

  // Removes a modifier and returns its numbers.
  std::optional<std::vector<int>> take_list(const std::string& modifier);
  // Removes a modifier and returns its number, or 1 for a bare word such as glc.
  int take(const std::string& modifier, int absent = 0);
  // Removes a modifier such as op_sel:[1,0,1], and returns its list as a mask.
  int take_mask(const std::string& modifier, int absent = 0);
};

}  // namespace gpu
