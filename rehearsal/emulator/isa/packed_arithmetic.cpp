// Instructions on registers that hold several small numbers: pairs, mixed precision, dot products.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

// Runs a 16-bit instruction twice, for the lower and for the upper half of the destination.
Builder packed(const Builder& single) {
  return [=](Assembly& assembly) -> Action {
    const int halves[] = {assembly.take_mask("op_sel"), assembly.take_mask("op_sel_hi", 7)};
    const int negated[] = {assembly.take_mask("neg_lo"), assembly.take_mask("neg_hi")};
    const Assembly whole = assembly;
    std::array<Action, 2> parts;
    for (const int upper : {0, 1}) {
      assembly = whole;
      auto& operands = assembly.operands;
      operands.at(0) = Operand::vector(kPacked);
      operands[0].high = upper;
      for (size_t source = 1; source < operands.size(); source++) {
        operands[source].high = halves[upper] >> (source - 1) & 1;
        operands[source].negate = negated[upper] >> (source - 1) & 1;
      }
      parts[upper] = single(assembly);
    }
    return [parts, target = whole.operands[0]](Wave& wave) {
      for (const Action& part : parts) part(wave);
      write(wave, target, wave.v[kPacked]);
    };
  };
}

// A fused multiply-add in which each source is a float or either half of a register.
template <class Result>
Builder mixed(bool upper_result) {
  return [=](Assembly& assembly) {
    const int upper = assembly.take_mask("op_sel"), is_half = assembly.take_mask("op_sel_hi");
    auto operands = operands_of<3>(assembly);
    operands[0].high = upper_result;
    for (int source = 0; source < 3; source++) operands[source + 1].high = upper >> source & 1;
    return with_output_modifiers<Result>(assembly, operands[0], [=](Wave& wave) {
      const auto source = [&](int n) {
        if (is_half >> n & 1) return std::bit_cast<Lanes<float>>(read<Half>(wave, operands[n + 1]));
        return read<float>(wave, operands[n + 1]);
      };
      const Lanes<float> a = source(0), b = source(1), c = source(2);
      write(wave, operands[0],
            each_lane([&](int lane) -> Result { return std::fma(a[lane], b[lane], c[lane]); }));
    });
  };
}

template <class Pair>
float dot(Pair a, Pair b, float sum) {
  return std::fma(high(a), high(b), std::fma(low(a), low(b), sum));
}

// The dot product of four bytes. neg_lo says which of the two sources are signed.
Action dot_of_bytes(Assembly& assembly) {
  const int is_signed = assembly.take_mask("neg_lo");
  return [=, operands = operands_of<3>(assembly)](Wave& wave) {
    const auto a = read<u32>(wave, operands[1]), b = read<u32>(wave, operands[2]);
    auto sums = read<u32>(wave, operands[3]);
    for (int place = 0; place < 32; place += 8) {
      const auto byte = [=](u32 bits, bool sign) -> u32 {
        return sign ? bit_field<i32>(bits, place, 8) : bit_field<u32>(bits, place, 8);
      };
      sums = each_lane([&](int lane) {
        return sums[lane] + byte(a[lane], is_signed & 1) * byte(b[lane], is_signed & 2);
      });
    }
    write(wave, operands[0], sums);
  };
}

}  // namespace

void add_packed_arithmetic(Table& table) {
  for (const std::string name : {"add_f16", "mul_f16", "fma_f16", "min_f16", "max_f16", "min_i16",
                                 "max_i16", "min_u16", "max_u16", "mad_i16", "mad_u16",
                                 "mul_lo_u16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"}) {
    table["v_pk_" + name] = packed(table.at("v_" + name));
  }
  for (const std::string type : {"_u16", "_i16", "_u16 clamp", "_i16 clamp"}) {
    table["v_pk_add" + type] = packed(table.at("v_add_nc" + type));
    table["v_pk_sub" + type] = packed(table.at("v_sub_nc" + type));
  }
  table["v_fma_mix_f32"] = mixed<float>(false);
  table["v_fma_mixlo_f16"] = mixed<Half>(false);
  table["v_fma_mixhi_f16"] = mixed<Half>(true);

  for (const std::string name : {"dot2", "dot2acc"}) {
    vector(table, name + "_f32_f16", [](HalfPair a, HalfPair b, float c) { return dot(a, b, c); });
    vector(table, name + "_f32_bf16",
           [](BfloatPair a, BfloatPair b, float c) { return dot(a, b, c); });
  }
  vector(table, "dot2_f16_f16",
         [](HalfPair a, HalfPair b, Half c) -> Half { return dot(a, b, c); });
  vector(table, "dot2_bf16_bf16", [](BfloatPair a, BfloatPair b, u16 c) {
    return to_bfloat(dot(a, b, low(BfloatPair{c})));
  });
  table["v_dot4_i32_iu8"] = table["v_dot4_u32_u8"] = dot_of_bytes;
}

}  // namespace gpu
