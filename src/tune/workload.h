// Made-up operands for one GEMM, laid out in one block of memory. It needs no GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "src/ops/core/workspace.h"
#include "src/tune/bench.h"
#include "src/tune/numbers.h"

namespace moiety::tune {

class Workload {
 public:
  // A part of the block.
  struct Span {
    size_t offset, bytes;
  };
  // A span that holds `pattern` over and over.
  struct Fill {
    Span span;
    std::vector<std::byte> pattern;
  };

  // The problem must not be empty. The same problem gives the same bytes.
  explicit Workload(const GemmProblem& problem);

  size_t bytes() const { return layout_.bytes(); }
  const std::vector<Fill>& inputs() const { return inputs_; }
  // `base` must be aligned as a workspace is. There is no tile counter.
  GemmParams params(std::byte* base, int draw) const;

  // With its scales, if it is requantized.
  Span output() const;
  // What each byte of the output holds before a launch that is checked.
  u8 poison() const;
  // The values of whole rows or columns of the output, from its first to its last.
  using Reader = std::function<void(std::span<std::byte> to, size_t offset)>;
  std::vector<float> sample(const Reader& read) const;

 private:
  // Matrices of one shape, back to back. Each is `lines` rows, or columns if it is column-major.
  struct Array {
    Span span;
    DType type;
    Storage storage;
    i64 lines, length, pitch;

    Matrix in(std::byte* base) const;
    std::vector<float> read_line(const Reader& read, i64 line) const;
  };

  Array reserve(DType type, Storage storage, i64 rows, i64 columns, i64 count = 1);
  Array filled(const Array& array, const Draw& draw);
  void add_input_scales(i32 rows);
  void add_quantized_weights(float deviation);
  void add_weight_scales(Grid& grid, i32 block_rows, i32 block_columns, float typical);
  void add_packed_weights(float typical_scale);
  size_t add_indices(const std::vector<i32>& indices);
  std::vector<i32> draw_offsets();
  std::vector<i32> draw_gather();

  GemmProblem problem_;
  std::mt19937 random_;
  ops::WorkspaceLayout layout_;
  std::vector<Fill> inputs_;
  Array x_{}, w_{}, out_{}, alpha_{}, bias_{}, row_bias_{}, row_scale_{}, x_scale_{}, expert_activation_{};
  // The scales' addresses are left for `params`. The weights have at most one grid outside their units.
  Array x_scales_{}, w_scales_{}, out_scales_{};
  i32 x_block_ = 0;
  WeightScales grids_{.unit = 1};
  Array preactivation_{}, beta_{}, kept_activation_{}, row_sums_{};
  size_t offsets_ = 0, gather_ = 0;
};

}  // namespace moiety::tune
