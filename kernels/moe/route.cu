// Each token's best experts and their weights. A warp takes a token, and lane l its experts l, l + 32, ...
// Warps share nothing, so there is no block barrier. Latency is all that matters: one round trip to memory
// brings the logits and the bias, and a choice then costs two warp reductions over ranks held in registers.
#include "configuration.h"  // generated: kPerLane
#include "kernels/common/steps/route.h"
#include "kernels/device/reduce.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety {

constexpr int kCapacity = kPerLane * kWarpSize;
constexpr int kWarps = route_warps(kPerLane);
// Experts that a lane has in flight. The loops over more are not unrolled, which keeps the code short.
constexpr int kBatch = lesser(kPerLane, 16);
constexpr int kChoicesPerLane = kMaxTopK / kWarpSize;

// One warp's token.
struct Token {
  float logits[kCapacity];  // NaN past the last expert
  Rank ranks[kCapacity];    // with a bias, first the bias's bits
  Rank group_ranks[kCapacity];
};
static_assert(sizeof(Token) == route_warp_bytes(kPerLane));

MOIETY_DEVICE int own_expert(int index) { return index * kWarpSize + lane_index(); }

// Loading and converting are apart, so that no load waits for an earlier one whatever the dtypes.
class Batch {
 public:
  MOIETY_DEVICE Batch(DType type, const Vector& values, int first, int experts) : type_(type) {
    if (type == DType::fp32) {
      load<u32>(values, first, experts);
    } else if (type != DType::none) {
      load<u16>(values, first, experts);
    }
  }

  MOIETY_DEVICE float operator[](int i) const {
    const float wide = float_of(words_[i] << (type_ == DType::bf16 ? 16 : 0));
    const float half = fp16_to_float(static_cast<u16>(words_[i]));
    return type_ == DType::fp16 ? half : wide;
  }

 private:
  template <class Word>
  MOIETY_DEVICE void load(const Vector& values, int first, int experts) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      words_[i] =
          static_cast<const Word*>(values.data)[lesser(own_expert(first + i), experts - 1) * values.stride];
    }
  }

  DType type_;
  u32 words_[kBatch] = {};
};

// Returns the highest rank among this lane's logits.
MOIETY_DEVICE Rank load(const RouteParams& p, i64 row, Token& token) {
  const Vector row_logits{p.logits.address(p.logits_type, row, 0), p.logits.column_stride};
  Rank highest = kNoRank;
#pragma unroll 1
  for (int first = 0; first < kPerLane; first += kBatch) {
    const Batch logits(p.logits_type, row_logits, first, p.router.experts);
    const Batch biases(p.bias_type, p.bias, first, p.router.experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int expert = own_expert(first + i);
      const bool present = expert < p.router.experts;
      const Rank rank = present ? rank_of(logits[i]) : kNoRank;
      highest = greater(highest, rank);
      token.logits[expert] = present ? logits[i] : value_of(kNanRank);
      token.ranks[expert] = p.biased() ? bits_of(biases[i]) : rank;
    }
  }
  return highest;
}

MOIETY_DEVICE Softmax softmax_of(const Token& token, Rank own_highest) {
  Softmax softmax{value_of(max_of_lanes(own_highest))};
  float sum = 0;
#pragma unroll kBatch
  for (int i = 0; i < kPerLane; ++i) sum += softmax.term(token.logits[own_expert(i)]);
  softmax.inverse_sum = ptx::reciprocal(sum_of_lanes(sum));
  return softmax;
}

template <Score kScore>
MOIETY_DEVICE void rank_with_bias(const Router& router, const Softmax& softmax, Token& token) {
#pragma unroll kBatch
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = own_expert(i);
    // A fused multiply-add would round differently from the score that becomes the weight.
    const Rank rank =
        rank_of(__fadd_rn(score_of(kScore, softmax, token.logits[expert]), float_of(token.ranks[expert])));
    token.ranks[expert] = expert < router.experts ? rank : kNoRank;
  }
}

