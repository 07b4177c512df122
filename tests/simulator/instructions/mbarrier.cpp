#include <utility>

#include "tests/simulator/instructions/addressing.h"

namespace moiety::simulator {
namespace {

// `change(the block's shared memory, the address, the lane's operand)`, for `[a]{, b}`.
template <class Change>
Action for_each_lane(Statement& s, Space space, Change change) {
  const Address address = s.address();
  const Value operand = s.has_operand() ? s.value() : s.constant(1);
  return [=](Warp& warp, Mask lanes) {
    for (const u32 lane : LanesOf{lanes}) {
      const u32 at = address_in(warp, address, lane);
      change(block_at(warp, space, at).shared, at, static_cast<u32>(warp[operand][lane]));
    }
  };
}

// The state that it returns is the phase.
Action arrive(Statement& s, Space space) {
  const bool expects_bytes = s.take("expect_tx");
  const Value state = s.result();
  const Address address = s.address();
  const Value operand = expects_bytes || s.has_operand() ? s.value() : s.constant(1);
  return [=](Warp& warp, Mask lanes) {
    warp.leave_loads_in_flight();
    const Clocks known = warp.release();
    for (const u32 lane : LanesOf{lanes}) {
      const u32 at = address_in(warp, address, lane), amount = warp[operand][lane];
      Block& block = block_at(warp, space, at);
      Mbarrier& barrier = block.shared.mbarrier(at);
      warp.at(state, lane) = barrier.phase();
      if (block.is_paired_with(warp.block)) barrier.publish(known);
      if (expects_bytes) barrier.expect_bytes(amount);
      barrier.arrive(expects_bytes ? 1 : amount);
    }
  };
}

// try_wait may suspend a thread for any time, and here it does until the phase is complete.
Action wait(Statement& s, bool suspends) {
  s.ignore({"parity"});
  const Value result = s.result();
  const Address address = s.address();
  const Value parity = s.value();
  if (suspends && s.has_operand()) s.value();
  return [=](Warp& warp, Mask lanes) {
    Mask passing = 0;
    const Mbarrier* barrier = nullptr;
    std::optional<u32> last;
    for (const u32 lane : LanesOf{lanes}) {
      const u32 at = address_in(warp, address, lane);
      const bool is_new = std::exchange(last, at) != at;
      if (is_new || barrier == nullptr) barrier = &block_at(warp, Space::own_shared, at).shared.mbarrier(at);
      if (barrier->has_completed(warp[parity][lane])) {
        passing |= 1U << lane;
        if (is_new) warp.clocks.join(barrier->published());
      } else if (suspends) {
        return warp.stall(barrier);
      }
    }
    warp.compute(result, lanes, [&](u32 lane) { return has_lane(passing, lane); });
    if (passing != lanes) warp.poll(passing);
  };
}

}  // namespace

Action decode_mbarrier(Statement& s) {
  if (s.name() != "mbarrier") return {};
  s.expect({"b64"});
  s.take_any({"release", "relaxed", "acquire"});
  s.take_any({"cta", "cluster"});
  const Space space = take_space(s);
  if (s.take("arrive")) return arrive(s, space);
  if (s.take("try_wait")) return wait(s, true);
  if (s.take("test_wait")) return wait(s, false);
  if (s.take("init"))
    return for_each_lane(s, space,
                         [](SharedMemory& shared, u32 at, u32 count) { shared.make_mbarrier(at, count); });
  if (s.take("inval"))
    return for_each_lane(s, space, [](SharedMemory& shared, u32 at, u32) { shared.end_mbarrier(at); });
  s.expect({"expect_tx"});
  return for_each_lane(
      s, space, [](SharedMemory& shared, u32 at, u32 bytes) { shared.mbarrier(at).expect_bytes(bytes); });
}

}  // namespace moiety::simulator
