// The number formats that registers hold.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace gpu {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

// A float16 operand. Arithmetic is done in float, and is rounded when the result is stored.
struct Half {
  float value;
  Half() = default;
  Half(float value) : value(value) {}
  operator float() const { return value; }
};

// Two float16 or two bfloat16 numbers in one register.
struct HalfPair {
  u32 bits;
};
struct BfloatPair {
  u32 bits;
};

// A lane's own bit of a mask that lies in a scalar register.
struct MaskBit {
  u32 set;
};

template <class T>
constexpr bool is_float = std::is_floating_point_v<T> || std::is_same_v<T, Half>;

// The number of bits that a T takes in a register.
template <class T>
constexpr int width = std::is_same_v<T, Half> ? 16 : 8 * sizeof(T);

// The unsigned type that carries the bits of a T.
template <class T>
using Bits = std::conditional_t<width<T> == 64, u64, u32>;

template <class T>
T from_bits(Bits<T> bits) {
  if constexpr (std::is_same_v<T, Half>) {
    return static_cast<float>(std::bit_cast<_Float16>(static_cast<u16>(bits)));
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(bits);
  } else {
    return std::bit_cast<T>(bits);
  }
}

template <class T>
Bits<T> to_bits(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return std::bit_cast<u16>(static_cast<_Float16>(value.value));
  } else if constexpr (width<T> == 16) {
    return static_cast<u16>(value);
  } else {
    return std::bit_cast<Bits<T>>(value);
  }
}

inline float low(HalfPair pair) { return from_bits<Half>(pair.bits); }
inline float high(HalfPair pair) { return from_bits<Half>(pair.bits >> 16); }
inline float low(BfloatPair pair) { return from_bits<float>(pair.bits << 16); }
inline float high(BfloatPair pair) { return from_bits<float>(pair.bits & 0xffff0000); }

// Rounds to the nearest bfloat16, with ties to even.
inline u16 to_bfloat(float value) {
  const u32 bits = to_bits(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Converts to an integer as the GPU does: towards zero, within T's range, and NaN gives 0.
template <class T>
T saturate(double value) {
  using Limits = std::numeric_limits<T>;
  return std::isnan(value) ? 0 : std::clamp<double>(value, Limits::min(), Limits::max());
}

// Returns `count` bits of `value`, starting at `offset`. A signed T extends the field's sign.
template <class T>
T bit_field(T value, u32 offset, u32 count) {
  if (count == 0) return 0;
  const u32 unused = width<T> - std::min<u32>(count, width<T>);
  return static_cast<T>(static_cast<Bits<T>>(value >> offset) << unused) >> unused;
}

}  // namespace gpu
