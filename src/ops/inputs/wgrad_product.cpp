#include "src/ops/inputs/wgrad_product.h"

#include "kernels/common/formats/scale_layout.h"

namespace moiety::ops {
namespace {

using squares::Scaling;

using Offered = WgradProduct::Offered;

// A gathered row is mostly read from L2, and an offered one is only written.
double pass_bytes(const WgradProblem& plain, Offered offered) {
  const auto of = [&](bool is_gathered, bool is_offered, i32 columns) {
    return 1.0 * plain.rows * columns * (is_offered ? 1 : is_gathered ? 2 : 3);
  };
  return of(plain.spec.gathered == Gathered::dy, offered == Offered::dy, plain.n) +
         of(plain.spec.gathered == Gathered::x, offered == Offered::x, plain.k);
}

// In MXFP8 if that is the card's recipe, or else in bands, or else as it is.
WgradProblem fastest(const Backend& backend, const WgradProblem& plain, std::string_view tactic,
                     Offered offered) {
  const WgradSpec& spec = plain.spec;
  const Fp8Recipe recipe = backend.fp8_recipe();
  if (recipe == Fp8Recipe::none || bytes_of(spec.input) != 2 || spec.dy_storage != Storage::row_major ||
      spec.x_storage != Storage::row_major || plain.n % kVectorBytes != 0 || plain.k % kVectorBytes != 0)
    return plain;
  WgradProblem fp8 = plain;
  fp8.spec.input = fp8.spec.x_codes = DType::e4m3;
  fp8.spec.gathered = Gathered::neither;
  if (recipe == Fp8Recipe::micro && backend.gains(plain, fp8, pass_bytes(plain, Offered::neither), tactic))
    return fp8;
  fp8.spec.x_codes = DType::none;
  fp8.spec.in_bands = true;
  if (backend.gains(plain, fp8, pass_bytes(plain, offered), tactic)) return fp8;
  return plain;
}

}  // namespace

WgradProduct::WgradProduct(const Backend& backend, const WgradProblem& problem, bool may_quantize,
                           std::string_view tactic, Offered offered)
    : plain_(problem),
      problem_(may_quantize ? fastest(backend, problem, tactic, offered) : problem),
      offered_(is_in_bands() ? offered : Offered::neither) {}

void WgradProduct::add_steps(Steps& steps, const Names& names, std::string_view tactic,
                             bool writes_dy_by_rows) {
  const Backend& backend = steps.backend();
  const WgradProblem& problem = plain_;
  std::unique_ptr<WgradStep> wgrad = backend.wgrad(problem_, tactic);
  WorkspaceLayout layout;
  layout.reserve<std::byte>(wgrad->scratch_bytes());
  if (problem_ != plain_) {
    const bool in_bands = problem_.spec.in_bands;
    const size_t bands = most_bands(problem.rows, problem.groups);
    const auto operand = [&](const char* name, Gathered which, i32 columns, Scaling straight,
                             Scaling turned) {
      Operand made{{problem.spec.input, true, straight, in_bands ? turned : Scaling::micro},
                   columns,
                   problem.spec.gathered == which};
      made.codes = layout.reserve<u8>((in_bands ? bands * kBandRows : problem.rows) * columns);
      made.scales = layout.reserve<u8>(bands * made.band_scales() * (in_bands ? sizeof(float) : 1));
      if (offered_ != (which == Gathered::dy ? Offered::dy : Offered::x)) {
        made.step = steps.add(
            name, backend.squares({made.spec, problem.groups, problem.rows, columns, problem.max_sms}));
      }
      return made;
    };
    dy_ = operand(names.quantize_dy, Gathered::dy, problem.n,
                  writes_dy_by_rows ? Scaling::line : Scaling::absent, Scaling::line);
    x_ = operand(names.quantize_x, Gathered::x, problem.k, Scaling::absent, Scaling::square);
  }
  wgrad_ = steps.add(names.step, std::move(wgrad));
  bytes_ = layout.end();
}

i64 WgradProduct::Operand::band_scales() const {
  if (spec.turned == Scaling::micro)
    return scale_layout::Shape::of(kBandRows, columns, scale_layout::kMicroBlock, true).padded_bytes();
  return spec.turned == Scaling::line ? columns : ceil_div(columns, kFp8Block);
}

squares::Image WgradProduct::Operand::turned(std::byte* scratch) const {
  return {{{codes.in(scratch), spec.turns_codes() ? kBandRows : columns, 1}, i64{columns} * kBandRows},
          {{scales.in(scratch), 1, 1}, band_scales()}};
}

InputScales WgradProduct::Operand::quantize(Matrix& rows, const WgradParams& params,
                                            const squares::Image& straight, Stream stream) const {
  const squares::Image image = turned(static_cast<std::byte*>(params.scratch));
  const i32* const gather = gathered ? params.gather : nullptr;
  if (step != nullptr)
    step->run({{rows}, gather, params.offsets, params.groups, params.rows, columns, straight, image}, stream);
  rows = image.codes.first;
  if (spec.turns_codes()) return {.values = image.scales.first, .type = DType::fp32};
  return {.values = image.scales.first,
          .block_columns = scale_layout::kMicroBlock,
          .swizzled_bytes = static_cast<i32>(most_bands(params.rows, params.groups) * band_scales()),
          .type = DType::e8m0};
}

void WgradProduct::run(WgradParams params, Stream stream, const recode::Params& dy_by_rows) const {
  if (problem_ != plain_) {
    params.dy_scales = dy_.quantize(params.dy, params, {{dy_by_rows.out}, {dy_by_rows.out_scales}}, stream);
    params.x_scales = x_.quantize(params.x, params, {}, stream);
    params.swizzled = true;
  }
  wgrad_->run(params, stream);
}

}  // namespace moiety::ops
