// The vector unit's integer and bit instructions.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

i32 signed24(u32 a) { return static_cast<i32>(a << 8) >> 8; }
u32 unsigned24(u32 a) { return a & 0xffffff; }

// Each byte of `selectors` picks a byte of `bytes`, the sign of one, 0x00 or 0xff.
u32 permute_bytes(u32 upper, u32 lower, u32 selectors) {
  u32 result = 0;
#pragma clang loop unroll(full)
  for (int place = 0; place < 32; place += 8) {
    const u32 selector = selectors >> place & 255;
    const u32 byte = (selector & 4 ? upper : lower) >> 8 * (selector & 3) & 255;
    const u32 sign = (selector & 2 ? upper : lower) >> (selector & 1 ? 31 : 15) & 1;
    const u32 constant = selector == 12 ? 0 : 255;
    result |= (selector < 8 ? byte : selector < 12 ? sign * 255 : constant) << place;
  }
  return result;
}

template <class T>
void add_for_type(Table& table, const std::string& type) {
  add_choices<T>(table, type);
  vector(table, "add_nc" + type, [](T a, T b) -> T { return u32(a) + b; });
  vector(table, "sub_nc" + type, [](T a, T b) -> T { return u32(a) - b; });
  vector(table, "subrev_nc" + type, [](T a, T b) -> T { return u32(b) - a; });
  vector(table, "mad" + type, [](T a, T b, T c) -> T { return u32(a) * b + c; });
  const std::string clamped = type + " clamp";
  vector(table, "add_nc" + clamped, [](T a, T b) { return __builtin_elementwise_add_sat(a, b); });
  vector(table, "sub_nc" + clamped, [](T a, T b) { return __builtin_elementwise_sub_sat(a, b); });
  vector(table, "subrev_nc" + clamped,
         [](T a, T b) { return __builtin_elementwise_sub_sat(b, a); });
}

template <class T>
void add_bitwise(Table& table, const std::string& bits) {
  using Signed = std::make_signed_t<T>;
  using Count = std::conditional_t<width<T> == 16, u16, u32>;
  vector(table, "lshlrev_b" + bits, [](Count n, T a) -> T { return a << n % width<T>; });
  vector(table, "lshrrev_b" + bits, [](Count n, T a) -> T { return a >> n % width<T>; });
  vector(table, "ashrrev_i" + bits, [](Count n, Signed a) -> T { return a >> n % width<T>; });
  if constexpr (width<T> < 64) {
    vector(table, "mov_b" + bits, [](T a) { return a; });
    vector(table, "not_b" + bits, [](T a) -> T { return ~a; });
    vector(table, "and_b" + bits, [](T a, T b) -> T { return a & b; });
    vector(table, "or_b" + bits, [](T a, T b) -> T { return a | b; });
    vector(table, "xor_b" + bits, [](T a, T b) -> T { return a ^ b; });
    vector(table, "mul_lo_u" + bits, [](T a, T b) -> T { return u32{a} * b; });
    table["v_cndmask_b" + bits] = [](Assembly& assembly) {
      if (assembly.operands.size() == 3) assembly.operands.push_back(Operand::scalar(kVcc));
      const auto choose = [](T a, T b, MaskBit mask) { return mask.set ? b : a; };
      return Arithmetic<std::remove_const_t<decltype(choose)>>::vector(assembly);
    };
  }
}

// Adds v_NAME, which stores the low half of `Function`'s result, and the carries in a mask.
template <class Function>
void with_carry(Table& table, const std::string& name, Function) {
  table["v_" + name] = [](Assembly& assembly) -> Action {
    using Form = Arithmetic<Function>;
    const Operand carries = assembly.operands.at(1);
    assembly.operands.erase(assembly.operands.begin() + 1);
    return [carries, operands = operands_of<Form::kSources>(assembly)](Wave& wave) {
      const Lanes<u64> sums = Form::in_each_lane(wave, operands);
      write(wave, operands[0], each_lane([&](int lane) -> u32 { return sums[lane]; }));
      const u32 carried = mask_of([&](int lane) { return sums[lane] >> 32 != 0; });
      write_scalar(wave, carries, carried & wave.exec());
    };
  };
}

