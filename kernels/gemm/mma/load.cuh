// How the mma kernel brings a tile's operands into shared memory. Every thread takes part.
#pragma once

#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/gemm/mma/plan.h"
#include "kernels/gemm/transposed.cuh"
#include "kernels/gemm/warp_operands.cuh"

namespace moiety::mma {

using namespace warp_tile;

__device__ constexpr SharedPlan kShared = shared_plan(kSpec, kTactic);
constexpr bool kPacked = kSpec.form.is_packed();

// A stage is rows of 128 or 64 bytes. Eight or four threads copy one, so the block passes over it in whole
// periods of the swizzle, and all of a thread's vectors lie at fixed distances from its first. Packed weights
// are copied as they lie, by as many threads for each unit.
class Loader {
 public:
  // Weight rows outside the matrix repeat its last ones. Their sums are never stored.
  MOIETY_DEVICE Loader(const GemmParams& p, const Tile& tile)
      : scales_(p, tile, thread_),
        depth_left_(is_fp8(kSpec.input) ? p.k / 2 : p.k),
        rows_left_(tile.rows - own_row()) {
    const Matrix w = p.w.matrix(kSpec.weights(), tile.group);
    if constexpr (kSpec.transposed) {
      weight_step_ = packed::kDepth / (kPacked ? packed::kRows : 1) * w.row_stride;  // if packed, a strip's
    } else if constexpr (kWeightsAreMMajor) {
      weight_step_ = kPassDepth * w.column_stride * kElementBytes;
    }
#pragma unroll
    for (int i = 0; i < kWeightSources; ++i) {
      if constexpr (kSpec.transposed) {
        const i32 row = position_of(i) % kPanelRows, column = tile.first_column + position_of(i) - row;
        weights_[i] = kPacked ? packed::unit_at(w, row, lesser(column, p.n - 1))
                              : w.address(kSpec.codes, row,
                                          lesser(column + own_element() * kElementBytes, p.n - kVectorBytes));
      } else if constexpr (kPacked) {
        const i32 row =
            lesser(weight_row(kSpec, p.columns, tile.first_column, own_unit() * packed::kRows), p.n - 1);
        weights_[i] = packed::unit_at(w, row, 0);
      } else if constexpr (kWeightsAreMMajor) {
        const i32 first = lesser(weight_row(kSpec, p.columns, tile.first_column,
                                            i * kBlockRows + thread_ % kRowVectors * kVectorLength),
                                 (p.n - 1) / kVectorLength * kVectorLength);
        weights_[i] = w.address(kSpec.input, first, own_k());
        block_lengths_ |= lesser(p.n - first, int{kVectorLength}) << 8 * i;
      } else {
        const i32 row =
            lesser(weight_row(kSpec, p.columns, tile.first_column, own_row() + i * kPassRows), p.n - 1);
        weights_[i] = w.address(kSpec.input, row, 0) + own_element() * kElementBytes;
      }
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      const i32 row = tile.first_row + lesser(own_row() + i * kPassRows, tile.rows - 1);
      const i32 source = p.row_of_x(kSpec, row);
      tokens_[i] = p.x.address(kSpec.input, source, 0) + own_element() * kElementBytes;
    }
  }

  // Starts part `part` of `parts` of a stage's copies.
  MOIETY_DEVICE void start([[maybe_unused]] u32 stage, int part = 0, int parts = 1) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i < part * kCopies / parts || i >= (part + 1) * kCopies / parts || is_past_unit(i)) continue;
      const int length = length_of(i);
#if __CUDA_ARCH__ >= 800
      if constexpr (kTactic.ragged) {
        ptx::copy_partial_vector(shared_at(place(stage, i)), source_of(i),
                                 lesser(greater(length, 0), int{kVectorLength}) * kElementBytes);
      } else {
        ptx::copy_vector(shared_at(place(stage, i)), source_of(i), length <= 0);
      }
#else
      held_[i] = read_vector(source_of(i), length);
#endif
      if constexpr (kWeightsAreMMajor) {
        if (i < kWeightCopies) ptx::advance(weights_[i / kBlockCopies], weight_step_);
      }
    }
    if (part == 0) scales_.start(shared_at(stage + kShared.scales), depth_left_ <= 0);
  }

  MOIETY_DEVICE void finish([[maybe_unused]] u32 stage) {
#if __CUDA_ARCH__ >= 800
    ptx::commit_copies();
#else
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (!is_past_unit(i)) *reinterpret_cast<uint4*>(shared_memory + place(stage, i)) = held_[i];
    }
#endif
    if constexpr (!kWeightsAreMMajor) {
#pragma unroll
      for (const char*& source : weights_) ptx::advance(source, weight_step_);
    }
