// A kernel, decoded and ready to run.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tests/simulator/base/base.h"

namespace moiety::simulator {

class Warp;

// A register, or a row of Kernel::constants.
struct Value {
  u32 index = 0;
  bool is_constant = false, is_predicate = false;
};

// The registers that every kernel has. The first takes results that nobody wants.
enum Special : u8 { kSink, kThread, kLane, kWarp, kThreads, kBlock, kBlocks, kRank, kRanks, kSpecials };

// What an instruction does in the lanes that execute it.
using Action = std::function<void(Warp&, Mask)>;

struct Instruction {
  enum class Kind : u8 {
    plain,
    branch,
    exit,
    copy,          // of one register to another, which the assembler will drop
    asynchronous,  // it may name registers that an earlier one has yet to write
  };

  Action action;
  Kind kind = Kind::plain;
  bool guard_is_negated = false;
  std::optional<Value> guard;
  std::optional<Value> members;  // the lanes that must execute it together
  std::vector<u32> targets;      // of a branch; if it has a register, that chooses among them
  std::vector<u32> registers;    // all that its operands name, in their order
  u32 results = 0;               // how many of those it writes; they come first
  std::string opcode;
  u32 line = 0;
};

// Bytes of a state space that have a name.
struct Variable {
  u32 offset, bytes;
};

// A variable's shared address names its block too, so it is kept in a register.
struct SharedSymbol {
  u32 index, offset;
};

// The top byte of a generic address. Global addresses are the host's own.
enum class Window : u8 { global, shared, local, parameters, module };

constexpr u32 kWindowShift = 56;
constexpr u64 start_of(Window window) { return u64{static_cast<u8>(window)} << kWindowShift; }

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Lanes> constants;
  u32 registers = kSpecials;
  std::vector<Variable> parameters;
  std::vector<SharedSymbol> shared_symbols;
  std::vector<u8> module_bytes;  // the variables of the module, which may only be read
  u32 parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  u32 least_threads = 1, most_threads = 1024;
  std::optional<u32> cluster;  // if it is compiled for one size
  bool has_mbarriers = false;
};

}  // namespace moiety::simulator
