#include "src/formats/arrange.h"

#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

namespace moiety::formats {
namespace {

using conversion::Pass;

std::vector<std::byte> read_array(const Quantized& weights, const Grid& array, Stream stream) {
  std::vector<std::byte> bytes(Quantized::bytes_of(weights.layout(), array));
  weights.place().backend->read(bytes, static_cast<const std::byte*>(array.data), stream);
  return bytes;
}

// NaN is the largest.
float peak_of(const Quantized& weights, const Grid& array, Stream stream) {
  if (!array.present()) return 0;
  const std::vector<std::byte> bytes = read_array(weights, array, stream);
  u32 peak = 0;
  for (i64 i = 0, count = std::ssize(bytes) / bytes_of(array.type); i < count; ++i)
    peak = greater(peak, bits_of(load_scale(array.type, bytes.data(), i)) & ~kFloatSign);
  return float_of(peak);
}

// See WeightScales::unit. Past the limits, ordinary weights beside the largest would underflow, or a code
// less its zero point would not be exact.
std::optional<float> unit_of(const Quantized& plain, Stream stream) {
  constexpr float kLeast = 0x1p-100F, kMost = 0x1p32F;
  const WeightScales scales = plain.scales();
  const float scale = peak_of(plain, scales.scales, stream);
  const float zero = peak_of(plain, scales.zeros, stream);
  const bool points = scales.zeros.type == DType::int16;
  const float most_zero = !points ? kMost : plain.layout().codes == DType::uint8 ? 256 : 128;
  if (!(scale <= kMost && zero <= most_zero)) return std::nullopt;
  return std::exp2(std::ceil(std::log2(greater(greater(scale, points ? 0 : zero / 128), kLeast))));
}

void run(Pass pass, const Quantized& plain, const Quantized& packed, Stream stream) {
  conversion::Params params = plain.params(pass, DType::none, {});
  params.form = packed.form();
  params.units = packed.experts();
  const auto step = plain.place().backend->convert();
  step->load();
  step->run(params, stream);
  plain.place().backend->wait(stream);
}

void widen_scales(const Quantized& plain, const Quantized& result, Stream stream) {
  const Grid scales = plain.scales().scales;
  const std::vector<std::byte> bytes = read_array(plain, scales, stream);
  std::vector<float> wide(bytes.size() / bytes_of(scales.type));
  for (i64 i = 0; i < std::ssize(wide); ++i) wide[i] = load_scale(scales.type, bytes.data(), i);
  plain.place().backend->write(static_cast<std::byte*>(result.scales().scales.data),
                               std::as_bytes(std::span(wide)), stream);
}

}  // namespace

WeightForm form_for(const Layout& layout, TensorCores cores) {
  const bool empty = layout.experts == 0 || layout.n == 0 || layout.k == 0;
  if (cores == TensorCores::none || empty || layout.group_rows > 0) return {};
  const bool has_zeros = layout.zeros != DType::none;
  const bool whole_rows = layout.block_columns >= layout.k;
  const bool by_row = whole_rows && !has_zeros;
  const bool factors = by_row || layout.global_rows > 0;

  if (cores == TensorCores::fp8 && is_fp8(layout.format) && is_fp8(layout.codes) && !has_zeros &&
      layout.global_rows == 0 && layout.k % kVectorBytes == 0) {
    const bool blocks = layout.block_columns == kFp8Block && layout.block_rows % kFp8StripRows == 0;
    if (blocks)
      return {.arrangement = Arrangement::fp8_blocks, .square_blocks = layout.block_rows % kFp8Block == 0};
    if (by_row) return {.arrangement = Arrangement::fp8_rows, .row_factors = true};
  }
  if (by_row) return {Arrangement::packed, factors};
  const i32 group = whole_rows ? packed::kDepth : std::gcd(layout.block_columns, packed::kDepth);
  const bool floats = is_fp8(layout.codes) || layout.codes == DType::e2m1x2;
  if (group < scale_layout::kNvfp4Block || (floats && has_zeros)) return {};
  return {Arrangement::packed, factors, layout.scales, layout.zeros, static_cast<u8>(group)};
}

Quantized arranged(const Quantized& plain, TensorCores cores, Stream stream) {
  const WeightForm form = form_for(plain.layout(), cores);
  const std::optional<float> unit = form.scales != DType::none ? unit_of(plain, stream) : 1;
  if (form.arrangement == Arrangement::plain || !unit) return plain;
  const Quantized result = plain.in_form(form, *unit);
  if (form.is_packed()) run(Pass::pack, plain, result, stream);
  if (result.scales().scales.type != plain.scales().scales.type && form.is_fp8())
    widen_scales(plain, result, stream);
  return result;
}

Quantized made_plain(const Quantized& weights) {
  const Quantized result = weights.in_form({}, 1);
  if (weights.form().is_packed()) run(Pass::unpack, result, weights, nullptr);
  return result;
}

}  // namespace moiety::formats
