#include "src/cuda/tensor_maps.h"

#include <array>

#include "src/cuda/driver.h"

namespace moiety::cuda {
namespace {

using namespace wgmma;

struct Dimension {
  i64 extent;
  i64 stride_bytes;  // ignored for the innermost, which is contiguous
  int box;
};

// Packed units are copied as they lie, in the widest elements: a box has at most 256 in a row.
constexpr int kUnitElementBytes = 8;

// Dimensions come innermost first. Operands are swizzled as widely as their box.
template <size_t kRank>
void encode(TensorMap& map, void* base, int element_bytes, const Dimension (&dimensions)[kRank],
            CUtensorMapL2promotion promotion) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  std::array<cuuint64_t, kRank> extents{}, strides{};
  std::array<cuuint32_t, kRank> box{}, steps{};
  for (size_t i = 0; i < kRank; ++i) {
    extents[i] = dimensions[i].extent;
    strides[i] = dimensions[i].stride_bytes;
    box[i] = dimensions[i].box;
    steps[i] = 1;
  }
  const bool units = element_bytes == kUnitElementBytes;
  const auto type = units                ? CU_TENSOR_MAP_DATA_TYPE_UINT64
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = units                                 ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : box[0] * element_bytes == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B
                                                             : CU_TENSOR_MAP_SWIZZLE_64B;
  check(driver().cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map), type, kRank, base,
                                        extents.data(), strides.data() + 1, box.data(), steps.data(),
                                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to TMA");
}

// Weights that leave L2 first make room for the activations, which then never travel to memory and back. But
// once those overflow L2 anyway, their write-backs only get in the way of the reads.
bool should_stream_weights(const GemmSpec& spec, const GemmParams& p, const DeviceProfile& device) {
  const double x_columns = spec.gather ? 0 : p.k;  // gathered rows repeat, top_k times each
  return p.rows * (x_columns * bytes_of(spec.input) +
                   1.0 * p.columns * (spec.requantizes ? 1 : bytes_of(spec.output))) <=
         1.1 * device.l2_bytes;
}

// As much as memory delivers during a sort. That pays if most groups have rows, but so few that reading the
// weights is all the work. Separate weights are found through a table, which is not yet there.
i32 guessed_depth(const GemmSpec& spec, const wgmma::Tactic& tactic, const GemmParams& p,
                  const DeviceProfile& device) {
  constexpr double kSortSeconds = 4e-6;
  if (!spec.gather || p.rows < p.groups || p.rows / p.groups > 2 * kTokenStep || p.w.table != nullptr)
    return 0;
  const int blocks = device.sms * tactic.blocks_per_sm;
  const double stage_bytes = 1.0 * weight_bytes(spec, tactic.weight_rows()) * blocks / tactic.token_parts();
  return std::min(
      p.k, static_cast<i32>(kSortSeconds * device.memory_bytes_per_second / stage_bytes) * stage_depth(spec));
}

// With wide fetches a miss brings the next box's line too, while their DRAM page is open. That pays only if
// the two lines belong to the same row, and the second is not evicted before its turn.
CUtensorMapL2promotion fetch_width(bool wide, const void* base, i64 pitch_bytes) {
  const bool aligned =
      (reinterpret_cast<u64>(base) | static_cast<u64>(pitch_bytes)) % (2 * kCacheLineBytes) == 0;
  return wide && aligned ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
}

// See ptx::expert_digits.
std::pair<Dimension, Dimension> expert_dimensions(const Experts& experts, i32 groups, int element_bytes) {
  constexpr i64 kAddressSpace = i64{1} << 57;
  if (experts.table != nullptr)
    return {{kHighDigitBytes / kLowDigitBytes, kLowDigitBytes, 1},
            {kAddressSpace / kHighDigitBytes, kHighDigitBytes, 1}};
  const i64 expert_bytes =
      groups > 1 ? experts.expert_stride * element_bytes : kLowDigitBytes;  // a lone one's may be 0
  return {{std::max(groups, 1), expert_bytes, 1}, {1, kHighDigitBytes, 1}};
}

void encode_units(TensorMap& map, const GemmSpec& spec, const GemmParams& p) {
  const Matrix& units = p.w.first;
  const int elements = spec.unit().bytes() / kUnitElementBytes;
  encode(map, units.data, kUnitElementBytes,
         {{elements, 0, elements},
          {ceil_div(p.n, packed::kRows), units.row_stride, weight_box_rows(spec) / packed::kRows},
          {ceil_div(p.k, packed::kDepth), units.column_stride, 1},
          {p.groups, p.w.expert_stride, 1}},
         CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

void encode_weights(TensorMap& map, const GemmSpec& spec, const GemmParams& p, bool streams) {
  if (spec.form.is_packed()) return encode_units(map, spec, p);
  const Matrix& w = p.w.first;
  const int bytes = bytes_of(spec.weights());
  const Dimension rows{p.n, w.row_stride * bytes, weight_box_rows(spec)};
  const Dimension depth{p.k, w.column_stride * bytes, kRowBytes / bytes};
  const bool row_major = spec.w_storage == Storage::row_major;
  const auto [low, high] = expert_dimensions(p.w, p.groups, bytes);
  const Dimension& outer = row_major ? rows : depth;
  encode(map, w.data, bytes, {row_major ? depth : rows, outer, low, high},
         fetch_width(streams, w.data, outer.stride_bytes));
}

}  // namespace

Arguments wgmma_arguments(const GemmSpec& spec, const wgmma::Tactic& tactic, const GemmParams& p,
                          const DeviceProfile& device) {
  Arguments args{.params = p,
                 .streams_weights = should_stream_weights(spec, p, device),
                 .guessed_depth = guessed_depth(spec, tactic, p, device)};
  encode_weights(args.weights, spec, p, args.streams_weights);
  if (!spec.gather) {
    const int bytes = bytes_of(spec.input);
    const i64 row_bytes = p.x.row_stride * bytes;
    encode(args.tokens, p.x.data, bytes, {{p.k, 0, kRowBytes / bytes}, {p.rows, row_bytes, kTokenStep}},
           fetch_width(true, p.x.data, row_bytes));
  }
  if (tactic.slices > 0 && !spec.requantizes) {
    const i64 row_bytes = p.out.row_stride * kElementBytes;
    const int slice = tactic.slice_tokens;
    encode(args.out, p.out.address(spec.output, -slice, 0), kElementBytes,
           {{p.columns, 0, kBlockRows}, {slice, row_bytes, slice}, {p.rows + 1, row_bytes, 1}},
           CU_TENSOR_MAP_L2_PROMOTION_NONE);
  }
  return args;
}

void add_tensor_maps(wgrad::Arguments& args, const WgradSpec& spec, const wgrad::WgmmaTactic& tactic) {
  constexpr int kBox = wgrad::kBoxColumns, kRows = wgrad::WgmmaTactic::kDepth;
  const i64 row_bytes = args.b.row_stride * kElementBytes;
  encode(args.b_map, args.b.data, kElementBytes,
         {{args.n, 0, kBox},
          {kRows, row_bytes, kRows},
          {std::max(args.rows, 1), row_bytes, 1},
          {1, kLowDigitBytes, 1}},
         fetch_width(true, args.b.data, row_bytes));
  if (tactic.slices == 0) return;

  const Matrix& out = args.out.first;
  const i64 line_bytes =
      (spec.out_storage == Storage::row_major ? out.row_stride : out.column_stride) * kElementBytes;
  const auto [inner, outer] =
      wgrad::runs_along_m(spec) ? std::pair(args.m, args.n) : std::pair(args.n, args.m);
  const auto [low, high] = expert_dimensions(args.out, args.groups, kElementBytes);
  encode(args.out_map, out.data, kElementBytes, {{inner, 0, kBox}, {outer, line_bytes, kBox}, low, high},
         CU_TENSOR_MAP_L2_PROMOTION_NONE);
}

}  // namespace moiety::cuda
