#include "src/formats/quantize.h"

#include <cmath>
#include <vector>

namespace moiety::formats {
namespace {

using conversion::Pass;
using scale_layout::kMicroBlock;
using scale_layout::kNvfp4Block;

Layout usual_layout(Format format, i32 experts, i32 n, i32 k) {
  using enum DType;
  constexpr i32 kInt4Group = 128;
  const auto with = [&](DType codes, DType scales, i32 block_rows, i32 block_columns, i32 global_rows = 0) {
    return Layout{format, experts, n, k, codes, scales, none, block_rows, block_columns, global_rows};
  };
  switch (format) {
    case Format::fp8: return with(e4m3, fp32, kWhole, kWhole);
    case Format::fp8_channel: return with(e4m3, fp32, 1, kWhole);
    case Format::fp8_block: return with(e4m3, fp32, kFp8Block, kFp8Block);
    case Format::int8: return with(int8, fp32, 1, kWhole);
    case Format::int4: return with(int4x2, fp32, 1, kInt4Group);
    case Format::mxfp8: return with(e4m3, e8m0, 1, kMicroBlock);
    case Format::mxfp4: return with(e2m1x2, e8m0, 1, kMicroBlock);
    case Format::nvfp4: break;
  }
  Layout layout = with(e2m1x2, e4m3, 1, kNvfp4Block, kWhole);
  layout.globals_divide = true;  // as in compressed-tensors, whose files can then hold the same values
  return layout;
}

// Each row's largest magnitude.
std::vector<float> measure(const Quantized& result, const Step<conversion::Params>& step,
                           conversion::Params params, const Context& context) {
  std::vector<float> peaks(static_cast<size_t>(params.experts) * params.n);
  if (params.k == 0) return peaks;
  const Memory scratch = context.allocate(result.place(), std::span(peaks).size_bytes());
  params.peaks = reinterpret_cast<u32*>(scratch.get());
  step.run(params, context.stream);
  result.place().backend->read(std::as_writable_bytes(std::span(peaks)), scratch.get(), context.stream);

  for (size_t row = 0; row < peaks.size(); ++row) {
    if (std::isfinite(peaks[row])) continue;
    fail(MOIETY_BAD_VALUE, "w[", row / params.n, ", ", row % params.n, "] holds ",
         std::isinf(peaks[row]) ? "an infinity" : "NaN", "; expected finite weights");
  }
  return peaks;
}

// Fills a float32 array whose blocks are runs of whole rows, so that `largest` of each reaches its block's
// peak.
void write_by_rows(const Quantized& result, const Grid& array, std::span<const float> peaks, float largest,
                   bool divides, Stream stream) {
  const Layout& layout = result.layout();
  if (array.columns == 0) return;
  std::vector<float> values(static_cast<size_t>(layout.experts) * array.rows, kSmallestNormal);
  for (i32 expert = 0; expert < layout.experts; ++expert) {
    for (i32 row = 0; row < layout.n; ++row) {
      float& value = values[array.start_of(expert, row)];
      value = greater(value, peaks[i64{expert} * layout.n + row] / largest);
    }
  }
  for (float& value : values) value = divides ? 1 / value : value;
  result.place().backend->write(static_cast<std::byte*>(array.data), std::as_bytes(std::span(values)),
                                stream);
}

void require_roundable(const Layout& layout) {
  const char* const obstacle = layout.group_rows > 0 ? "act-order"
                               : layout.codes == DType::uint8 || layout.codes == DType::uint4x2
                                   ? "unsigned codes"
                               : layout.zeros != DType::none && layout.zeros != DType::int16 ? "added zeros"
                                                                                             : nullptr;
  if (obstacle == nullptr) return;
  fail(MOIETY_BAD_VALUE, "the weights have ", obstacle,
       ", which floats are not quantized to; expected a source that is quantized already");
}

}  // namespace

Layout layout_for(const FloatWeights& w, const Recipe& recipe) {
  Layout layout = usual_layout(recipe.format, w.experts, w.n, w.k);
  if (recipe.group_size < -1)
    fail(MOIETY_BAD_VALUE, "group_size is ", recipe.group_size,
         "; expected a positive one, or -1 for whole rows");
  const i32 group = recipe.group_size == 0    ? layout.block_columns
                    : recipe.group_size == -1 ? kWhole
                                              : static_cast<i32>(lesser<i64>(recipe.group_size, kWhole));
  if (recipe.format == Format::int8 || recipe.format == Format::int4) {
    layout.block_columns = group;
    if (group != kWhole) layout.scales = w.type;  // there are many, so they are as narrow as the weights were
    if (recipe.zero_points) layout.zeros = DType::int16;
  } else if (recipe.zero_points) {
    fail(MOIETY_BAD_VALUE, "zero_points is set, but the format is ", describe(recipe.format),
         "; expected int8 or int4");
  } else if (group != layout.block_columns) {
    fail(MOIETY_BAD_VALUE, "group_size is ", recipe.group_size, ", but ", describe(recipe.format),
         " has blocks of its own; expected none, or the format int8 or int4");
  }
  return layout;
}

Quantized quantize(const FloatWeights& w, const Layout& layout, const Context& context) {
  require_roundable(layout);
  const FormatBackend& backend = *w.place.backend;
  backend.wait(context.stream);  // so that a capture is refused before anything is launched
  // Only packed weights need arrays other than those that are filled here.
  const Quantized result(layout, form_for(layout, w.place.cores).is_packed() ? w.place.plain() : w.place,
                         context);
  if (w.experts == 0 || w.n == 0) return result;
  const auto step = backend.convert();
  step->load();
  const auto params = [&](Pass pass) {
    return conversion::Params{pass,           w.type, w.values, w.experts, w.n, w.k, result.arrays()[kCodes],
                              result.scales()};
  };

  const std::vector<float> peaks = measure(result, *step, params(Pass::measure), context);
  const auto& [scales, zeros, globals, groups, divides, bounds, order] = result.scales();
  if (globals.present()) {
    write_by_rows(result, globals, peaks, largest_of(layout.scales) * largest_of(layout.codes), divides,
                  context.stream);
  }
  // A task would take the whole of such a block.
  if (layout.format == Format::fp8 && layout.scales == DType::fp32 && scales.columns <= 1) {
    write_by_rows(result, scales, peaks, largest_of(layout.codes), false, context.stream);
  } else {
    step->run(params(Pass::choose_scales), context.stream);
  }
  step->run(params(Pass::encode), context.stream);
  return result;
}

}  // namespace moiety::formats
