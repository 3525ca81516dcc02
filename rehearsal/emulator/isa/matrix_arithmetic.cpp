// WMMA: a whole wave computes D = A * B + C, for matrices of 16 by 16.
//
// Lane n holds row n of A and column n of B, in eight registers each, and lanes 16 to 31 repeat
// them. Register r of C and D holds row 2r in the lower lanes, and row 2r + 1 in the upper ones.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

constexpr int kSide = 16, kRegisters = 8;

template <class Pair>
std::array<Lanes<float>, kSide> unpack(const Register* registers) {
  std::array<Lanes<float>, kSide> numbers;
  for (int n = 0; n < kRegisters; n++) {
    numbers[2 * n] = each_lane([&](int lane) { return low(Pair{registers[n][lane]}); });
    numbers[2 * n + 1] = each_lane([&](int lane) { return high(Pair{registers[n][lane]}); });
  }
  return numbers;
}

template <class Pair>
Action multiply_add(Assembly& assembly) {
  return [operands = operands_of<3>(assembly)](Wave& wave) {
    using Row = float __attribute__((vector_size(kSide * sizeof(float)), aligned(32)));
    const auto a = unpack<Pair>(&wave.v[operands[1].index]);
    const auto b = unpack<Pair>(&wave.v[operands[2].index]);
    std::array<Lanes<float>, kRegisters> sums;
    for (int n = 0; n < kRegisters; n++) {
      Operand c = operands[3];
      if (c.is_vector()) c.index += n;
      sums[n] = read<float>(wave, c);
    }
    for (int k = 0; k < kSide; k++) {
      for (int row = 0; row < kSide; row++) {
        const int first_lane = row % 2 * kSide;
        reinterpret_cast<Row&>(sums[row / 2][first_lane]) +=
            a[k][first_lane + row] * reinterpret_cast<const Row&>(b[k][first_lane]);
      }
    }
    for (int n = 0; n < kRegisters; n++) {
      wave.v[operands[0].index + n] = std::bit_cast<Register>(sums[n]);
    }
  };
}

}  // namespace

void add_matrix_arithmetic(Table& table) {
  table["v_wmma_f32_16x16x16_f16"] = multiply_add<HalfPair>;
  table["v_wmma_f32_16x16x16_bf16"] = multiply_add<BfloatPair>;
}

}  // namespace gpu
