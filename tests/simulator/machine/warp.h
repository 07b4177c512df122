// A warp's registers, and where each of its lanes is in the kernel.
#pragma once

#include "tests/simulator/machine/in_flight.h"
#include "tests/simulator/machine/shared_loads.h"
#include "tests/simulator/machine/tensor_order.h"

namespace moiety::simulator {

class Block;

class Warp {
 public:
  Warp(Block& parent, u32 number);
  ~Warp();
  Warp(const Warp&) = delete;
  Warp& operator=(const Warp&) = delete;

  // Until every lane has exited or must wait. Returns whether it got anywhere.
  bool run();
  bool has_exited() const { return paths_.empty(); }
  // A line for each place where lanes wait.
  std::string whereabouts() const;

  // ---- For instructions ----

  const Lanes& operator[](Value value) const {
    return (value.is_constant ? constants_ : registers_.data())[value.index];
  }

  u64& at(Value result, u32 lane) { return registers_[result.index][lane]; }
  void write(Value result, Mask lanes, const Lanes& values);

  // `of_lane` is called for all 32, which lets the host use its vectors.
  template <class OfLane>
  void compute(Value result, Mask lanes, OfLane of_lane) {
    Lanes values;
    for (u32 lane = 0; lane < kLanes; ++lane) values[lane] = of_lane(lane);
    write(result, lanes, values);
  }

  // Those in which the predicate holds.
  Mask lanes_where(Value predicate) const;
  // An operand that must be the same in all these lanes.
  u64 uniform(Value value, Mask lanes, u32 bits = 32) const;

  // The instruction has done nothing, and is to be tried again.
  void stall(const Mbarrier* on = nullptr) {
    outcome_ = Outcome::stalled;
    awaited_mbarrier_ = on;
  }

  // It has looked at what another may change. If it saw the same last time, it is spinning.
  void poll(u64 seen);

  Stamp now() const { return {clocks.seen[seat], seat}; }
  // What it knows so far, for a barrier to pass on. Its later writes are not part of that.
  Clocks release();
  void note_shared_load(u32 address);
  // Before it arrives on an mbarrier. TMA must then not overwrite what it may still be loading.
  void leave_loads_in_flight();

  Block& block;
  const u32 index, seat;
  Clocks clocks;
  TensorOrder tensor_order;
  Mask issuing_lanes = 0;        // of the tcgen05 products and copies that no commit covers
  std::vector<u8> local_memory;  // one lane's after another's
  SharedLoads loads;
  CommitGroups<Copy> copies;
  CommitGroups<BulkStore> stores;
  Products products;
  AwaitedRegisters awaited;
  std::optional<u32> barrier_phase, cluster_phase;  // in which it has arrived

 private:
  // Lanes that are at the same instruction.
  struct Path {
    u32 next;
    Mask lanes;
  };

  enum class Outcome : u8 { done, stalled, spinning };

  bool lacks_members(const Instruction& instruction, Mask lanes) const;
  void branch(size_t path, const Instruction& instruction, Mask lanes);
  void step(size_t path);
  void merge_paths();
  std::string place_of(u32 instruction) const;

  const Kernel& kernel_;
  const Lanes* constants_;
  std::vector<Lanes> registers_;
  std::vector<Path> paths_;  // the earliest in the kernel first
  Mask alive_;
  u64 steps_left_;
  Outcome outcome_ = Outcome::done;
  const Mbarrier* awaited_mbarrier_ = nullptr;
  std::optional<u64> last_poll_;
};

}  // namespace moiety::simulator
