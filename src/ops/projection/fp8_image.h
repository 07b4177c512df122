// 16-bit weights in FP8, as a GEMM reads them: as they are for x @ w.T, or transposed for dy @ w. An FP8
// copy, which a caller may keep between calls, is both images, one after the other.
#pragma once

#include "src/ops/core/workspace.h"
#include "src/ops/projection/projection.h"

namespace moiety::ops {

enum class Pass : u8 { forward, backward };

class Fp8Image {
 public:
  Fp8Image() = default;
  Fp8Image(const Projection& w, Fp8Recipe recipe, Pass pass);

  // `none` for weights that the FP8 kernels do not take in both passes.
  static Fp8Recipe recipe_for(const Projection& w, const Backend& backend);
  // A copy is a dense matrix of bytes, since one extent could not count them all.
  static constexpr i32 kCopyColumns = kWorkspaceAlignment;
  static i64 copy_rows(const Projection& w, Fp8Recipe recipe);

  squares::Scaling scaling() const { return is_micro() ? squares::Scaling::micro : squares::Scaling::square; }
  // Like the projection that it stands for, and for the backward pass transposed and with no bias.
  const Projection& projection() const { return fp8_; }
  size_t bytes() const { return bytes_; }

  // Both are of an image at `memory`, which is on a boundary of packed::kInOrderAlignment.
  squares::Image to_write(std::byte* memory) const;
  Weights to_read(std::byte* memory) const;

 private:
  bool is_micro() const { return fp8_.form.is_packed(); }

  Projection fp8_{};
  Experts codes_{};
  Grid scales_{};
  Part<float> scales_at_;
  size_t bytes_ = 0;
};

}  // namespace moiety::ops
