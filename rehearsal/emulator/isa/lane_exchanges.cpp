// Instructions that move values between lanes, or between registers chosen at run time.
#include "isa/arithmetic.h"

namespace gpu {
namespace {

constexpr int kRow = 16;
constexpr int kNoLane = -1;

// Returns each lane's value of `values[sources[lane]]`, or 0 where that lane isn't `readable`.
Register gather(const Register& values, const Lanes<int>& sources, u32 readable) {
  return each_lane([&](int lane) {
    const int source = sources[lane] & 31;
    return sources[lane] != kNoLane && readable >> source & 1 ? values[source] : 0;
  });
}

u32 lanes_that_can_read(const Lanes<int>& sources, u32 readable) {
  return mask_of(
      [&](int lane) { return sources[lane] != kNoLane && readable >> (sources[lane] & 31) & 1; });
}

// Returns the lane that each lane of a DPP instruction reads from.
Lanes<int> dpp_sources(Assembly& assembly) {
  for (const char* name : {"dpp8", "quad_perm"}) {
    if (const auto order = assembly.take_list(name)) {
      const int size = order->size();
      return each_lane([&](int lane) { return lane / size * size + (*order)[lane % size]; });
    }
  }
  // Each of these gives the source's place in the row of 16 lanes, from the reader's place.
  static const std::map<std::string, int (*)(int, int)> within_row = {
      {"row_shl", [](int place, int n) { return place + n; }},
      {"row_shr", [](int place, int n) { return place - n; }},
      {"row_ror", [](int place, int n) { return (place - n) & 15; }},
      {"row_share", [](int, int n) { return n; }},
      {"row_xmask", [](int place, int n) { return place ^ n; }},
      {"row_mirror", [](int place, int) { return place ^ 15; }},
      {"row_half_mirror", [](int place, int) { return place ^ 7; }},
  };
  for (const auto& [name, source_of] : within_row) {
    if (const int n = assembly.take(name, -1); n >= 0) {
      return each_lane([&](int lane) {
        const int place = source_of(lane % kRow, n);
        return place >= 0 && place < kRow ? (lane & kRow) + place : kNoLane;
      });
    }
  }
  throw Fault("unknown instruction: a new kind of DPP");
}

// `other_row` is 0 to permute within each row, or 16 to read from the other one.
Builder permute_rows(int other_row) {
  return [=](Assembly& assembly) -> Action {
    const int flags = assembly.take_mask("op_sel");
    const bool read_inactive = flags & 1, write_zero = flags & 2;
    return [=, operands = operands_of<3>(assembly)](Wave& wave) {
      const u64 places = read_scalar(wave, operands[2]) | u64{read_scalar(wave, operands[3])} << 32;
      const auto sources = each_lane([&](int lane) -> int {
        return ((lane & kRow) ^ other_row) | (places >> lane % kRow * 4 & 15);
      });
      const u32 readable = read_inactive ? kAllLanes : wave.exec();
      const u32 written = write_zero ? kAllLanes : lanes_that_can_read(sources, readable);
      blend(wave.v[operands[0].index], gather(wave.v[operands[1].index], sources, readable),
            written & wave.exec());
    };
  };
}

Action swizzle(Assembly& assembly) {
  assembly.take("offset");
  const int pattern = assembly.immediate;
  if (pattern >= 0xc000) throw Fault("unknown instruction: a rotating or FFT swizzle");
  const auto sources = each_lane([=](int lane) {
    if (pattern >> 15) return (lane & ~3) | (pattern >> 2 * (lane & 3) & 3);
    return ((lane & pattern & 31) | (pattern >> 5 & 31)) ^ (pattern >> 10 & 31);
  });
  return [=, operands = operands_of<1>(assembly)](Wave& wave) {
    write(wave, operands[0], gather(wave.v[operands[1].index], sources, wave.exec()));
  };
}

// With `pull`, each lane names the lane that it reads. Otherwise it names the one that it writes.
Builder permute_by_address(bool pull) {
  return [=](Assembly& assembly) -> Action {
    return [=, offset = assembly.take("offset"), operands = operands_of<2>(assembly)](Wave& wave) {
      const Register &addresses = wave.v[operands[1].index], &values = wave.v[operands[2].index];
      const auto named =
          each_lane([&](int lane) -> int { return (addresses[lane] + offset) / 4 % 32; });
      Register result{};
      if (pull) {
        result = gather(values, named, wave.exec());
      } else {
        for_lanes(wave.exec(), [&](int lane) { result[named[lane]] = values[lane]; });
      }
      write(wave, operands[0], result);
    };
  };
}

// Makes a builder from a function that takes the wave, the destination and N sources.
template <size_t N, class Function>
Builder plain(Function function) {
  return [=](Assembly& assembly) -> Action {
    return [=, operands = operands_of<N>(assembly)](Wave& wave) {
      std::apply([&](auto... each) { function(wave, each...); }, operands);
    };
  };
}

// Returns the register that lies M0 after `operand`.
Operand relative(const Wave& wave, Operand operand) {
  const u64 index = u64{wave.s[kM0]} + operand.index;
  if (index >= (operand.is_vector() ? kPermuted : kVcc)) throw Fault("a register is out of bounds");
  operand.index = index;
  return operand;
}

template <class T>
void swap_registers(Wave& wave, Operand a, Operand b) {
  const Lanes<T> first = read<T>(wave, a);
  write(wave, a, read<T>(wave, b));
  write(wave, b, first);
}

}  // namespace

Action build_with_dpp(Assembly& assembly, const Builder& builder) {
  if (assembly.name.starts_with("v_cmpx")) throw Fault("unknown instruction: v_cmpx with DPP");
  const bool write_zero = assembly.take("bound_ctrl") || assembly.modifiers.contains("dpp8");
  const bool read_inactive = assembly.take("fi");
  const int rows = assembly.take("row_mask", 15), banks = assembly.take("bank_mask", 15);
  const u32 enabled =
      mask_of([=](int lane) { return rows >> lane / kRow & banks >> lane % kRow / 4 & 1; });
  const Lanes<int> sources = dpp_sources(assembly);
  const auto first = std::ranges::find_if(assembly.operands.begin() + 1, assembly.operands.end(),
                                          &Operand::is_vector);
  const int original = std::exchange(first->index, kPermuted);
  return [=, action = builder(assembly)](Wave& wave) {
    const u32 active = wave.exec(), readable = read_inactive ? kAllLanes : active;
    wave.v[kPermuted] = gather(wave.v[original], sources, readable);
    wave.exec() &= enabled & (write_zero ? kAllLanes : lanes_that_can_read(sources, readable));
    action(wave);
    wave.exec() = active;
  };
}

void add_lane_exchanges(Table& table) {
  table["v_permlane16_b32"] = permute_rows(0);
  table["v_permlanex16_b32"] = permute_rows(kRow);
  table["ds_swizzle_b32"] = swizzle;
  table["ds_bpermute_b32"] = permute_by_address(true);
  table["ds_permute_b32"] = permute_by_address(false);
  table["v_swap_b16"] = plain<1>(swap_registers<u16>);
  table["v_swap_b32"] = plain<1>(swap_registers<u32>);
  table["v_readfirstlane_b32"] = plain<1>([](Wave& wave, Operand to, Operand from) {
    write_scalar(wave, to, wave.v[from.index][std::countr_zero(wave.exec()) & 31]);
  });
  table["v_readlane_b32"] = plain<2>([](Wave& wave, Operand to, Operand from, Operand lane) {
    write_scalar(wave, to, wave.v[from.index][read_scalar(wave, lane) & 31]);
  });
  table["v_writelane_b32"] = plain<2>([](Wave& wave, Operand to, Operand from, Operand lane) {
    wave.v[to.index][read_scalar(wave, lane) & 31] = read_scalar(wave, from);
  });
  table["v_mbcnt_lo_u32_b32"] = plain<2>([](Wave& wave, Operand to, Operand mask, Operand start) {
    const auto bits = read<u32>(wave, mask), sums = read<u32>(wave, start);
    write(wave, to, each_lane([&](int lane) {
            return sums[lane] + std::popcount(bits[lane] & ((1U << lane) - 1));
          }));
  });
  vector(table, "mbcnt_hi_u32_b32", [](u32, u32 start) { return start; });
  table["v_movrels_b32"] = plain<1>([](Wave& wave, Operand to, Operand from) {
    if (wave.exec()) write(wave, to, read<u32>(wave, relative(wave, from)));
  });
  table["v_movreld_b32"] = plain<1>([](Wave& wave, Operand to, Operand from) {
    if (wave.exec()) write(wave, relative(wave, to), read<u32>(wave, from));
  });
  table["s_movrels_b32"] = plain<1>([](Wave& wave, Operand to, Operand from) {
    write_scalar(wave, to, read_scalar(wave, relative(wave, from)));
  });
  table["s_movreld_b32"] = plain<1>([](Wave& wave, Operand to, Operand from) {
    write_scalar(wave, relative(wave, to), read_scalar(wave, from));
  });
}

}  // namespace gpu
