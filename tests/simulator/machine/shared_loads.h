// A warp's ordinary loads from shared memory that may still be in flight.
//
// An arrival on an mbarrier does not wait for them, and the assembler moves it ahead of any arithmetic. So
// TMA, which has a path of its own, can overwrite what they have yet to read. A load has surely ended only
// after a proxy fence, or once its value has gone into something that stays before the arrival: a store, a
// branch or a wgmma.
#pragma once

#include "tests/simulator/machine/shared_memory.h"
#include "tests/simulator/ptx/kernel.h"

namespace moiety::simulator {

class SharedLoads {
 public:
  bool any() const { return !addresses_.empty(); }
  // By the instruction that is running.
  void add(u32 address) { addresses_.push_back(address); }
  // Every instruction from the first load on, once it is done.
  void follow(const Instruction& instruction, bool in_all_lanes) {
    history_.push_back({&instruction, static_cast<u32>(addresses_.size()), in_all_lanes});
    if (history_.size() > kMostSteps) clear();
  }

  void clear() { addresses_.clear(), history_.clear(); }
  // Returns the addresses of those that may not have ended, and forgets all.
  Vectors take_unused(u32 kernel_registers);

 private:
  static constexpr size_t kMostSteps = 8192;  // far more than a stage takes; it bounds the memory

  struct Step {
    const Instruction* instruction;
    u32 addresses;  // so far
    bool in_all_lanes;
  };

  Vectors addresses_;
  std::vector<Step> history_;
};

}  // namespace moiety::simulator
