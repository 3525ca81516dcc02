// Makes instructions out of plain functions. A function's types say how its operands are read.
#pragma once

#include "isa/instructions.h"

namespace gpu {

// Returns the destination and N sources. An instruction such as v_fmac names one source too few:
// its destination is also its last source.
template <size_t N>
std::array<Operand, N + 1> operands_of(Assembly& assembly) {
  auto& named = assembly.operands;
  if (named.size() != N && named.size() != N + 1) throw Fault("unknown instruction operands");
  // op_sel chooses the upper halves of 16-bit operands: the sources', then the destination's.
  if (const auto halves = assembly.take_list("op_sel")) {
    for (size_t place = 1; place < std::min(halves->size(), named.size()); place++) {
      named[place].high |= (*halves)[place - 1];
    }
    named[0].high |= halves->back();
  }
  std::array<Operand, N + 1> operands;
  for (size_t place = 0; place <= N; place++) operands[place] = named[place % named.size()];
  return operands;
}

// Adds a float instruction's output modifiers: a factor, and a clamp to the range from 0 to 1.
template <class T>
Action with_output_modifiers(Assembly& assembly, Operand target, Action action) {
  const float factor = static_cast<float>(assembly.take("mul", 1)) / assembly.take("div", 1);
  const bool clamp = assembly.take("clamp");
  if (factor == 1 && !clamp) return action;
  return [=](Wave& wave) {
    action(wave);
    auto values = read<T>(wave, target);
    for (T& value : values) {
      value = value * factor;
      if (clamp) value = value > 0 ? std::min<double>(value, 1) : 0;
    }
    write(wave, target, values);
  };
}

// The two ways to run `Function`, which takes Sources and returns a Result.
template <class Function, class = decltype(&Function::operator())>
struct Arithmetic;

template <class Function, class Result, class... Sources>
struct Arithmetic<Function, Result (Function::*)(Sources...) const> {
  static constexpr size_t kSources = sizeof...(Sources);
  using Operands = std::array<Operand, kSources + 1>;

  [[gnu::always_inline]] static Lanes<Result> in_each_lane(Wave& wave, const Operands& operands) {
    const auto apply = [](const Lanes<Sources>&... sources) {
      return each_lane([&](int lane) { return Function{}(sources[lane]...); });
    };
    return [&]<size_t... N>(std::index_sequence<N...>) {
      return apply(read<Sources>(wave, operands[N + 1])...);
    }(std::make_index_sequence<kSources>());
  }

  static Result once(Wave& wave, const Operands& operands) {
    return [&]<size_t... N>(std::index_sequence<N...>) {
      return Function{}(read_scalar<Sources>(wave, operands[N + 1])...);
    }(std::make_index_sequence<kSources>());
  }

  static Action vector(Assembly& assembly) {
    const Operands operands = operands_of<kSources>(assembly);
    Action action = [=](Wave& wave) { write(wave, operands[0], in_each_lane(wave, operands)); };
    if constexpr (is_float<Result>) {
      return with_output_modifiers<Result>(assembly, operands[0], std::move(action));
    }
    return action;
  }

  static Action scalar(Assembly& assembly) {
    const Operands operands = operands_of<kSources>(assembly);
    return [=](Wave& wave) { write_scalar(wave, operands[0], once(wave, operands)); };
  }
};

// Adds v_NAME, which applies `Function` in every active lane.
template <class Function>
void vector(Table& table, const std::string& name, Function) {
  table["v_" + name] = Arithmetic<Function>::vector;
}

// Adds s_NAME, which leaves SCC alone.
template <class Function>
void scalar(Table& table, const std::string& name, Function) {
  table["s_" + name] = Arithmetic<Function>::scalar;
}

template <class Function>
void vector_and_scalar(Table& table, const std::string& name, Function function) {
  vector(table, name, function);
  scalar(table, name, function);
}

// Adds v_NAME, whose second operand is a scalar destination for a flag that no compiled code
// needs here. The flag is cleared.
template <class Function>
void vector_without_flag(Table& table, const std::string& name, Function) {
  table["v_" + name] = [](Assembly& assembly) -> Action {
    const Operand flag = assembly.operands.at(1);
    assembly.operands.erase(assembly.operands.begin() + 1);
    return [flag, action = Arithmetic<Function>::vector(assembly)](Wave& wave) {
      action(wave);
      write_scalar<u32>(wave, flag, 0);
    };
  };
}

// The minimum and maximum ignore a NaN, as the GPU's do.
template <class T>
T smaller(T a, T b) {
  return b < a || a != a ? b : a;
}
template <class T>
T larger(T a, T b) {
  return b > a || a != a ? b : a;
}

// Adds the vector instructions that choose among numbers of type T.
template <class T>
void add_choices(Table& table, const std::string& type) {
  vector(table, "min" + type, [](T a, T b) { return smaller(a, b); });
  vector(table, "max" + type, [](T a, T b) { return larger(a, b); });
  vector(table, "min3" + type, [](T a, T b, T c) { return smaller(smaller(a, b), c); });
  vector(table, "max3" + type, [](T a, T b, T c) { return larger(larger(a, b), c); });
  vector(table, "minmax" + type, [](T a, T b, T c) { return larger(smaller(a, b), c); });
  vector(table, "maxmin" + type, [](T a, T b, T c) { return smaller(larger(a, b), c); });
  vector(table, "med3" + type, [](T a, T b, T c) {
    if (a != a || b != b || c != c) return smaller(smaller(a, b), c);
    return larger(smaller(a, b), smaller(larger(a, b), c));
  });
}

}  // namespace gpu
