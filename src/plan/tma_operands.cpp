#include "src/plan/tma_operands.h"

#include "kernels/common/tiles/weight_boxes.h"

namespace moiety::tma {

using namespace operand_tile;

// They are copied in the widest elements: a box has at most 256 in a row.
void encode_units(TensorMap& map, const GemmSpec& spec, const GemmParams& p, int first_byte,
                  const Launcher& launcher) {
  constexpr int kUnitElementBytes = 8;
  const Matrix& units = p.w.first;
  const int elements = (spec.unit().bytes() - first_byte) / kUnitElementBytes;
  const Dimension dimensions[] = {
      {elements, 0, elements},
      {ceil_div(p.stored_rows(spec), packed::kRows), units.row_stride, weight_box_rows(spec) / packed::kRows},
      {ceil_div(p.stored_columns(spec), packed::kDepth), units.column_stride, 1},
      {p.groups, p.w.expert_stride, 1}};
  launcher.encode(map, {static_cast<char*>(units.data) + first_byte, kUnitElementBytes, dimensions,
                        Swizzle::none, Fetch::line});
}

void encode_codes(TensorMap& map, const GemmSpec& spec, const GemmParams& p, bool spread,
                  const Launcher& launcher) {
  const Matrix& units = p.w.first;
  const int row_bytes = spec.unit().scales() / packed::kRows;
  const int width = spread ? packed::kDepth : row_bytes;
  const Dimension dimensions[] = {
      {width, 0, width},
      {packed::kRows, row_bytes, packed::kRows},
      {ceil_div(p.n, packed::kRows), units.row_stride, weight_box_rows(spec) / packed::kRows},
      {ceil_div(p.k, packed::kDepth), units.column_stride, 1},
      {p.groups, p.w.expert_stride, 1}};
  launcher.encode(map, {units.data, 1, dimensions, width == kRowBytes ? Swizzle::over_128 : Swizzle::over_64,
                        Fetch::line, spread});
}

// Weights that leave L2 first make room for the activations, which then never travel to memory and back. But
// once those overflow L2 anyway, their write-backs only get in the way of the reads.
bool should_stream_weights(const GemmSpec& spec, const GemmParams& p, i32 rows, const DeviceProfile& device) {
  const double x_bytes = spec.gather ? 0
                                     : 1.0 * input_elements(spec, p.k) *
                                           bytes_of(spec.input);  // gathered rows repeat, top_k times each
  return rows * (x_bytes + 1.0 * p.columns * (spec.requantizes ? 1 : bytes_of(spec.output))) <=
         1.1 * device.l2_bytes;
}

// As much as memory delivers during a sort. That pays if most groups have rows, but so few that reading the
// weights is all the work. Counts leave less to guess, so then it always pays. Separate weights are found
// through a table, which is not yet there.
i32 guessed_depth(const GemmSpec& spec, const GemmParams& p, i32 rows, double stage_bytes,
                  const DeviceProfile& device) {
  constexpr double kSortSeconds = 4e-6;
  const bool guesses_well = spec.gather && rows >= p.groups && rows / p.groups <= 2 * kTokenStep;
  if (!(guesses_well || spec.up_from_counts) || p.w.table != nullptr) return 0;
  return std::min(
      p.k, static_cast<i32>(kSortSeconds * device.memory_bytes_per_second / stage_bytes) * stage_depth(spec));
}

void encode_operand(TensorMap& map, void* base, int element_bytes,
                    std::initializer_list<Dimension> dimensions, Fetch fetch, const Launcher& launcher) {
  const bool whole_rows = dimensions.begin()->box * element_bytes == kRowBytes;
  launcher.encode(
      map, {base, element_bytes, dimensions, whole_rows ? Swizzle::over_128 : Swizzle::over_64, fetch});
}

void encode_weights(TensorMap& map, const GemmSpec& spec, const GemmParams& p, bool streamed,
                    const Launcher& launcher) {
  if (spec.is_block_scaled()) return encode_codes(map, spec, p, spreads_codes(spec), launcher);
  if (spec.form.is_packed()) return encode_units(map, spec, p, 0, launcher);
  const Matrix& w = p.w.first;
  const int bytes = bytes_of(spec.weights());
  const Dimension rows{p.stored_rows(spec), w.row_stride * bytes, weight_box_rows(spec)};
  const Dimension depth{p.stored_columns(spec), w.column_stride * bytes, kRowBytes / bytes};
  const bool row_major = spec.w_storage == Storage::row_major;
  const auto [low, high] = expert_dimensions(p.w, p.groups, bytes);
  const Dimension& outer = row_major ? rows : depth;
  encode_operand(map, w.data, bytes, {row_major ? depth : rows, outer, low, high},
                 streamed ? widest_fetch(w.data, outer.stride_bytes) : Fetch::line, launcher);
}

void encode_tokens(TensorMap& map, const GemmSpec& spec, const GemmParams& p, const Launcher& launcher) {
  const int bytes = bytes_of(spec.input);
  const i64 row_bytes = p.x.row_stride * bytes;
  encode_operand(map, p.x.data, bytes,
                 {{input_elements(spec, p.k), 0, kRowBytes / bytes}, {p.rows, row_bytes, kTokenStep}},
                 widest_fetch(p.x.data, row_bytes), launcher);
}

}  // namespace moiety::tma