void add_carries(Table& table) {
  with_carry(table, "add_co_u32", [](u32 a, u32 b) { return u64{a} + b; });
  with_carry(table, "sub_co_u32", [](u32 a, u32 b) { return u64{a} - b; });
  with_carry(table, "subrev_co_u32", [](u32 a, u32 b) { return u64{b} - a; });
  with_carry(table, "add_co_ci_u32", [](u32 a, u32 b, MaskBit c) { return u64{a} + b + c.set; });
  with_carry(table, "sub_co_ci_u32", [](u32 a, u32 b, MaskBit c) { return u64{a} - b - c.set; });
  with_carry(table, "subrev_co_ci_u32", [](u32 a, u32 b, MaskBit c) { return u64{b} - a - c.set; });
}

void add_products(Table& table) {
  vector_and_scalar(table, "mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  vector_and_scalar(table, "mul_hi_i32", [](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; });
  vector(table, "mul_u32_u24", [](u32 a, u32 b) { return unsigned24(a) * unsigned24(b); });
  vector(table, "mul_i32_i24", [](u32 a, u32 b) { return u32(signed24(a)) * signed24(b); });
  vector(table, "mul_hi_u32_u24",
         [](u32 a, u32 b) -> u32 { return u64{unsigned24(a)} * unsigned24(b) >> 32; });
  vector(table, "mul_hi_i32_i24",
         [](u32 a, u32 b) -> i32 { return i64{signed24(a)} * signed24(b) >> 32; });
  vector(table, "mad_u32_u24",
         [](u32 a, u32 b, u32 c) { return unsigned24(a) * unsigned24(b) + c; });
  vector(table, "mad_i32_i24",
         [](u32 a, u32 b, u32 c) { return u32(signed24(a)) * signed24(b) + c; });
  vector(table, "mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; });
  vector(table, "mad_i32_i16", [](i16 a, i16 b, u32 c) { return a * b + c; });
  vector_without_flag(table, "mad_u64_u32", [](u32 a, u32 b, u64 c) { return u64{a} * b + c; });
  vector_without_flag(table, "mad_i64_i32", [](i32 a, i32 b, u64 c) { return i64{a} * b + c; });
}

void add_combinations(Table& table) {
  vector(table, "xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  vector(table, "add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  vector(table, "or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  vector(table, "xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  vector(table, "xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  vector(table, "and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  vector(table, "sad_u32", [](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; });
  vector(table, "lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << (n & 31) | c; });
  vector(table, "lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << (n & 31)) + c; });
  vector(table, "add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << (n & 31); });
}

void add_bit_fields(Table& table) {
  vector(table, "bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  vector(table, "bfe_u32", [](u32 a, u32 at, u32 n) { return bit_field(a, at & 31, n & 31); });
  vector(table, "bfe_i32", [](i32 a, u32 at, u32 n) { return bit_field(a, at & 31, n & 31); });
  vector(table, "bfm_b32", [](u32 n, u32 at) { return ((1U << (n & 31)) - 1) << (at & 31); });
  vector(table, "bfrev_b32", [](u32 a) { return __builtin_bitreverse32(a); });
  vector(table, "perm_b32", [](u32 a, u32 b, u32 picks) { return permute_bytes(a, b, picks); });
  vector(table, "alignbit_b32",
         [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> (n & 31); });
  vector(table, "alignbyte_b32",
         [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> 8 * (n & 3); });
  vector(table, "bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  vector(table, "ctz_i32_b32", [](u32 a) { return a ? std::countr_zero(a) : -1; });
  vector_and_scalar(table, "clz_i32_u32", [](u32 a) { return a ? std::countl_zero(a) : -1; });
  vector_and_scalar(table, "cls_i32", [](i32 a) {
    const u32 unlike_sign = a ^ a >> 31;
    return unlike_sign ? std::countl_zero(unlike_sign) : -1;
  });
}

}  // namespace

void add_integer_arithmetic(Table& table) {
  add_for_type<u16>(table, "_u16");
  add_for_type<i16>(table, "_i16");
  add_for_type<u32>(table, "_u32");
  add_for_type<i32>(table, "_i32");
  add_bitwise<u16>(table, "16");
  add_bitwise<u32>(table, "32");
  add_bitwise<u64>(table, "64");
  add_carries(table);
  add_products(table);
  add_combinations(table);
  add_bit_fields(table);
}

}  // namespace gpu
