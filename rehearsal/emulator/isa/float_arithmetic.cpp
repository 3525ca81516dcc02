// Floating-point instructions. RDNA 3.5 has the simple ones in its scalar unit too.
#include <numbers>

#include "isa/arithmetic.h"

namespace gpu {
namespace {

template <class T>
i32 exponent_of(T value) {
  int exponent = 0;
  if (std::isfinite(value)) std::frexp(value, &exponent);
  return exponent;
}

// T is the operands' type, and C the type in which they are computed.
template <class T, class C = T>
void add_for_type(Table& table, const std::string& type) {
  add_choices<T>(table, type);
  scalar(table, "min" + type, [](T a, T b) { return smaller(a, b); });
  scalar(table, "max" + type, [](T a, T b) { return larger(a, b); });
  vector_and_scalar(table, "add" + type, [](T a, T b) -> T { return a + b; });
  vector_and_scalar(table, "sub" + type, [](T a, T b) -> T { return a - b; });
  vector_and_scalar(table, "mul" + type, [](T a, T b) -> T { return a * b; });
  vector_and_scalar(table, "floor" + type, [](T a) -> T { return std::floor(C{a}); });
  vector_and_scalar(table, "ceil" + type, [](T a) -> T { return std::ceil(C{a}); });
  vector_and_scalar(table, "trunc" + type, [](T a) -> T { return std::trunc(C{a}); });
  vector_and_scalar(table, "rndne" + type, [](T a) -> T { return std::nearbyint(C{a}); });
  for (const char* name : {"fma", "fmac", "fmaak", "fmamk", "div_fmas"}) {
    vector_and_scalar(table, name + type,
                      [](T a, T b, T c) -> T { return std::fma(C{a}, C{b}, C{c}); });
  }
  vector(table, "subrev" + type, [](T a, T b) -> T { return b - a; });
  vector(table, "fract" + type, [](T a) -> T { return a - std::floor(C{a}); });
  vector(table, "rcp" + type, [](T a) -> T { return 1 / C{a}; });
  vector(table, "rsq" + type, [](T a) -> T { return 1 / std::sqrt(C{a}); });
  vector(table, "sqrt" + type, [](T a) -> T { return std::sqrt(C{a}); });
  vector(table, "exp" + type, [](T a) -> T { return std::exp2(C{a}); });
  vector(table, "log" + type, [](T a) -> T { return std::log2(C{a}); });
  vector(table, "sin" + type, [](T turns) -> T { return std::sin(2 * std::numbers::pi * turns); });
  vector(table, "cos" + type, [](T turns) -> T { return std::cos(2 * std::numbers::pi * turns); });
  vector(table, "frexp_mant" + type, [](T a) -> T { return std::ldexp(C{a}, -exponent_of<C>(a)); });

  // A division is a fixed sequence that ends in div_fixup, which gets both original operands.
  // Dividing those gives the same correctly rounded quotient, so the steps before need not scale.
  vector_without_flag(table, "div_scale" + type, [](T a, T, T) { return a; });
  vector(table, "div_fixup" + type, [](T, T below, T above) -> T { return above / below; });
}

}  // namespace

void add_float_arithmetic(Table& table) {
  add_for_type<Half, float>(table, "_f16");
  add_for_type<float>(table, "_f32");
  add_for_type<double>(table, "_f64");
  table["v_rcp_iflag_f32"] = table.at("v_rcp_f32");
  vector(table, "mul_dx9_zero_f32", [](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; });
  vector(table, "ldexp_f16", [](Half a, i16 n) -> Half { return std::ldexp(a.value, n); });
  vector(table, "ldexp_f32", [](float a, i32 n) { return std::ldexp(a, n); });
  vector(table, "ldexp_f64", [](double a, i32 n) { return std::ldexp(a, n); });
  vector(table, "frexp_exp_i32_f32", [](float a) { return exponent_of(a); });
  vector(table, "frexp_exp_i32_f64", [](double a) { return exponent_of(a); });
}

}  // namespace gpu
