#include "src/formats/quantize.h"

#include <algorithm>
#include <vector>

#include "src/formats/arrange.h"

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
  return with(e2m1x2, e4m3, 1, kNvfp4Block, kWhole);
}

// Each expert's largest magnitude.
std::vector<float> measure(const Quantized& result, const Step<conversion::Params>& step,
                           conversion::Params params, Stream stream) {
  std::vector<float> peaks(params.experts);
  if (params.k == 0) return peaks;
  const FormatBackend& backend = *result.place().backend;
  std::vector<u32> rows(static_cast<size_t>(params.experts) * params.n);
  const Memory scratch = backend.allocate(std::span(rows).size_bytes());
  params.peaks = reinterpret_cast<u32*>(scratch.get());
  step.run(params, stream);
  backend.read(std::as_writable_bytes(std::span(rows)), scratch.get(), stream);

  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows[row] >= kFloatInfinity) {
      fail(MOIETY_BAD_VALUE, "w[", row / params.n, ", ", row % params.n, "] holds ",
           rows[row] == kFloatInfinity ? "an infinity" : "NaN", "; expected finite weights");
    }
    peaks[row / params.n] = greater(peaks[row / params.n], float_of(rows[row]));
  }
  return peaks;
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

Quantized quantize(const FloatWeights& w, const Recipe& recipe, Stream stream) {
  const FormatBackend& backend = *w.place.backend;
  backend.wait(stream);  // so that a capture is refused before anything is launched
  Quantized result(layout_for(w, recipe), w.place);
  if (w.experts == 0 || w.n == 0) return result;
  const auto step = backend.convert();
  step->load();
  const auto params = [&](Pass pass) { return result.params(pass, w.type, w.values); };

  std::vector<float> peaks = measure(result, *step, params(Pass::measure), stream);
  const auto write_by_expert = [&](const Grid& array, float largest) {
    for (float& peak : peaks) peak = greater(peak / largest, kSmallestNormal);
    if (array.columns > 0)
      backend.write(static_cast<std::byte*>(array.data), std::as_bytes(std::span(peaks)), stream);
  };
  if (recipe.format == Format::nvfp4)
    write_by_expert(result.scales().globals, largest_of(DType::e4m3) * largest_of(DType::e2m1x2));
  if (recipe.format == Format::fp8) {
    write_by_expert(result.scales().scales, largest_of(DType::e4m3));
  } else {
    step->run(params(Pass::choose_scales), stream);
  }
  step->run(params(Pass::encode), stream);
  backend.wait(stream);
  return arranged(result, backend.tensor_cores(), stream);
}

}  // namespace moiety::formats
