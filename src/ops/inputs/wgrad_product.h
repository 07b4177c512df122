// A wgrad of 16-bit rows, as a plan runs it. Where the precision allows FP8 and that is faster, a pass first
// quantizes each operand along its rows, band by band. The pass also does any gathering.
#pragma once

#include <string_view>

#include "src/ops/core/plan.h"
#include "src/ops/core/workspace.h"

namespace moiety::ops {

class WgradProduct {
 public:
  struct Names {
    const char *step, *quantize_dy, *quantize_x;
  };

  // The operand that an earlier step can write in bands; see `offered_image`.
  enum class Offered : u8 { neither, dy, x };

  WgradProduct() = default;
  // `tactic` may be empty.
  WgradProduct(const Backend& backend, const WgradProblem& problem, bool may_quantize,
               std::string_view tactic, Offered offered = Offered::neither);

  // Its reading of dy can then also give that in FP8, with a float32 scale for each 128 of a row.
  bool is_in_bands() const { return problem_.spec.in_bands; }
  void add_steps(Steps& steps, const Names& names, std::string_view tactic, bool writes_dy_by_rows = false);

  bool present() const { return wgrad_ != nullptr; }
  size_t bytes() const { return bytes_; }

  // Where the earlier step must write the offered operand, for a wgrad in bands.
  squares::Image offered_image(std::byte* scratch) const {
    return (offered_ == Offered::dy ? dy_ : x_).turned(scratch);
  }

  // The `scratch` of `params` has `bytes()`. `dy_by_rows` is where those go.
  void run(WgradParams params, Stream stream, const recode::Params& dy_by_rows = {}) const;

 private:
  struct Operand {
    squares::Spec spec{};
    i32 columns = 0;
    bool gathered = false;
    Part<u8> codes, scales;
    const Step<squares::Params>* step = nullptr;  // none if it is offered

    // Of the matrix that each band has.
    i64 band_scales() const;
    squares::Image turned(std::byte* scratch) const;
    // Replaces `rows` by what a wgrad reads, and returns its scales.
    InputScales quantize(Matrix& rows, const WgradParams& params, const squares::Image& straight,
                         Stream stream) const;
  };

  WgradProblem plain_{}, problem_{};
  Offered offered_ = Offered::neither;
  Operand dy_, x_;
  const WgradStep* wgrad_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace moiety::ops
