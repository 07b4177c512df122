#pragma once

#include "src/tune/operands.h"

namespace moiety::tune {

class GemmWorkload final : public Operands {
 public:
  // The problem must not be empty. The same problem gives the same bytes.
  explicit GemmWorkload(const GemmProblem& problem);

  // There is no tile counter.
  GemmParams params(std::byte* base, int draw) const;

  // With its scales, if it is requantized.
  Span output() const override;
  std::vector<float> sample(const Reader& read) const override;

 private:
  void add_input_scales(i32 rows);
  void add_quantized_weights(float deviation);
  void add_weight_scales(Grid& grid, i32 block_rows, i32 block_columns, float typical);
  void add_packed_weights(float typical_scale);

  GemmProblem problem_;
  Array x_{}, w_{}, out_{}, alpha_{}, bias_{}, row_bias_{}, row_scale_{}, x_scale_{}, expert_activation_{};
  // The scales' addresses are left for `params`. The weights have at most one grid outside their units.
  Array x_scales_{}, w_scales_{}, out_scales_{};
  i32 x_block_ = 0;
  WeightScales grids_{};
  Array preactivation_{}, beta_{}, kept_activation_{}, row_sums_{};
  size_t offsets_ = 0, gather_ = 0, bounds_ = 0;
};

}  // namespace moiety::tune
