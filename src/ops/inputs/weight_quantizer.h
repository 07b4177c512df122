// The launch that writes FP8 images of 16-bit weights, after an upload if those are separate.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/projection/fp8_image.h"

namespace moiety::ops {

class WeightQuantizer {
 public:
  // One of something for each image.
  template <class T>
  struct ForPasses {
    T forward, backward;
  };

  WeightQuantizer() = default;
  // `w` has the dtype `type`, and its rows or its columns are contiguous. `name` is the step's.
  WeightQuantizer(Steps& steps, const char* name, const Projection& w, DType type,
                  ForPasses<squares::Scaling> scalings, int max_sms);

  bool present() const { return step_ != nullptr; }
  // `room` has the projection's `table_bytes()`.
  void run(const Weights& w, const ForPasses<squares::Image>& images, std::byte* room, Stream stream) const;

 private:
  Matrix by_lines(const Matrix& matrix) const { return by_columns_ ? transposed(matrix) : matrix; }
  const Matrix* upload(std::span<const Matrix> table, std::byte* room, Stream stream) const;

  // Column-major weights are read as their transpose, whose straight image is the backward one.
  bool by_columns_ = false;
  SquaresProblem problem_{};
  const Step<UploadParams>* upload_ = nullptr;
  const Step<squares::Params>* step_ = nullptr;
};

}  // namespace moiety::ops
