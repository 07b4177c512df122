#include <optional>

#include "src/cuda/chosen_kernel.h"
#include "src/cuda/steps.h"

namespace moiety::cuda {
namespace {

class Wgrad final : public WgradStep {
 public:
  Wgrad(const Device& device, const WgradProblem& problem, std::string_view tactic, Chooser chooser)
      : device_(device),
        plan_(problem, device.profile(), tactic),
        scratch_(plan_.scratch()),
        // Plans share a loaded kernel, so it is allowed what any of them needs.
        segments_(device, wgrad_segments_source(problem.spec), {device.profile().shared_limit(1)}),
        main_(device, plan_.choice(), chooser) {
    if (plan_.may_split(problem.rows)) sum_.emplace(device, wgrad_sum_source(problem.spec));
  }

  void load() override {
    segments_.load();
    main_.load();
    if (sum_) sum_->load();
  }
  StepReport report() const override { return main_.report(BlocksOf{plan_}); }
  size_t scratch_bytes() const override { return scratch_.bytes; }

  void run(const WgradParams& params, Stream stream) const override {
    if (params.groups == 0 || params.n == 0 || params.k == 0) return;
    const Device::Scope scope(device_);
    const wgrad::Arguments arguments = arguments_of(params);
    segments_.launch(plan_.segments_shape(), &arguments, stream);
    main_.launch(arguments, BlocksOf{plan_}, stream);
    if (sum_ && plan_.may_split(params.rows)) sum_->launch(plan_.sum_shape(), &arguments, stream);
  }

 private:
  struct BlocksOf {
    const WgradPlan& plan;

    i64 operator()(const WgradTactic& tactic) const { return plan.main_blocks(tactic); }
  };

  wgrad::Arguments arguments_of(const WgradParams& p) const {
    const WgradSpec& spec = plan_.problem().spec;
    const bool swaps = wgrad::swaps(spec);
    auto* const scratch = static_cast<std::byte*>(p.scratch);
    // With no rows nothing is read, but a tensor map still wants an address.
    const auto operand = [&](const Matrix& given) {
      return p.rows == 0 ? Matrix{scratch, kVectorBytes, 1} : given;
    };
    return {.a = operand(swaps ? p.x : p.dy),
            .b = operand(swaps ? p.dy : p.x),
            .gather = p.gather,
            .offsets = p.offsets,
            .out = p.out,
            .rows = p.rows,
            .groups = p.groups,
            .m = swaps ? p.k : p.n,
            .n = swaps ? p.n : p.k,
            .longest = plan_.longest_segment(p.rows),
            .accumulates = spec.accumulate,
            .counts = reinterpret_cast<wgrad::Counts*>(scratch),
            .unordered = reinterpret_cast<wgrad::Segment*>(scratch + scratch_.unordered),
            .segments = reinterpret_cast<wgrad::Segment*>(scratch + scratch_.segments),
            .splits = reinterpret_cast<wgrad::Split*>(scratch + scratch_.splits),
            .partials = reinterpret_cast<float*>(scratch + scratch_.partials),
            .a_scales = p.dy_scales,
            .b_scales = p.x_scales,
            .swizzled = p.swizzled,
            .banded = reinterpret_cast<plain_rows::Group*>(scratch + scratch_.banded)};
  }

  const Device& device_;
  WgradPlan plan_;
  WgradScratch scratch_;
  Kernel segments_;
  ChosenKernel<WgradTactic> main_;
  std::optional<Kernel> sum_;
};

}  // namespace

std::unique_ptr<WgradStep> make_wgrad(const Device& device, const WgradProblem& problem,
                                      std::string_view tactic, Chooser chooser) {
  return std::make_unique<Wgrad>(device, problem, tactic, chooser);
}

}  // namespace moiety::cuda
