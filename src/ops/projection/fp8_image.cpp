#include "src/ops/projection/fp8_image.h"

namespace moiety::ops {

Fp8Image::Fp8Image(const Projection& w, Fp8Recipe recipe, Pass pass)
    : fp8_{.experts = w.experts,
           .n = pass == Pass::forward ? w.n : w.k,
           .k = pass == Pass::forward ? w.k : w.n,
           .storage = Storage::row_major,
           .codes = DType::e4m3,
           .form = form_of(recipe),
           .bias = pass == Pass::forward ? w.bias : DType::none,
           .precision = recipe == Fp8Recipe::micro ? DType::e4m3 : DType::none,
           .fp8_copy = recipe} {
  const i32 blocks = ceil_div(fp8_.k, kFp8Block);
  if (is_micro()) {
    const i64 unit = squares::kMicroUnit.bytes();
    codes_ = {{nullptr, blocks * unit, unit}, fp8_.n / packed::kRows * unit * blocks};
  } else {
    codes_ = {{nullptr, fp8_.k, 1}, i64{fp8_.n} * fp8_.k};
    scales_ = {nullptr, ceil_div(fp8_.n, kFp8Block), blocks, kFp8Block, kFp8Block, DType::fp32};
  }
  WorkspaceLayout layout;
  layout.reserve<u8>(w.experts * codes_.expert_stride);
  scales_at_ = layout.reserve<float>(size_t{1} * w.experts * scales_.rows * scales_.columns);
  bytes_ = layout.end();
}

Fp8Recipe Fp8Image::recipe_for(const Projection& w, const Backend& backend) {
  constexpr i32 kStep = scale_layout::kMicroBlock;
  const bool fits = w.experts > 0 && w.n > 0 && w.k > 0 && w.n % kStep == 0 && w.k % kStep == 0;
  return fits ? backend.fp8_recipe() : Fp8Recipe::none;
}

i64 Fp8Image::copy_rows(const Projection& w, Fp8Recipe recipe) {
  if (recipe == Fp8Recipe::none) return 0;
  const size_t bytes =
      Fp8Image(w, recipe, Pass::forward).bytes() + Fp8Image(w, recipe, Pass::backward).bytes();
  return static_cast<i64>(bytes / kCopyColumns);
}

squares::Image Fp8Image::to_write(std::byte* memory) const {
  return {to_read(memory).experts,
          {{scales_at_.in(memory), scales_.columns, 1}, i64{scales_.rows} * scales_.columns}};
}

Weights Fp8Image::to_read(std::byte* memory) const {
  Weights weights{.experts = codes_, .scales = {.scales = scales_}};
  weights.experts.first.data = memory;
  if (!is_micro()) weights.scales.scales.data = scales_at_.in(memory);
  return weights;
}

}  // namespace moiety::ops
