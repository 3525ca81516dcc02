// Branches, calls, barriers, and the instructions that matter only to a real pipeline.
#include "isa/instructions.h"

namespace gpu {
namespace {

template <class Condition>
Builder branch_if(Condition condition) {
  return [=](Assembly& assembly) -> Action {
    return [=, distance = 4 * static_cast<i16>(assembly.immediate)](Wave& wave) {
      if (condition(wave)) wave.pc += distance;
    };
  };
}

Builder enter(Wave::State state) {
  return [=](Assembly&) -> Action { return [=](Wave& wave) { wave.state = state; }; };
}

// Saves EXEC, and replaces it with `combine(source, EXEC)`.
template <class Combine>
Builder save_exec(Combine combine) {
  return [=](Assembly& assembly) -> Action {
    return [=, target = assembly.operands.at(0), source = assembly.operands.at(1)](Wave& wave) {
      const u32 before = wave.exec();
      wave.exec() = combine(read_scalar(wave, source), before);
      wave.scc = wave.exec() != 0;
      write_scalar(wave, target, before);
    };
  };
}

}  // namespace

void add_control_flow(Table& table) {
  // Every instruction finishes at once and there are no caches, so these have nothing to do.
  for (const char* name :
       {"s_nop", "v_nop", "s_clause", "s_delay_alu", "s_setprio", "s_set_inst_prefetch_distance",
        "s_waitcnt", "s_waitcnt_depctr", "s_waitcnt_vscnt", "s_waitcnt_vmcnt", "s_waitcnt_lgkmcnt",
        "s_sendmsg", "s_dcache_inv", "s_gl1_inv", "buffer_gl0_inv", "buffer_gl1_inv"}) {
    table[name] = [](Assembly& assembly) -> Action {
      assembly.modifiers.clear();
      return [](Wave&) {};
    };
  }
  for (const char* name : {"s_trap", "s_sethalt", "s_code_end", "v_illegal"}) {
    table[name] = [](Assembly&) -> Action {
      return [](Wave&) { throw Fault("the kernel trapped"); };
    };
  }
  table["s_endpgm"] = enter(Wave::State::ended);
  table["s_barrier"] = enter(Wave::State::at_barrier);
  table["s_sleep"] = enter(Wave::State::sleeping);

  // Triton sets this one bit of the mode in a kernel that converts to float8.
  table["s_setreg_imm32_b32"] = [](Assembly& assembly) -> Action {
    assembly.take("hwreg(HW_REG_MODE, 23, 1)");
    return [on = assembly.operands.at(0).bits & 1](Wave& wave) { wave.saturates_halves = on; };
  };

  table["s_branch"] = branch_if([](Wave&) { return true; });
  table["s_cbranch_scc0"] = branch_if([](Wave& wave) { return !wave.scc; });
  table["s_cbranch_scc1"] = branch_if([](Wave& wave) { return wave.scc; });
  table["s_cbranch_vccz"] = branch_if([](Wave& wave) { return wave.s[kVcc] == 0; });
  table["s_cbranch_vccnz"] = branch_if([](Wave& wave) { return wave.s[kVcc] != 0; });
  table["s_cbranch_execz"] = branch_if([](Wave& wave) { return wave.exec() == 0; });
  table["s_cbranch_execnz"] = branch_if([](Wave& wave) { return wave.exec() != 0; });

  table["s_getpc_b64"] = [](Assembly& assembly) -> Action {
    return [to = assembly.operands.at(0)](Wave& wave) { write_scalar(wave, to, wave.pc); };
  };
  table["s_setpc_b64"] = [](Assembly& assembly) -> Action {
    return [from = assembly.operands.at(0)](Wave& wave) { wave.pc = read_scalar<u64>(wave, from); };
  };
  table["s_swappc_b64"] = [](Assembly& assembly) -> Action {
    return [link = assembly.operands.at(0), callee = assembly.operands.at(1)](Wave& wave) {
      const u64 address = read_scalar<u64>(wave, callee);
      write_scalar(wave, link, wave.pc);
      wave.pc = address;
    };
  };

  table["s_and_saveexec_b32"] = save_exec([](u32 a, u32 exec) { return a & exec; });
  table["s_or_saveexec_b32"] = save_exec([](u32 a, u32 exec) { return a | exec; });
  table["s_xor_saveexec_b32"] = save_exec([](u32 a, u32 exec) { return a ^ exec; });
  table["s_and_not1_saveexec_b32"] = save_exec([](u32 a, u32 exec) { return a & ~exec; });
  table["s_or_not1_saveexec_b32"] = save_exec([](u32 a, u32 exec) { return a | ~exec; });
}

}  // namespace gpu