// The lanes form as many teams as there are groups, up to 32, and a team reads one group at a time.
MOIETY_DEVICE void exclude_groups(const Router& router, bool biased, Token& token) {
  const int team_bits = kWarpSize - __clz(lesser(router.groups, int{kWarpSize}) - 1);
  const int teams = 1 << team_bits;
  const int team = lane_index() & (teams - 1);
  const int member = lane_index() >> team_bits;
  const int members = kWarpSize >> team_bits;

  __syncwarp();
  for (int first = 0; first < router.groups; first += teams) {
    const int group = first + team;
    const int size = group < router.groups ? router.group_size : 0;
    BestTwo best;
#pragma unroll 4
    for (int i = member; i < size; i += members) best.add(token.ranks[group * size + i]);
    for (int distance = teams; distance < kWarpSize; distance *= 2) {
      const BestTwo other{__shfl_xor_sync(kAllLanes, best.first, distance),
                          __shfl_xor_sync(kAllLanes, best.second, distance)};
      best.add(other.first);
      best.add(other.second);
    }
    if (member == 0 && size > 0) token.group_ranks[group] = best.group_rank(biased);
  }
  __syncwarp();
  for (int group = team; group < router.groups; group += teams) {
    const Rank own = token.group_ranks[group];
    int ahead = 0;
#pragma unroll 4
    for (int other = 0; other < router.groups; ++other) {
      const Rank rank = token.group_ranks[other];
      ahead += rank > own || (rank == own && other < group) ? 1 : 0;
    }
    if (ahead < router.top_groups) continue;
#pragma unroll 1
    for (int i = member; i < router.group_size; i += members)
      token.ranks[group * router.group_size + i] = kNoRank;
  }
  __syncwarp();
}

struct Candidate {
  Rank rank;
  int index;
};

// The first of the highest of these ranks, by a tree, whose comparisons do not wait for each other.
template <int kFirst, int kCount>
MOIETY_DEVICE Candidate best_of(const Rank (&ranks)[kPerLane]) {
  if constexpr (kCount == 1) {
    return {ranks[kFirst], kFirst};
  } else {
    const Candidate low = best_of<kFirst, kCount / 2>(ranks);
    const Candidate high = best_of<kFirst + kCount / 2, kCount / 2>(ranks);
    return {greater(low.rank, high.rank), high.rank > low.rank ? high.index : low.index};
  }
}

// Lane l gets choices l and l + 32.
MOIETY_DEVICE void choose(int top_k, const Token& token, int (&ids)[kChoicesPerLane]) {
  Rank ranks[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) ranks[i] = token.ranks[own_expert(i)];
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    const Candidate own = best_of<0, kPerLane>(ranks);
    const bool is_best = own.rank == max_of_lanes(own.rank);
    const auto id = static_cast<int>(min_of_lanes(is_best ? own_expert(own.index) : int{kCapacity}));
    const int taken = id - lane_index();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) ranks[i] = taken == i * kWarpSize ? kNoRank : ranks[i];
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) ids[i] = choice == own_expert(i) ? id : ids[i];
  }
}

MOIETY_DEVICE void route(const RouteParams& p, i64 row, Token& token) {
  const Router& router = p.router;
  const Rank highest = load(p, row, token);
  const Softmax softmax = router.score == Score::softmax ? softmax_of(token, highest) : Softmax{};
  if (p.biased()) {
    switch (router.score) {
      case Score::softmax: rank_with_bias<Score::softmax>(router, softmax, token); break;
      case Score::sigmoid: rank_with_bias<Score::sigmoid>(router, softmax, token); break;
      default: rank_with_bias<Score::sqrt_softplus>(router, softmax, token);
    }
  }
  if (router.excludes_groups()) exclude_groups(router, p.biased(), token);
  int ids[kChoicesPerLane] = {};
  choose(router.top_k, token, ids);

  __syncwarp();  // a lane now reads logits that others wrote
  float scores[kChoicesPerLane] = {};
  float total = 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (own_expert(i) < router.top_k) scores[i] = score_of(router.score, softmax, token.logits[ids[i]]);
    total += scores[i];
  }
  total = sum_of_lanes(total);
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (own_expert(i) < router.top_k) p.store(row, own_expert(i), ids[i], router.weight(scores[i], total));
  }
  __syncwarp();  // before the next token overwrites them
}

// Under an SM cap a warp takes one token after another.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    moiety_route(const __grid_constant__ RouteParams p) {
  extern __shared__ Token tokens[];
  const int warp = warp_index();
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (i64 row = i64{blockIdx.x} * kWarps + warp; row < p.tokens; row += i64{gridDim.x} * kWarps) {
    route(p, row, tokens[warp]);
  }
}

}  // namespace moiety
