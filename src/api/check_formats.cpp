#include "src/api/check_formats.h"

#include "src/api/guard.h"
#include "src/api/quantized.h"

namespace moiety::api {
namespace {

constexpr Types kBytes{DType::uint8, DType::int8, DType::e8m0, DType::e4m3};

Storage alignment_of(const Tensor& a, const Tensor& b) {
  const auto addresses = reinterpret_cast<uintptr_t>(a.data) | reinterpret_cast<uintptr_t>(b.data);
  return addresses % kVectorBytes == 0 ? Storage::row_major : Storage::strided;
}

i32 require_length(const char* what, double bytes, const char* remedy) {
  if (bytes > kMaxExtent)
    fail(MOIETY_BAD_VALUE, what, " would take over ", kMaxExtent, " bytes; expected ", remedy);
  return static_cast<i32>(bytes);
}

struct Lengths {
  i32 plain, swizzled;
};

Lengths lengths_for_host_shapes(const swizzle::Spec& spec, const swizzle::Params& p) {
  double plain = 0, swizzled = 0;
  for (i32 group = 0; group < p.groups; ++group) {
    const i64 rows = p.shapes(group, 0), columns = p.shapes(group, 1);
    if (lesser(rows, columns) < 0 || greater(rows, columns) > kMaxExtent) {
      fail(MOIETY_BAD_VALUE, "shapes[", group, "] is [", rows, ", ", columns,
           "]; expected extents from 0 to ", kMaxExtent);
    }
    const swizzle::Shape shape = swizzle::shape_of(spec, p, rows, columns);
    plain += static_cast<double>(swizzle::plain_bytes_of(spec, p, shape));
    swizzled += static_cast<double>(shape.padded_bytes());
  }
  const i32 longer = require_length("the scales of these shapes", swizzled, "fewer");
  return {static_cast<i32>(plain), longer};
}

// The tensors' rows follow each other in `scales`, which is [M,C].
void require_rows_of(const Tensor& scales, const swizzle::Params& p) {
  i64 rows = 0;
  for (i32 group = 0; group < p.groups; ++group) {
    rows += p.shapes(group, 0);
    if (const i64 blocks = ceil_div<i64>(p.shapes(group, 1), p.block); blocks != scales.shape[1]) {
      fail(MOIETY_BAD_VALUE, has_shape(scales), ", but shapes[", group, "] is [", p.shapes(group, 0), ", ",
           p.shapes(group, 1), "]; expected ", blocks, " columns for blocks of ", p.block,
           ", or flat scales");
    }
  }
  if (rows > scales.shape[0])
    fail(MOIETY_BAD_VALUE, has_shape(scales), "; expected at least ", rows, " rows, those of these shapes");
}

// The most that padding can make of compact scales: each tensor may have a single row of them.
i32 upper_bound(const swizzle::Spec& spec, const swizzle::Params& p, const Tensor& scales) {
  const i32 given = scales.shape[0];
  if (scales.rank == 2) {
    const double bands = given == 0 ? 0 : ceil_div(given, swizzle::kTileRows) + p.groups;
    return require_length("the default out",
                          bands * swizzle::kTileRows * round_up(scales.shape[1], swizzle::kTileBlocks),
                          "an out of your own");
  }
  if (spec.inverse || !p.compact) return given;
  return require_length("the default out",
                        1.0 * given * (spec.columnwise ? swizzle::kTileBlocks : swizzle::kTileRows),
                        "an out of your own");
}

}  // namespace

Call<ops::Dequantize> check(const moiety_dequantize_args& args, Phase phase) {
  Arguments read(phase);
  const formats::Quantized& w = required("w", args.w);
  const Tensor& stack = read.weights("w", {.quantized = args.w}, nullptr, {{"E", "N", "K"}}).stack;
  const auto [experts, n, k] = stack.shape;
  const Tensor model{.name = "out_dtype", .type = read_dtype("out_dtype", args.out_dtype, DType::none)};
  const bool typed = model.type != DType::none;
  const Tensor& out = read.output("out", args.out, typed ? Types::like(model) : kFloats,
                                  typed ? model.type : DType::fp32, {{experts, n, k}, {&stack}});
  require_dense(out);
  return {{stack.device, experts, n, k, out.type}, w.dequantizing(out.type, out.experts())};
}

template <bool kInverse>
Call<ops::Swizzle<kInverse>> check_swizzle(const moiety_swizzle_args& args, Phase phase) {
  if (args.block < 0 || args.block > kMaxExperts)
    fail(MOIETY_BAD_VALUE, "block is ", args.block, "; expected 1 to ", kMaxExperts);
  Arguments read(phase);
  const bool matrix = !kInverse && args.columnwise == 0 && args.scales != nullptr && args.scales->ndim == 2;
  const Tensor& scales = matrix ? read.input("scales", args.scales, kBytes, {{"M", "C"}})
                                : read.input("scales", args.scales, kBytes, {{"bytes"}});
  require_dense(scales);
  const Tensor& shapes = read.input_or_host("shapes", args.shapes, kIndices, {{"G", 2}});
  if (shapes.shape[0] > kMaxExperts)
    fail(MOIETY_BAD_VALUE, has_shape(shapes), "; expected at most ", kMaxExperts, " tensors");

  const swizzle::Spec spec{.inverse = kInverse, .columnwise = args.columnwise != 0};
  swizzle::Params params{.shapes = shapes.index_matrix(),
                         .groups = shapes.shape[0],
                         .block = args.block == 0 ? swizzle::kMicroBlock : static_cast<i32>(args.block),
                         .compact = args.compact != 0,
                         .shapes_on_host = shapes.device == Device::cpu,
                         .matrix_columns = matrix ? scales.shape[1] : 0};
  const Lengths lengths = params.shapes_on_host ? lengths_for_host_shapes(spec, params) : Lengths{};
  if (matrix && params.shapes_on_host) require_rows_of(scales, params);
  const i32 least_out = kInverse ? lengths.plain : lengths.swizzled;
  const Tensor& out =
      args.out != nullptr
          ? read.output("out", args.out, kBytes, scales.type, {{"bytes"}})
          : read.output("out", nullptr, kBytes, scales.type,
                        {{params.shapes_on_host ? least_out : upper_bound(spec, params, scales)}});
  require_dense(out);

  const Tensor& plain = kInverse ? out : scales;
  const Tensor& swizzled = kInverse ? scales : out;
  const auto require_room = [&](const Tensor& buffer, i32 least, const char* layout) {
    if (buffer.shape[0] >= least) return;
    fail(MOIETY_BAD_VALUE, has_shape(buffer), "; expected at least ", least, " bytes, the ", layout,
         " scales of these shapes");
  };
  if (!matrix) require_room(plain, lengths.plain, params.compact ? "compact" : "padded");
  require_room(swizzled, lengths.swizzled, "swizzled");
  params.plain = reinterpret_cast<u8*>(plain.data);
  params.swizzled = reinterpret_cast<u8*>(swizzled.data);
  params.plain_bytes = matrix
                           ? require_length("scales", 1.0 * scales.shape[0] * scales.shape[1], "fewer rows")
                           : plain.shape[0];
  params.swizzled_bytes = swizzled.shape[0];
  return {{scales.device, spec.columnwise, alignment_of(scales, out), out.type, out.shape[0]}, params};
}

template Call<ops::Swizzle<false>> check_swizzle<false>(const moiety_swizzle_args&, Phase);
template Call<ops::Swizzle<true>> check_swizzle<true>(const moiety_swizzle_args&, Phase);

Call<ops::QuantizeMxfp8> check(const moiety_mxfp8_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& x = read.input("x", args.x, kFloats, {{"M", "K"}});
  const i32 rows = x.shape[0];
  const i32 columns = x.shape[1];
  const Tensor& offsets = read.optional_input("offsets", args.offsets, kIndices, {{"E"}});
  if (offsets.shape[0] > kMaxExperts)
    fail(MOIETY_BAD_VALUE, has_shape(offsets), "; expected at most ", kMaxExperts, " groups");
  mxfp8::Params params{.x = x.matrix(),
                       .offsets = offsets.index_vector(),
                       .rows = rows,
                       .columns = columns,
                       .groups = args.offsets != nullptr ? offsets.shape[0] : 1};

  const mxfp8::Spec spec{.columnwise = args.columnwise != 0, .swizzled = args.swizzled != 0};
  const i32 padded = require_length(
      "the scales", 1.0 * params.bands() * static_cast<double>(band_bytes(spec, columns)), "a smaller x");
  const bool flat = spec.columnwise || spec.swizzled;
  const Tensor& values =
      read.output("values", args.values, {DType::e4m3}, DType::e4m3, {{rows, columns}, {&x}});
  const Types bytes{DType::uint8, DType::e8m0};
  const Tensor& scales = flat ? read.output("scales", args.scales, bytes, DType::uint8, {{padded}, {&x}})
                              : read.output("scales", args.scales, bytes, DType::uint8,
                                            {{rows, ceil_div(columns, mxfp8::kMicroBlock)}, {&x}});
  require_dense(scales);
  params.values = values.matrix();
  params.scales = reinterpret_cast<u8*>(scales.data);

  const bool aligned = storage_of(x) == Storage::row_major && storage_of(values) == Storage::row_major;
  return {{x.device, x.type, spec.columnwise, spec.swizzled, aligned ? Storage::row_major : Storage::strided,
           rows, columns, flat ? padded : 0},
          params};
}

}  // namespace moiety::api
