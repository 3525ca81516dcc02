// The scalar unit's integer instructions, most of which set its condition code, SCC.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

template <class T>
struct Flagged {
  T value;
  bool scc;
};

// Adds s_NAME from a function that returns a Flagged result, or a plain one: then SCC says whether
// the result is not zero. With `reads_scc`, SCC is the function's last argument.
template <class Function>
void flagged(Table& table, const std::string& name, Function, bool reads_scc = false) {
  table["s_" + name] = [=](Assembly& assembly) -> Action {
    using Form = Arithmetic<Function>;
    if (reads_scc) assembly.operands.push_back({.kind = Operand::Kind::scc});
    return [operands = operands_of<Form::kSources>(assembly)](Wave& wave) {
      const auto result = Form::once(wave, operands);
      if constexpr (std::is_integral_v<decltype(result)>) {
        write_scalar(wave, operands[0], result);
        wave.scc = result != 0;
      } else {
        write_scalar(wave, operands[0], result.value);
        wave.scc = result.scc;
      }
    };
  };
}

Flagged<u32> with_carry(u64 sum) { return {static_cast<u32>(sum), sum >> 32 != 0}; }
Flagged<i32> with_overflow(i64 sum) {
  return {static_cast<i32>(sum), sum != static_cast<i32>(sum)};
}

template <class T>
void add_bitwise(Table& table, const std::string& type) {
  static constexpr u32 top = width<T> - 1;
  scalar(table, "mov" + type, [](T a) { return a; });
  scalar(table, "bfm" + type,
         [](u32 n, u32 at) { return ((T{1} << (n & top)) - 1) << (at & top); });
  scalar(table, "bitset0" + type, [](u32 at, T old) { return old & ~(T{1} << (at & top)); });
  scalar(table, "bitset1" + type, [](u32 at, T old) { return old | T{1} << (at & top); });
  scalar(table, "ctz_i32" + type, [](T a) { return a ? std::countr_zero(a) : -1; });
  flagged(table, "not" + type, [](T a) { return ~a; });
  flagged(table, "and" + type, [](T a, T b) { return a & b; });
  flagged(table, "or" + type, [](T a, T b) { return a | b; });
  flagged(table, "xor" + type, [](T a, T b) { return a ^ b; });
  flagged(table, "nand" + type, [](T a, T b) { return ~(a & b); });
  flagged(table, "nor" + type, [](T a, T b) { return ~(a | b); });
  flagged(table, "xnor" + type, [](T a, T b) { return ~(a ^ b); });
  flagged(table, "and_not1" + type, [](T a, T b) { return a & ~b; });
  flagged(table, "or_not1" + type, [](T a, T b) { return a | ~b; });
  flagged(table, "lshl" + type, [](T a, u32 n) { return a << (n & top); });
  flagged(table, "lshr" + type, [](T a, u32 n) { return a >> (n & top); });
  flagged(table, "bcnt1_i32" + type, [](T a) { return std::popcount(a); });
  const auto select = [](T a, T b, u32 scc) { return Flagged<T>{scc ? a : b, scc != 0}; };
  flagged(table, "cselect" + type, select, true);
}

template <class T>
void add_bit_field(Table& table, const std::string& name) {
  flagged(table, name, [](T a, u32 b) { return bit_field(a, b % width<T>, b >> 16 & 127); });
}

template <int Shift>
void add_shifted_sum(Table& table) {
  const std::string name = "lshl" + std::to_string(Shift) + "_add_u32";
  flagged(table, name, [](u32 a, u32 b) { return with_carry((u64{a} << Shift) + b); });
}

void add_sums(Table& table) {
  flagged(table, "add_u32", [](u32 a, u32 b) { return with_carry(u64{a} + b); });
  flagged(table, "sub_u32", [](u32 a, u32 b) { return with_carry(u64{a} - b); });
  flagged(table, "addc_u32", [](u32 a, u32 b, u32 c) { return with_carry(u64{a} + b + c); }, true);
  flagged(table, "subb_u32", [](u32 a, u32 b, u32 c) { return with_carry(u64{a} - b - c); }, true);
  flagged(table, "add_i32", [](i32 a, i32 b) { return with_overflow(i64{a} + b); });
  flagged(table, "sub_i32", [](i32 a, i32 b) { return with_overflow(i64{a} - b); });
  flagged(table, "addk_i32", [](i16 a, i32 old) { return with_overflow(i64{a} + old); });
  add_shifted_sum<1>(table);
  add_shifted_sum<2>(table);
  add_shifted_sum<3>(table);
  add_shifted_sum<4>(table);
}

}  // namespace

void add_scalar_arithmetic(Table& table) {
  add_bitwise<u32>(table, "_b32");
  add_bitwise<u64>(table, "_b64");
  add_bit_field<u32>(table, "bfe_u32");
  add_bit_field<i32>(table, "bfe_i32");
  add_bit_field<u64>(table, "bfe_u64");
  add_bit_field<i64>(table, "bfe_i64");
  add_sums(table);
  flagged(table, "ashr_i32", [](i32 a, u32 n) { return a >> (n & 31); });
  flagged(table, "ashr_i64", [](i64 a, u32 n) { return a >> (n & 63); });
  flagged(table, "abs_i32", [](i32 a) -> u32 { return std::abs(i64{a}); });
  flagged(table, "absdiff_i32", [](u32 a, u32 b) -> u32 { return std::abs(i64{i32(a - b)}); });
  flagged(table, "min_i32", [](i32 a, i32 b) { return Flagged<i32>{std::min(a, b), a < b}; });
  flagged(table, "min_u32", [](u32 a, u32 b) { return Flagged<u32>{std::min(a, b), a < b}; });
  flagged(table, "max_i32", [](i32 a, i32 b) { return Flagged<i32>{std::max(a, b), a >= b}; });
  flagged(table, "max_u32", [](u32 a, u32 b) { return Flagged<u32>{std::max(a, b), a >= b}; });
  scalar(table, "mul_i32", [](u32 a, u32 b) { return a * b; });
  scalar(table, "mulk_i32", [](i16 a, u32 old) { return a * old; });
  scalar(table, "movk_i32", [](i16 a) -> i32 { return a; });
  scalar(table, "sext_i32_i16", [](i16 a) -> i32 { return a; });
  scalar(table, "sext_i32_i8", [](u32 a) -> i32 { return static_cast<i8>(a); });
  scalar(table, "brev_b32", [](u32 a) { return __builtin_bitreverse32(a); });
  scalar(table, "clz_i32_u64", [](u64 a) { return a ? std::countl_zero(a) : -1; });
  scalar(table, "pack_ll_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  scalar(table, "pack_lh_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  scalar(table, "pack_hl_b32_b16", [](u32 a, u32 b) { return a >> 16 | b << 16; });
  scalar(table, "pack_hh_b32_b16", [](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
}

}  // namespace gpu
