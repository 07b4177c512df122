#include "src/plan/families/wgmma/gemm_kernel.h"

#include "src/plan/tma_operands.h"

namespace moiety::wgmma {
namespace {

void encode_out(Arguments& args, const GemmSpec& spec, int slice, const Launcher& launcher) {
  const GemmParams& p = args.params;
  const i64 row_bytes = p.out.row_stride * kElementBytes;
  tma::encode_operand(args.out, p.out.address(spec.output, -slice, 0), kElementBytes,
                      {{p.columns, 0, kBlockRows}, {slice, row_bytes, slice}, {p.rows + 1, row_bytes, 1}},
                      tma::Fetch::as_needed, launcher);
}

// See gradient_stages.cuh.
void encode_preactivation(Arguments& args, const GemmSpec& spec, int width, const Launcher& launcher) {
  const GemmParams& p = args.params;
  const tma::Dimension dimensions[] = {
      {(is_gated(spec.gradient.activation) ? 2 : 1) * i64{p.columns}, 0, width},
      {p.rows, p.preactivation.row_stride * kElementBytes, kRawSliceRows}};
  launcher.encode(args.out,
                  {p.preactivation.data, kElementBytes, dimensions, tma::Swizzle::none, tma::Fetch::line});
}

class Kernel final : public tma::GemmKernel<Arguments> {
 public:
  Kernel(const GemmProblem& problem, const Tactic& tactic)
      : GemmKernel(problem, 1.0 * weight_bytes(problem.spec, tactic.weight_rows()) * tactic.blocks_per_sm /
                                tactic.token_parts()),
        tactic_(tactic) {}

  KernelSource source() const override {
    const auto& [consumers, max_tokens, stages, cluster, slice_tokens, slices, blocks_per_sm, splits_k,
                 flipped, scales_sums, carries, feeds_gradient] = tactic_;
    return {"kernels/gemm/wgmma/kernel.cu", "moiety_gemm_wgmma",
            configuration("kernels/gemm/wgmma/plan.h",
                          constant(spec()) + constant("wgmma::Tactic kTactic", consumers, max_tokens, stages,
                                                      cluster, slice_tokens, slices, blocks_per_sm, splits_k,
                                                      flipped, scales_sums, carries, feeds_gradient))};
  }

 private:
  void encode(Arguments& args, const Launcher& launcher) const override {
    GemmKernel::encode(args, launcher);
    if (tactic_.slices > 0 && !spec().requantizes) encode_out(args, spec(), tactic_.slice_tokens, launcher);
    if (tactic_.feeds_gradient) encode_preactivation(args, spec(), tactic_.weight_rows(), launcher);
  }

  Tactic tactic_;
};

}  // namespace

std::shared_ptr<const FamilyKernel<GemmParams>> gemm_kernel(const GemmProblem& problem,
                                                            const Tactic& tactic) {
  return std::make_shared<Kernel>(problem, tactic);
}

}  // namespace moiety::wgmma
