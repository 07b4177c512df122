// x @ w.T for quantized weights and a BF16 x, with AVX-512's dot product of pairs. As on a GPU's tensor
// cores, each weight is rounded to BF16, and the scales that hold for a whole row multiply its sums in FP32.
// One or two rows meet the weights in registers. For more, a panel is decoded into L1 first. Both add in the
// same order.
#pragma once

#include "src/cpu/pair_product.h"

namespace moiety::cpu::MOIETY_ISA::quantized_pairs {

using dot::kPanelRows;
using dot::kTileRows;
using quantized::CodedPanel;
using quantized::kMostRowsInRegisters;
using quantized::Zeros;

static_assert(pairs::kMaxPassDepth <= CodedPanel::kMaxDepth);

// A chunk in BF16. It is assembly for the same reason as the product.
MOIETY_INLINE Floats narrowed(Floats first, Floats second) {
  Floats both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

template <DType kType, Zeros kZeros>
__attribute__((noinline)) void narrow_panel(const CodedPanel& panel, float* __restrict to) {
  panel.decode<kType, kZeros>([&](i64 chunk, i32 n, Floats first, Floats second) __attribute__((
      always_inline)) { store(to + (chunk * kPanelRows + n) * kLanes, narrowed(first, second)); });
}

template <DType kType, Zeros kZeros, i32 kRows>
__attribute__((noinline)) void multiply_narrowed(const CodedPanel& panel, const float* x, float* sums,
                                                 i64 sums_stride) {
  Floats partial[kRows][kPanelRows] = {};
  panel.decode<kType, kZeros>([&](i64 chunk, i32 n, Floats first,
                                  Floats second) __attribute__((always_inline)) {
    const Floats weights = narrowed(first, second);
#pragma GCC unroll 2
    for (i64 row = 0; row < kRows; ++row) {
      partial[row][n] = pairs::add_pair_products(load<Floats>(x + (chunk * kTileRows + row) * kLanes),
                                                 weights, partial[row][n]);
    }
  });
  dot::add_to_sums(partial, sums, sums_stride);
}

// The panel that starts `offset` rows into `span`, over one slab.
inline void multiply_panel(const Block& block, const WeightScales& scales, const Span& span, i32 offset,
                           Range slab, i32 pass_depth) {
  constexpr i64 kChunkBytes = sizeof(Floats);
  float* const sums = block.sums(0) + span.position + offset;
  Prefetcher nothing(nullptr, 0, 0, 0, 1);
  for (i32 done = 0; done < slab.depth; done += pass_depth) {
    const Range pass{slab.first + done, lesser(pass_depth, slab.depth - done)};
    const CodedPanel panel(block, scales, span.first + offset, span.count - offset, pass);
    panel.with_format([&]<DType kType, Zeros kZeros>() {
      if (block.rows > kMostRowsInRegisters) return narrow_panel<kType, kZeros>(panel, block.scratch.w);
      with_constant<1, kMostRowsInRegisters>(block.rows, [&]<i32 kRows>() {
        multiply_narrowed<kType, kZeros, kRows>(panel, pairs::packed_x(block, done), sums, block.sums_stride);
      });
    });
    if (block.rows <= kMostRowsInRegisters) continue;
    const dot::Panel decoded{reinterpret_cast<const char*>(block.scratch.w), kChunkBytes,
                             kPanelRows * kChunkBytes, pass.depth / kChunk, false};
    pairs::multiply_tiles(block, slab, done, decoded, sums, nothing);
  }
}

inline void scale_sums(const Block& block, const WeightScales& of_rows) {
  float* const factors = block.scratch.w;
  for (const Span& span : block.spans) {
    for (i32 n = 0; n < span.count; ++n)
      factors[n] = RowFactor::of(of_rows, {}, block.expert, span.first + n);
    for (i32 row = 0; row < block.rows; ++row) {
      float* const sums = block.sums(row) + span.position;
      for (i32 n = 0; n < span.count; ++n) sums[n] *= factors[n];
    }
  }
}

// Weights that a CodedPanel does not take are multiplied in FP32.
inline void multiply(const Block& block) {
  if (!CodedPanel::takes(block, {0, block.params.k})) return quantized::multiply(block);
  WeightScales of_weights = block.params.w_scales, of_rows = of_weights;
  const bool by_row = of_weights.scales.columns == 1 && !of_weights.zeros.present();
  (by_row ? of_weights : of_rows).scales = {};
  of_weights.globals = of_rows.zeros = {};
  pairs::walk(block, [&](const Block&, const Span& span, i32 offset, Range slab, i32 pass_depth) {
    multiply_panel(block, of_weights, span, offset, slab, pass_depth);
  });
  if (of_rows.scales.present() || of_rows.globals.present()) scale_sums(block, of_rows);
}

}  // namespace moiety::cpu::MOIETY_ISA::quantized_pairs
