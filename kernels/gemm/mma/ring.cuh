// The mma kernel's ring of stages. It does not drain between tiles.
#pragma once

#include "kernels/gemm/mma/load.cuh"

namespace moiety::mma {

// The block multiplies the current stage and refills the spare one, which it has just read. All threads make
// each call.
class Ring {
 public:
  static constexpr int kStageDepth = stage_depth(kSpec) * kTactic.row_bytes / kRowBytes;
  // By how many stages the loads lead the products.
  static constexpr int kLead = kTactic.stages - 1;

  // A short tile is padded with zeros, so that the loads are never more than one tile ahead.
  static MOIETY_DEVICE int stages_of(const GemmParams& p) {
    return greater(ceil_div(p.k, kStageDepth), int{kLead});
  }

  MOIETY_DEVICE Ring(const GemmParams& p, const Tile& tile) : loader_(p, tile) {
#pragma unroll 1
    for (int stage = 0; stage < kLead; ++stage) {
      loader_.start(stage * kShared.stage_bytes);
      loader_.finish(stage * kShared.stage_bytes);
    }
    Loader::wait<kLead - 1>();
  }

  // Called when kLead stages of a tile are left. After the last tile, the ring fills with zeros.
  MOIETY_DEVICE void turn_to(const GemmParams& p, const Tile& tile) { loader_ = Loader(p, tile); }

  MOIETY_DEVICE StageParts current() const {
    return {current_, current_ + kShared.tokens, current_ + kShared.scales};
  }

  MOIETY_DEVICE void refill(int part, int parts) { loader_.start(spare_, part, parts); }

  // Its one barrier says both that the next stage has landed and that the current one has been read.
  MOIETY_DEVICE void advance() {
    loader_.finish(spare_);
    Loader::wait<kLead - 1>();
    spare_ = current_;
    current_ = current_ + kShared.stage_bytes == kShared.bytes ? 0 : current_ + kShared.stage_bytes;
  }

  // Until its refill starts, the spare stage is free. A barrier must follow its use.
  template <class Contents>
  MOIETY_DEVICE Contents& borrow() const {
    static_assert(sizeof(Contents) <= kShared.stage_bytes);
    return *reinterpret_cast<Contents*>(shared_memory + spare_);
  }

  static MOIETY_DEVICE void drain() { Loader::wait<0>(); }

 private:
  Loader loader_;
  u32 current_ = 0, spare_ = kShared.bytes - kShared.stage_bytes;
};

}  // namespace moiety::mma
