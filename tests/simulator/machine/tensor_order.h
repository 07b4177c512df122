// Whether one use of tensor memory is sure to follow another, by the ISA's rules for tcgen05.
#pragma once

#include "tests/simulator/machine/clocks.h"

namespace moiety::simulator {

struct TensorUse {
  enum class Kind : u8 { load, store, copy, product, dealloc };

  Kind kind;
  Stamp stamp;
  u64 chain = 0;  // a product's sums and shape

  const char* name() const;
};

// What Triton's kernels leave to the card: every tcgen05.fence, that a copy follows the MMAs before it, and
// that a load ends before TMA overwrites it.
enum class Rules : u8 { isa, tritons };

// One warp's side.
class TensorOrder {
 public:
  TensorOrder(Clocks& clocks, u32 seat, Rules rules) : clocks_(clocks), seat_(seat), rules_(rules) {}

  TensorUse start(TensorUse::Kind kind, u64 chain = 0);
  // For all that it has started.
  void reach(Milestone milestone) { clocks_.reached[milestone][seat_] = followed_[milestone][seat_] = time_; }
  void fence_before_sync() { clocks_.offered.join(followed_); }
  void fence_after_sync() { followed_.join(clocks_.offered); }
  // What a commit adds to the warp's clocks, for those who wait for it.
  void add_commit(Clocks& known) const;

  void require_after(const TensorUse& earlier, const TensorUse& now, u32 column) const;

 private:
  bool are_pipelined(const TensorUse& earlier, const TensorUse& now) const;

  Clocks& clocks_;
  u32 seat_, time_ = 0;
  Rules rules_;
  Milestones followed_;  // by its next instruction
};

}  // namespace moiety::simulator
