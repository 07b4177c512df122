#include "src/ops/inputs/recoded_input.h"

#include <tuple>

namespace moiety::ops {
namespace {

// What one rewritten row takes. The room holds all the rows' codes, then their scales, and then their
// factors.
struct RowBytes {
  i64 codes = 0, scales = 0, factor;

  RowBytes(const recode::Spec& spec, i32 columns) : factor(spec.has_factors() ? sizeof(float) : 0) {
    const i64 padded = round_up<i64>(columns, recode::kLength), blocks = ceil_div<i64>(columns, kFp8Block);
    if (!spec.scales_only) codes = is_paired(spec.output) ? padded / 2 : padded * bytes_of(spec.output);
    if (spec.is_micro()) {
      scales = blocks * (kFp8Block / scale_layout::block_under(spec.scales));
    } else if (is_fp8(spec.output)) {
      scales = blocks * bytes_of(DType::fp32);
    }
  }

  size_t total() const { return codes + scales + factor; }
};

// The codes in which block-scaled MMA could take rows of the type `input`; or `none`.
DType micro_codes(const Projection& w, DType input) {
  if (!is_narrow(input)) return bytes_of(input) == 2 ? w.precision : DType::none;
  const bool goes_with_weights = is_paired(input) ? is_paired(w.codes) : w.form.scales == DType::e8m0;
  return goes_with_weights && w.input_fit != ScaleFit::none ? input : DType::none;
}

// The dtype and the scales with which FP8 MMA would take x; `none` if it cannot.
std::pair<DType, ScaleSpan> fp8_rows(const GemmSpec& spec, ScaleSpan span) {
  if (bytes_of(spec.input) == 2) return {DType::e4m3, span};
  if (!is_fp8(spec.input) || spec.x_scales == ScaleSpan::finer) return {};
  const bool by_row = spec.x_scales == ScaleSpan::none || spec.x_scales == ScaleSpan::row;
  return {spec.input, by_row ? ScaleSpan::row : ScaleSpan::block};
}

// Those to rewrite x to; `none` if no other would help.
std::pair<DType, ScaleSpan> wanted(const GemmSpec& spec, ScaleSpan span) {
  if (spec.form.is_packed() && is_narrow(spec.input)) return {DType::bf16, ScaleSpan::none};
  return spec.form.is_fp8() ? fp8_rows(spec, span) : std::pair<DType, ScaleSpan>{};
}

GemmProblem reading(GemmProblem gemm, std::pair<DType, ScaleSpan> rows) {
  std::tie(gemm.spec.input, gemm.spec.x_scales) = rows;
  gemm.spec.x_storage = Storage::row_major;
  return gemm;
}

std::optional<GemmProblem> block_scaled(const Projection& w, const GemmProblem& gemm) {
  const DType codes = micro_codes(w, gemm.spec.input);
  if (codes == DType::none || gemm.k % scale_layout::kMicroBlock != 0) return std::nullopt;
  return reading(gemm, {codes, ScaleSpan::micro});
}

// For weights that are decoded to FP8.
std::optional<GemmProblem> zipped(const Projection& w, const GemmProblem& gemm) {
  const auto rows = fp8_rows(gemm.spec, ScaleSpan::row);
  if (w.precision == DType::none || rows.first == DType::none || gemm.k % recode::kLength != 0)
    return std::nullopt;
  GemmProblem recoded = reading(gemm, rows);
  recoded.spec.x_zipped = true;
  return recoded;
}

// None if x is as good as it can be.
std::optional<GemmProblem> for_tensor_cores(const Backend& backend, const GemmProblem& gemm, ScaleSpan span) {
  const GemmSpec& given = gemm.spec;
  // A scale on the host is applied at another point than one in memory, which is what unaligned rows would
  // get.
  const bool insists = gemm.batch_invariant && given.form.is_fp8() && given.x_scales == ScaleSpan::none;
  if (given.codes == DType::none || (!insists && backend.has_tensor_cores_for(gemm, {}))) return std::nullopt;

  const GemmProblem recoded = reading(gemm, wanted(given, span));
  GemmProblem ordered = recoded;
  ordered.spec.form.sorted = false;  // an OrderedInput follows
  if (recoded.spec.input == DType::none || !backend.has_tensor_cores_for(ordered, {})) return std::nullopt;
  return recoded;
}

}  // namespace

RecodedInput::RecodedInput(const Backend& backend, const Projection& w, GemmProblem& gemm, ScaleSpan span,
                           std::string_view tactic, WeighedRows weighed_rows)
    : columns_(gemm.k) {
  std::optional<GemmProblem> recoded = in_precision(backend, w, gemm, tactic);
  // A batch-invariant call quantizes every batch alike.
  if (recoded && recoded->spec.x_zipped && weighed_rows && !is_fp8(gemm.spec.input) &&
      !gemm.batch_invariant) {
    const double pass_bytes = 1.0 * *weighed_rows * gemm.k * (bytes_of(gemm.spec.input) + 1);
    if (!backend.gains(gemm, *recoded, pass_bytes, tactic)) recoded.reset();
  }
  if (!recoded) recoded = for_tensor_cores(backend, gemm, span);
  if (!recoded && w.static_scale) recoded = reading(gemm, {gemm.spec.input, ScaleSpan::none});
  if (!recoded) return;
  spec_ = {gemm.spec.input, recoded->spec.input, recoded->spec.x_scales,
           gemm.spec.x_storage == Storage::row_major && gemm.k % recode::kLength == 0};
  spec_.zips = recoded->spec.x_zipped;
  if (spec_.is_micro()) {
    spec_.scales = w.form.scales;
    spec_.scales_only = !spec_.quantizes() && spec_.vectorized;
    if (spec_.scales_only && w.input_fit == ScaleFit::in_place) spec_ = {};
  }
  gemm = *recoded;
}

std::optional<GemmProblem> RecodedInput::in_precision(const Backend& backend, const Projection& w,
                                                      const GemmProblem& gemm, std::string_view tactic) {
  const std::optional<GemmProblem> recoded = w.form.in_order ? block_scaled(w, gemm) : zipped(w, gemm);
  return recoded && backend.has_tensor_cores_for(*recoded, tactic) ? recoded : std::nullopt;
}

void RecodedInput::insist(const GemmProblem& gemm) {
  const GemmSpec& spec = gemm.spec;
  if (!needed()) spec_ = {spec.input, spec.input, spec.x_scales, gemm.k % recode::kLength == 0};
}

size_t RecodedInput::quantized_bytes(const Projection& w, i64 rows) {
  if (!w.form.is_fp8() && w.precision == DType::none) return 0;
  if (!w.form.in_order) return rows * RowBytes({DType::bf16, DType::e4m3}, w.k).total();
  return rows * RowBytes({DType::bf16, w.precision, ScaleSpan::micro, true, w.form.scales}, w.k).total();
}

size_t RecodedInput::bytes(i32 rows) const { return rows * RowBytes(spec_, columns_).total(); }

recode::Params RecodedInput::redirect(GemmParams& gemm, i32 rows, std::byte* room) const {
  const RowBytes row(spec_, columns_);
  std::byte* const scales = room + rows * row.codes;
  const bool by_row = spec_.span != ScaleSpan::block && !spec_.is_micro();
  const recode::Params params{
      .x = gemm.x,
      .x_scales = gemm.x_scales,
      .offsets = gemm.offsets,
      .out = {room, row.codes / bytes_of(spec_.output), 1},
      .out_scales = {scales, by_row ? 1 : row.scales / bytes_of(spec_.scale_type()), by_row ? 0 : 1},
      .rows = rows,
      .columns = columns_,
      .groups = gemm.groups,
      .out_factors = spec_.has_factors() ? reinterpret_cast<float*>(scales + rows * row.scales) : nullptr};
  if (!spec_.scales_only) gemm.x = params.out;
  gemm.x_scales = {};
  gemm.x_factors = params.out_factors;
  if (is_narrow(spec_.output)) {
    const i32 block = spec_.is_micro() ? scale_layout::block_under(spec_.scales) : kFp8Block;
    gemm.x_scales = {.values = params.out_scales,
                     .block_columns = by_row ? kMaxExtent : block,
                     .type = spec_.scale_type()};
  }
  return params;
}

}  // namespace moiety::ops
