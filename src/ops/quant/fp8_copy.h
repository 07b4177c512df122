// Both FP8 images of some 16-bit weights, from one reading of them.
#pragma once

#include "src/ops/inputs/weight_quantizer.h"
#include "src/ops/quant/one_step.h"

namespace moiety::ops {

class Fp8Copy final : public Plan {
 public:
  static constexpr const char* kName = "fp8_copy";

  struct Problem {
    Device device;
    DType type;
    Projection w;  // its `fp8_copy` is the recipe

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("w's dtype", p.type...);
      Projection::properties(kOnlyProjection, visit, p.w...);
    }
  };

  using Options = CapOption;
  using Operands = Projection::Operands;

  Fp8Copy(const Backend& backend, const Problem& problem, const Options& options)
      : Plan(kName, backend), problem_(problem) {
    const Projection& w = problem.w;
    WorkspaceLayout workspace;
    if (w.fp8_copy != Fp8Recipe::none) {
      images_ = {{w, w.fp8_copy, Pass::forward}, {w, w.fp8_copy, Pass::backward}};
      const squares::Scaling scaling = images_.forward.scaling();
      quantizer_ = WeightQuantizer(steps(), "quantize", w, problem.type, {scaling, scaling}, options.max_sms);
      workspace.reserve<std::byte>(w.table_bytes());
    }
    load({{DType::uint8, {Fp8Image::copy_rows(w, w.fp8_copy), Fp8Image::kCopyColumns}}}, workspace.bytes());
  }

  const Problem& problem() const { return problem_; }

  void run(const Operands& w, const moiety_launch& launch) const {
    std::byte* const workspace = workspace_base(launch, workspace_bytes());
    if (!quantizer_.present()) return;
    const auto& [forward, backward] = images_;
    quantizer_.run(w.weights, {forward.to_write(w.fp8_copy), backward.to_write(w.fp8_copy + forward.bytes())},
                   workspace, launch.stream);
  }

 private:
  Problem problem_;
  WeightQuantizer::ForPasses<Fp8Image> images_;
  WeightQuantizer quantizer_;
};

}  // namespace moiety::ops
