// Reading and writing an instruction's operands, as numbers of a given type.
#pragma once

#include "isa/assembly.h"

namespace gpu {

// Returns the bits of an operand that is the same in every lane. A constant's depend on T.
template <class T>
Bits<T> uniform_bits(const Wave& wave, const Operand& operand) {
  using enum Operand::Kind;
  constexpr bool wide = width<T> == 64;
  if (operand.kind == scalar) [[likely]] {
    if (operand.index == kNull) return 0;
    return wave.s[operand.index] | (wide ? u64{wave.s[operand.index + 1]} << 32 : 0);
  }
  if (operand.kind == real) {
    const double value = from_bits<double>(operand.bits);
    if (std::is_same_v<T, Half> || std::is_same_v<T, HalfPair>) return to_bits<Half>(value);
    if (std::is_same_v<T, BfloatPair>) return to_bfloat(value);
    return wide ? operand.bits : to_bits<float>(value);
  }
  if (operand.kind == scc) return wave.scc;
  if (operand.kind == aperture) return wide ? operand.bits : operand.bits >> 32;
  // A literal has 32 bits. For a double, those are the upper ones.
  const bool upper = std::is_same_v<T, double> && operand.kind == literal && !(operand.bits >> 32);
  return upper ? operand.bits << 32 : operand.bits;
}

template <class T = u32>
T read_scalar(const Wave& wave, const Operand& operand) {
  return from_bits<T>(uniform_bits<T>(wave, operand));
}

template <class T>
void write_scalar(Wave& wave, const Operand& operand, T value) {
  if (operand.index == kNull) return;
  wave.s[operand.index] = to_bits(value);
  if constexpr (width<T> == 64) wave.s[operand.index + 1] = to_bits(value) >> 32;
}

template <class T>
[[gnu::noinline]] Lanes<T> read_any(const Wave& wave, const Operand& operand) {
  using B = Bits<T>;
  constexpr B sign = B{1} << (width<T> - 1);
  const int shift = width<T> == 16 && operand.high ? 16 : 0;
  const B kept = operand.absolute ? ~sign : ~B{0}, flipped = operand.negate ? sign : 0;
  const auto convert = [=](B bits) { return from_bits<T>((bits >> shift & kept) ^ flipped); };
  if constexpr (std::is_same_v<T, MaskBit>) {
    const u32 mask = read_scalar(wave, operand);
    return std::bit_cast<Lanes<T>>(each_lane([=](int lane) { return mask >> lane & 1; }));
  } else if (operand.is_vector()) {
    const Register* source = &wave.v[operand.index];
    return each_lane([=](int lane) {
      return convert(source[0][lane] | (width<T> == 64 ? u64{source[1][lane]} << 32 : 0));
    });
  } else {
    const T value = convert(uniform_bits<T>(wave, operand));
    return each_lane([=](int) { return value; });
  }
}

// Whether a T fills one register, bit for bit. Most operands do, and take a short cut.
template <class T>
constexpr bool fills_register = width<T> == 32 && !std::is_same_v<T, MaskBit>;

// Returns an operand's value in every lane, with its modifiers applied.
template <class T>
[[gnu::always_inline]] inline Lanes<T> read(const Wave& wave, const Operand& operand) {
  if constexpr (fills_register<T>) {
    if (operand.is_vector() && !operand.negate && !operand.absolute) {
      return std::bit_cast<Lanes<T>>(wave.v[operand.index]);
    }
  }
  return read_any<T>(wave, operand);
}

inline void blend(Register& target, const Register& values, u32 mask) {
  if (mask == kAllLanes) {
    target = values;
  } else {
    target = each_lane([&](int lane) { return mask >> lane & 1 ? values[lane] : target[lane]; });
  }
}

template <class T>
[[gnu::noinline]] void write_any(Wave& wave, const Operand& operand, const Lanes<T>& values) {
  Register* target = &wave.v[operand.index];
  const int shift = width<T> == 16 && operand.high ? 16 : 0;
  const u32 kept = width<T> == 16 ? ~(0xffffU << shift) : 0;
  const auto lower = [&](int lane) -> u32 {
    return (target[0][lane] & kept) | to_bits(values[lane]) << shift;
  };
  blend(target[0], each_lane(lower), wave.exec());
  if constexpr (width<T> == 64) {
    const auto upper = [&](int lane) -> u32 { return to_bits(values[lane]) >> 32; };
    blend(target[1], each_lane(upper), wave.exec());
  }
}

// Stores `values` in the active lanes. A 16-bit result leaves the register's other half alone.
template <class T>
[[gnu::always_inline]] inline void write(Wave& wave, const Operand& operand,
                                         const Lanes<T>& values) {
  if constexpr (std::is_same_v<T, Half>) {
    if (wave.saturates_halves) {
      const auto finite = [&](int lane) -> Half {
        const float value = values[lane];
        return std::isinf(value) ? value : std::clamp(value, -65504.F, 65504.F);
      };
      return write_any(wave, operand, each_lane(finite));
    }
  } else if constexpr (fills_register<T>) {
    if (wave.exec() == kAllLanes) {
      wave.v[operand.index] = std::bit_cast<Register>(values);
      return;
    }
  }
  write_any(wave, operand, values);
}

}  // namespace gpu