#pragma unroll
    for (const char*& source : tokens_) ptx::advance(source, kSheets * kTactic.row_bytes);
    depth_left_ -= kSheets * kSheetDepth;
  }

  // Returns when all threads have loaded all but the latest `kPending` stages, and have come this far.
  template <int kPending>
  static MOIETY_DEVICE void wait() {
#if __CUDA_ARCH__ >= 800
    ptx::wait_for_copy_groups<kPending>();
#endif
    __syncthreads();
  }

 private:
  static constexpr int kRowThreads = kTactic.row_bytes / kVectorBytes;
  static constexpr int kPassRows = kTactic.threads() / kRowThreads;
  // An M-major block has a row of 128 bytes for each k.
  static constexpr int kPassDepth = kTactic.threads() / kRowVectors;
  static constexpr int kBlockCopies = kSheetDepth / kPassDepth;
  static constexpr int kSheets = token_sheets(kSpec);
  static constexpr int kUnitBytes = kSpec.unit().bytes();
  static constexpr int kUnitThreads = kTactic.threads() / (kTactic.weight_rows() / packed::kRows);
  static constexpr int kWeightCopies =
      kPacked ? ceil_div(kUnitBytes, kUnitThreads* kVectorBytes) : kTactic.weight_rows() / kPassRows;
  static constexpr int kTokenCopies = kTactic.max_tokens / kPassRows;
  static constexpr int kCopies = kWeightCopies + kSheets * kTokenCopies;
  // The copies of an M-major block differ only in k, and share a source that moves on after each.
  static constexpr int kWeightSources = kPacked             ? 1
                                        : kWeightsAreMMajor ? kTactic.panels * kBlocks
                                                            : kWeightCopies;
  static_assert(kSheetDepth % kPassDepth == 0 && kTactic.max_tokens % kPassRows == 0);

  MOIETY_DEVICE int own_row() const { return thread_ / kRowThreads; }
  MOIETY_DEVICE int own_k() const { return thread_ / kRowVectors; }  // in an M-major block
  MOIETY_DEVICE int own_element() const { return thread_ % kRowThreads * kVectorLength; }
  MOIETY_DEVICE int own_unit() const { return thread_ / kUnitThreads; }
  MOIETY_DEVICE int position_of(int copy) const {
    return kPacked ? own_unit() * packed::kRows : own_row() + copy * kPassRows;
  }
  MOIETY_DEVICE int byte_in_unit(int copy) const {
    return (thread_ % kUnitThreads + copy * kUnitThreads) * kVectorBytes;
  }
  MOIETY_DEVICE bool is_past_unit(int copy) const {
    return kPacked && copy == kWeightCopies - 1 && byte_in_unit(copy) >= kUnitBytes;
  }
  MOIETY_DEVICE u32 place(u32 stage, int copy) const {
    if (kPacked && copy < kWeightCopies) return stage + own_unit() * kUnitBytes + byte_in_unit(copy);
    constexpr int kPassBytes = kTactic.threads() * kVectorBytes;
    const int first =
        copy < kWeightCopies ? copy * kPassBytes : kShared.tokens + (copy - kWeightCopies) * kPassBytes;
    if (kWeightsAreMMajor && copy < kWeightCopies)
      return stage + swizzled(own_k(), thread_ % kRowVectors) + first;
    return stage + sheet_place(own_row(), thread_ % kRowThreads) + first;
  }

  MOIETY_DEVICE const char* source_of(int copy) const {
    if (const int index = copy - kWeightCopies; index >= 0)
      return tokens_[index % kTokenCopies] + index / kTokenCopies * kRowBytes;
    if constexpr (kPacked) return weights_[0] + byte_in_unit(copy);
    return weights_[kWeightsAreMMajor ? copy / kBlockCopies : copy];
  }

  // How many elements there are from a copy's source on. Past the end of K or of the tile there are none: the
  // copy writes zeros and reads nothing, so that neither the last step nor the drain needs a branch.
  MOIETY_DEVICE int length_of(int copy) const {
    const int along_k = depth_left_ - own_element();
    if (const int index = copy - kWeightCopies; index >= 0)
      return index % kTokenCopies * kPassRows < rows_left_ ? along_k - index / kTokenCopies * kDepth : 0;
    if constexpr (kSpec.transposed) return position_of(copy) % kPanelRows < depth_left_ ? kVectorLength : 0;
    if constexpr (kPacked) return depth_left_ > 0 ? kVectorLength : 0;
    if constexpr (!kWeightsAreMMajor) return along_k;
    if (own_k() + copy % kBlockCopies * kPassDepth >= depth_left_) return 0;
    return kTactic.ragged ? block_lengths_ >> 8 * (copy / kBlockCopies) & 0xff : kVectorLength;
  }

  static MOIETY_DEVICE uint4 read_vector(const char* source, int length) {
    if constexpr (kTactic.ragged) return ptx::read_partial_vector(source, length);
    return length > 0 ? *reinterpret_cast<const uint4*>(source) : uint4{};
  }

  int thread_ = ptx::fresh_thread_index();
  AnyScaleLoader<kTactic.threads()> scales_;
  const char* weights_[kWeightSources];
  const char* tokens_[kTokenCopies];
  i64 weight_step_ = kPacked ? kUnitBytes : kTactic.row_bytes;  // by how many bytes a source moves on
  i32 depth_left_, rows_left_;                                  // the depth counts pairs of bytes of x
  i32 block_lengths_ = 0;  // M-major: the length of each block's vector, a byte each to save registers
#if __CUDA_ARCH__ < 800
  uint4 held_[kCopies];  // with no cp.async, a stage waits in registers while the previous one is multiplied
#endif
};

}  // namespace moiety::mma
