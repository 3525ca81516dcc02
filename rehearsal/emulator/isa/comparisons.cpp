// Comparisons. A vector comparison gives a mask of lanes, and a scalar one sets SCC.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

// A relation is the set of the outcomes for which it holds.
constexpr u32 kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8;
const std::map<std::string, u32> kRelations = {
    {"lt", kLess},
    {"eq", kEqual},
    {"gt", kGreater},
    {"le", kLess | kEqual},
    {"ge", kGreater | kEqual},
    {"lg", kLess | kGreater},
    {"ne", kLess | kGreater},
    {"u", kUnordered},
    {"o", ~kUnordered},
    {"nlt", ~kLess},
    {"neq", ~kEqual},
    {"ngt", ~kGreater},
    {"nle", kGreater | kUnordered},
    {"nge", kLess | kUnordered},
    {"nlg", kEqual | kUnordered},
};

template <class T>
u32 outcome(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// Returns the bit that stands for a number's class in the mask of v_cmp_class. From bit 0 they are:
// signalling NaN, quiet NaN, then the classes from -infinity up to +infinity.
template <class T>
u32 class_of(T value) {
  constexpr int fraction_bits = width<T> == 16 ? 10 : width<T> == 32 ? 23 : 52;
  const u64 bits = to_bits(value), largest = (1ULL << (width<T> - 1 - fraction_bits)) - 1;
  const u64 fraction = bits & ((1ULL << fraction_bits) - 1);
  const u64 exponent = bits >> fraction_bits & largest;
  if (exponent == largest && fraction) return 1 << (fraction >> (fraction_bits - 1));
  const int size = exponent == largest ? 3 : exponent ? 2 : fraction ? 1 : 0;
  return 1 << (bits >> (width<T> - 1) ? 5 - size : 6 + size);
}

// Adds v_cmp_NAME, and v_cmpx_NAME, whose result goes to EXEC.
template <class A, class B, class Predicate>
void add_vector(Table& table, const std::string& name, Predicate predicate) {
  const auto builder = [=](Assembly& assembly) -> Action {
    auto& named = assembly.operands;
    if (named.size() == 2) named.insert(named.begin(), Operand::scalar(kExec));
    const int halves = assembly.take_mask("op_sel");
    named.at(1).high |= halves & 1;
    named.at(2).high |= halves >> 1 & 1;
    return [=, operands = operands_of<2>(assembly)](Wave& wave) {
      const Lanes<A> a = read<A>(wave, operands[1]);
      const Lanes<B> b = read<B>(wave, operands[2]);
      const u32 mask = mask_of([&](int lane) { return predicate(a[lane], b[lane]); });
      write_scalar(wave, operands[0], mask & wave.exec());
    };
  };
  table["v_cmp_" + name] = table["v_cmpx_" + name] = builder;
}

template <class A, class B, class Predicate>
Builder scalar_comparison(Predicate predicate) {
  return [=](Assembly& assembly) -> Action {
    return [=, a = assembly.operands.at(0), b = assembly.operands.at(1)](Wave& wave) {
      wave.scc = predicate(read_scalar<A>(wave, a), read_scalar<B>(wave, b));
    };
  };
}

template <class T>
void add_for_type(Table& table, const std::string& type) {
  for (const auto& [relation, outcomes] : kRelations) {
    const std::string name = relation + type;
    const auto holds = [outcomes](T a, T b) { return (outcome(a, b) & outcomes) != 0; };
    add_vector<T, T>(table, name, holds);
    table["s_cmp_" + name] = scalar_comparison<T, T>(holds);
    if constexpr (std::is_same_v<T, i32>)
      table["s_cmpk_" + name] = scalar_comparison<T, i16>(holds);
    if constexpr (std::is_same_v<T, u32>)
      table["s_cmpk_" + name] = scalar_comparison<T, u16>(holds);
  }
  if constexpr (is_float<T>) {
    using Mask = std::conditional_t<width<T> == 16, u16, u32>;
    const auto is_among = [](T a, Mask classes) { return (class_of(a) & classes) != 0; };
    add_vector<T, Mask>(table, "class" + type, is_among);
  }
}

template <class T>
void add_bit_tests(Table& table, const std::string& type) {
  for (const u32 wanted : {0, 1}) {
    const auto is_wanted = [=](T a, u32 place) { return (a >> place % width<T> & 1) == wanted; };
    table["s_bitcmp" + std::to_string(wanted) + type] = scalar_comparison<T, u32>(is_wanted);
  }
}

}  // namespace

void add_comparisons(Table& table) {
  add_for_type<Half>(table, "_f16");
  add_for_type<float>(table, "_f32");
  add_for_type<double>(table, "_f64");
  add_for_type<i16>(table, "_i16");
  add_for_type<i32>(table, "_i32");
  add_for_type<i64>(table, "_i64");
  add_for_type<u16>(table, "_u16");
  add_for_type<u32>(table, "_u32");
  add_for_type<u64>(table, "_u64");
  add_bit_tests<u32>(table, "_b32");
  add_bit_tests<u64>(table, "_b64");
}

}  // namespace gpu
