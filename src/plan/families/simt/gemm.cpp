// The simt GEMM: its tactics, and their source.
#include <array>

#include "kernels/gemm/simt/plan.h"
#include "src/plan/families/simt/family.h"
#include "src/plan/refusals.h"
#include "src/support/error.h"

namespace moiety::simt {
namespace {

constexpr std::array kTactics = {
    Tactic{.max_tokens = 16, .blocks_per_sm = 3},
    Tactic{.max_tokens = 64, .blocks_per_sm = 2},
};

class GemmKernel final : public FamilyKernel<GemmParams> {
 public:
  GemmKernel(const GemmSpec& spec, const Tactic& tactic) : spec_(spec), tactic_(tactic) {
    spec_.x_storage = spec_.w_storage = Storage::strided;  // one kernel serves them all
  }

  KernelSource source() const override {
    const auto& [max_tokens, blocks_per_sm] = tactic_;
    return {"kernels/gemm/simt/kernel.cu", "moiety_gemm_simt",
            configuration("kernels/gemm/simt/plan.h",
                          constant(spec_) + constant("simt::Tactic kTactic", max_tokens, blocks_per_sm))};
  }

 private:
  GemmSpec spec_;
  Tactic tactic_;
};

GemmTactic fit(const Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  const GemmSpec& spec = problem.spec;
  GemmTactic tactic{};
  tactic.kernel = std::make_shared<GemmKernel>(spec, kernel);
  tactic.report = {.name = concat("simt_", kWeightRows, "x", kernel.max_tokens),
                   .shared_bytes = shared_bytes(kernel),
                   .refused = spec.requantizes    ? kCannotRequantize
                              : spec.joins_shared ? "takes no shared expert"
                              : spec.x_zipped     ? "does not decode weights to FP8"
                                                  : "",
                   .blocks_per_sm = kernel.blocks_per_sm};
  tactic.pace = pace_on(device, spec.codes != DType::none);
  tactic.threads = kThreads;
  tactic.tile = tile_shape(spec, kernel);
  tactic.weight_rows = kWeightRows;
  tactic.fewest_tokens = kernel.max_tokens;
  tactic.row_sum_parts = ceil_div(problem.n, kWeightRows);
  tactic.draws_tiles = false;
  return tactic;
}

}  // namespace

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device) {
  std::vector<GemmTactic> tactics;
  tactics.reserve(kTactics.size());
  for (const Tactic& tactic : kTactics) tactics.push_back(fit(tactic, problem, device));
  return tactics;
}

}  // namespace moiety::simt
