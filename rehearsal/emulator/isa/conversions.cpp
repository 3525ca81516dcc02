// Instructions that convert between number formats.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

template <class To, class From>
constexpr auto convert = [](From value) -> To {
  if constexpr (is_float<From> && !is_float<To>) {
    return saturate<To>(value);
  } else {
    return value;
  }
};

template <int Byte>
constexpr auto byte_to_float = [](u32 a) -> float { return a >> 8 * Byte & 255; };

u32 half_towards_zero(float value) {
  const u32 nearest = to_bits<Half>(value);
  return std::fabs(from_bits<Half>(nearest).value) > std::fabs(value) ? nearest - 1 : nearest;
}

}  // namespace

void add_conversions(Table& table) {
  vector_and_scalar(table, "cvt_f32_i32", convert<float, i32>);
  vector_and_scalar(table, "cvt_f32_u32", convert<float, u32>);
  vector_and_scalar(table, "cvt_i32_f32", convert<i32, float>);
  vector_and_scalar(table, "cvt_u32_f32", convert<u32, float>);
  vector_and_scalar(table, "cvt_f16_f32", convert<Half, float>);
  vector_and_scalar(table, "cvt_f32_f16", convert<float, Half>);
  vector_and_scalar(table, "cvt_pk_rtz_f16_f32", [](float a, float b) {
    return half_towards_zero(a) | half_towards_zero(b) << 16;
  });
  scalar(table, "cvt_hi_f32_f16", [](HalfPair a) { return high(a); });
  vector(table, "cvt_f64_f32", convert<double, float>);
  vector(table, "cvt_f32_f64", convert<float, double>);
  vector(table, "cvt_f64_i32", convert<double, i32>);
  vector(table, "cvt_f64_u32", convert<double, u32>);
  vector(table, "cvt_i32_f64", convert<i32, double>);
  vector(table, "cvt_u32_f64", convert<u32, double>);
  vector(table, "cvt_f16_i16", convert<Half, i16>);
  vector(table, "cvt_f16_u16", convert<Half, u16>);
  vector(table, "cvt_i16_f16", convert<i16, Half>);
  vector(table, "cvt_u16_f16", convert<u16, Half>);
  vector(table, "cvt_i32_i16", convert<i32, i16>);
  vector(table, "cvt_u32_u16", convert<u32, u16>);
  vector(table, "cvt_f32_ubyte0", byte_to_float<0>);
  vector(table, "cvt_f32_ubyte1", byte_to_float<1>);
  vector(table, "cvt_f32_ubyte2", byte_to_float<2>);
  vector(table, "cvt_f32_ubyte3", byte_to_float<3>);
  vector(table, "cvt_floor_i32_f32", [](float a) { return saturate<i32>(std::floor(a)); });
  vector(table, "pack_b32_f16", [](Half a, Half b) { return to_bits(a) | to_bits(b) << 16; });
}

}  // namespace gpu
