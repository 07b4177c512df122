// How the GPU kernels around a layer's GEMMs are launched. The kernels and the host both read it here.
#pragma once

#include "kernels/common/steps/moe.h"

namespace moiety {

constexpr int kSortMaxThreads = 1024;

// What a launch of the sort kernel does.
enum class SortPass : u8 { whole, count, place };

struct SortArguments {
  SortParams params;
  SortPass pass;
  u32 blocks;  // that sort
};

MOIETY_INLINE constexpr bool sorts_in_two_passes(int slots, int experts) {
  return sort_scratch_words(slots) > 0 && experts > 0;
}

// Two counts for each expert, and one for each warp.
MOIETY_INLINE constexpr int sort_shared_bytes(int experts) {
  return (2 * experts + kSortMaxThreads / kWarpSize) * static_cast<int>(sizeof(i32));
}

// A spread warp copies one row; a combine warp sums one segment of one token's columns.
constexpr int kRowKernelWarps = 4;
constexpr int kRowKernelThreads = kRowKernelWarps * kWarpSize;
// Under an SM cap one block must keep its SM busy, and a warp takes one task after another.
constexpr int kCappedRowKernelWarps = 32;
constexpr int kCappedRowKernelThreads = kCappedRowKernelWarps * kWarpSize;

MOIETY_INLINE constexpr int combine_segment(const CombineSpec& spec) {
  return kWarpSize * (spec.vectorized ? kCombineVector : 1);
}

// The argument of the upload kernel. A launch takes longer the larger it is, and may take 4 KB at most.
constexpr int kFewUploadWords = 4;
constexpr int kMostUploadWords = 1000;
constexpr int kUploadThreads = 128;

template <int kWords>
struct UploadArguments {
  u32* to;
  u32 count;
  u32 words[kWords];
};

}  // namespace moiety
