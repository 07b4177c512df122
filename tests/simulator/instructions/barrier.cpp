// How warps wait for their block, their cluster and the kernel before; and fences.
#include "tests/simulator/instructions/decoders.h"

namespace moiety::simulator {
namespace {

// `a{, b}`: which of the block's barriers, and for how many threads.
class BlockBarrier {
 public:
  explicit BlockBarrier(Statement& s, size_t later_operands = 0) : number_(s.value()) {
    if (s.operands_left() > later_operands) threads_ = s.value();
  }

  // Returns the phase.
  u32 arrive(Warp& warp, Mask lanes, Mask ayes = 0) const {
    Barrier& barrier = of(warp, lanes);
    const u32 phase = barrier.phase();
    barrier.publish(warp.release());
    barrier.arrive(std::popcount(lanes), std::popcount(ayes));
    barrier.complete_at(warps(warp, lanes));
    return phase;
  }

  // Arrives the first time, and stalls the warp until all have. Then it returns the barrier.
  const Barrier* pass(Warp& warp, Mask lanes, Mask ayes = 0) const {
    const u32 phase = warp.barrier_phase ? *warp.barrier_phase : arrive(warp, lanes, ayes);
    Barrier& barrier = of(warp, lanes);
    if (barrier.phase() == phase) barrier.complete_at(warps(warp, lanes));
    if (barrier.phase() == phase) {
      warp.barrier_phase = phase;
      warp.stall();
      return nullptr;
    }
    warp.barrier_phase.reset();
    warp.clocks.join(barrier.published());
    return &barrier;
  }

 private:
  Barrier& of(Warp& warp, Mask lanes) const {
    const u64 number = warp.uniform(number_, lanes);
    require(number < warp.block.barriers.size(), "a block has 16 barriers");
    return warp.block.barriers[number];
  }

  u32 warps(const Warp& warp, Mask lanes) const {
    if (!threads_) return warp.block.live_warps;
    const u32 threads = warp.uniform(*threads_, lanes);
    require(threads != 0 && threads % kLanes == 0, "a barrier must count whole warps");
    return threads / kLanes;
  }

  Value number_;
  std::optional<Value> threads_;
};

Action count_votes(Statement& s) {
  const u32 mode = s.take_one({"popc", "or", "and"});
  s.expect({mode == 0 ? "u32" : "pred"});
  const Value result = s.result();
  const BlockBarrier barrier(s, 1);
  const Value vote = s.value();
  return [=](Warp& warp, Mask lanes) {
    const Barrier* const passed = barrier.pass(warp, lanes, lanes & warp.lanes_where(vote));
    if (passed == nullptr) return;
    const auto [threads, ayes] = passed->tally();
    const u32 outcome = std::array<u32, 3>{ayes, ayes != 0, ayes == threads}[mode];
    warp.compute(result, lanes, [&](u32) { return outcome; });
  };
}

Action in_block(Statement& s) {
  s.ignore({"cta"});
  if (s.take("red")) return count_votes(s);
  const BlockBarrier barrier(s);
  if (s.take("arrive")) return [=](Warp& warp, Mask lanes) { barrier.arrive(warp, lanes); };
  s.expect({"sync"});
  return [=](Warp& warp, Mask lanes) { barrier.pass(warp, lanes); };
}

void arrive_in_cluster(Warp& warp, Mask lanes) {
  require(!warp.cluster_phase, "a warp arrives at the cluster's barrier twice without waiting");
  Cluster& cluster = warp.block.cluster;
  warp.cluster_phase = cluster.barrier.phase();
  warp.block.cluster_clocks().join(warp.release());
  cluster.barrier.arrive(std::popcount(lanes));
  cluster.barrier.complete_at(cluster.live_warps());
}

void wait_for_cluster(Warp& warp, Mask /*lanes*/) {
  require(warp.cluster_phase.has_value(), "a warp waits at the cluster's barrier without arriving");
  Cluster& cluster = warp.block.cluster;
  if (cluster.barrier.phase() == warp.cluster_phase) cluster.barrier.complete_at(cluster.live_warps());
  if (cluster.barrier.phase() == warp.cluster_phase) return warp.stall();
  warp.cluster_phase.reset();
  warp.clocks.join(warp.block.cluster_clocks());
}

Action barrier(Statement& s) {
  s.ignore({"aligned"});
  s.needs_whole_warp();
  if (!s.take("cluster")) return in_block(s);
  s.take_any({"release", "relaxed", "acquire"});
  return s.take_one({"arrive", "wait"}) == 0 ? arrive_in_cluster : wait_for_cluster;
}

// It covers only the accesses of its own block.
void fence_shared_proxy(Warp& warp) {
  warp.loads.clear();
  const u32 first = warp.seat - warp.index;
  std::copy_n(&warp.release().seen[first], kMostWarps, &warp.clocks.fenced[first]);
}

// Memory is always in order here, so only the proxy fences have work to do.
Action fence(Statement& s) {
  if (!s.take("proxy")) {
    s.ignore({"sc", "acq_rel", "acquire", "release", "mbarrier_init"});
    s.take_one({"cta", "cluster", "gpu", "sys", "gl"});
    return no_effect();
  }
  s.expect({"async"});
  const bool for_shared = !s.take("global"), for_global = !s.take_any({"shared::cta", "shared::cluster"});
  return [=](Warp& warp, Mask) {
    Grid& grid = warp.block.grid;
    if (for_shared) fence_shared_proxy(warp);
    if (for_global) grid.fence_times[warp.block.index] = ++grid.environment.global_fences;
  };
}

Action dependent_launch(Statement& s) {
  if (s.take("launch_dependents")) return [](Warp& warp, Mask) { warp.block.allow_next_kernel(); };
  s.expect({"wait"});
  return [](Warp& warp, Mask) {
    if (!warp.block.grid.previous_has_ended()) warp.stall();
  };
}

Action set_registers(Statement& s) {
  s.expect({"sync", "aligned", "u32"});
  s.take_one({"inc", "dec"});
  s.needs_whole_warp();
  const u64 count = s.number();
  require(count >= 24 && count <= 256 && count % 8 == 0, "registers come in eights, from 24 to 256");
  return no_effect();
}

}  // namespace

Action decode_barrier(Statement& s) {
  if (s.is_any({"bar", "barrier"})) return barrier(s);
  if (s.is_any({"fence", "membar"})) return fence(s);
  if (s.name() == "griddepcontrol") return dependent_launch(s);
  if (s.name() == "setmaxnreg") return set_registers(s);
  if (s.name() == "trap") return [](Warp&, Mask) { fault("the kernel traps"); };
  if (s.name() != "nanosleep") return {};
  s.expect({"u32"});
  s.value();
  return no_effect();
}

}  // namespace moiety::simulator
