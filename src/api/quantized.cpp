// The C ABI's functions that make quantized weights, or write them.
#include "src/api/quantized.h"

#include "src/formats/arrange.h"
#include "src/formats/assemble.h"
#include "src/formats/file.h"
#include "src/formats/quantize.h"

namespace moiety::api {
namespace {

using formats::Context;
using formats::Quantized;

Context read_context(const moiety_context* given) {
  if (given == nullptr) return {};
  const moiety_context context = whole("context", given);
  return {context.stream, context.cpu, context.gpu};
}

formats::FloatWeights read_floats(const moiety_tensor* given) {
  const bool single = given != nullptr && given->ndim == 2;
  const Tensor w = single ? as_stack(read_tensor("w", given, kFloats, {{"N", "K"}}))
                          : read_tensor("w", given, kFloats, {{"E", "N", "K"}});
  return {place_of(w.device), w.type, w.experts(), w.shape[0], w.shape[1], w.shape[2]};
}

Quantized quantize(const moiety_quantize_args& args) {
  const formats::Format format = formats::parse_format(&required("format", args.format));
  const formats::FloatWeights w = read_floats(args.w);
  const formats::Layout layout = formats::layout_for(w, {format, args.group_size, args.zero_points != 0});
  const Context context{args.stream, args.allocator, args.allocator};
  return finished(w.place, args.stream,
                  [&] { return formats::moved(formats::quantize(w, layout, context), w.place, context); });
}

void quantize_into(const Quantized& to, const formats::FloatWeights& w, const Context& context) {
  const formats::Layout& layout = to.layout();
  require_shape("w", std::array<i64, 3>{w.experts, w.n, w.k}, {{layout.experts, layout.n, layout.k}});
  const bool other_gpu = !to.place().is_host() && !w.place.is_host() && w.place.device != to.place().device;
  formats::copy(to, formats::quantize(w, layout, other_gpu ? Context{} : context), context);
}

Quantized move(const Quantized& from, const char* device, const Context& context) {
  const std::optional<Device> parsed = parse_device(device);
  if (!parsed) fail(MOIETY_BAD_VALUE, "device is '", device, "'; expected cpu or cuda:N");
  if (*parsed == from.place().device) return from;
  const formats::Place place = place_of(*parsed);
  return finished(place, context.stream, [&] { return formats::moved(from, place, context); });
}

std::span<const i64> read_indices(const char* name, moiety_indices given, i32 extent, i32 most) {
  if (given.count < 0 || given.count > most || (given.count > 0 && given.values == nullptr))
    fail(MOIETY_BAD_VALUE, "there are ", given.count, " ", name, "; expected an array of 0 to ", most);
  const std::span indices(given.values, given.count);
  for (const i64 index : indices) {
    if (index < 0 || index >= extent)
      fail(MOIETY_BAD_VALUE, "an index is ", index, ", but there are ", extent, " ", name,
           "; expected one of them");
  }
  return indices;
}

Quantized select(const Quantized& from, moiety_indices experts, moiety_indices rows, moiety_range columns,
                 const Context& context) {
  const formats::Layout& layout = from.layout();
  if (columns.first < 0 || columns.first > columns.end || columns.end > layout.k) {
    fail(MOIETY_BAD_VALUE, "the columns are ", columns.first, " to ", columns.end,
         "; expected a range within 0 to ", layout.k);
  }
  const formats::Selection selection{read_indices("experts", experts, layout.experts, kMaxExperts),
                                     read_indices("rows", rows, layout.n, kMaxExtent),
                                     static_cast<i32>(columns.first),
                                     static_cast<i32>(columns.end - columns.first)};
  return finished(from.place(), context.stream, [&] { return formats::select(from, selection, context); });
}

Quantized concatenate(const moiety_quantized* const* given, i64 count, i64 axis, const Context& context) {
  if (count < 1 || count > kMaxExtent)
    fail(MOIETY_BAD_VALUE, "there are ", count, " parts; expected 1 to ", kMaxExtent);
  if (axis != 0 && axis != 1)
    fail(MOIETY_BAD_VALUE, "axis is ", axis, "; expected 0 for experts, or 1 for rows");
  std::vector<Quantized> parts;
  for (const moiety_quantized* part : std::span(&required("parts", given), count))
    parts.push_back(required("a part", part));
  return finished(parts[0].place(), context.stream,
                  [&] { return formats::concatenate(parts, static_cast<int>(axis), context); });
}

moiety_quantized_info info_of(const Quantized& weights) {
  const formats::Layout& layout = weights.layout();
  return {.format = formats::describe(layout.format)
                        .data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
          .device = public_device(weights.place().device),
          .shape = {layout.experts, layout.n, layout.k},
          .block = {lesser(layout.block_rows, layout.n),
                    layout.group_rows > 0 ? 0 : lesser(layout.block_columns, layout.k)},
          .bytes = weights.bytes()};
}

}  // namespace
}  // namespace moiety::api

namespace api = moiety::api;
using api::required;

moiety_status moiety_quantize(const moiety_quantize_args* args, moiety_quantized** quantized) {
  return api::create("quantize", quantized, [&] { return api::quantize(api::whole("args", args)); });
}

moiety_status moiety_quantized_to(const moiety_quantized* from, const char* device,
                                  moiety_quantized** quantized) {
  return moiety_quantized_to_with(from, device, nullptr, quantized);
}

moiety_status moiety_quantized_to_with(const moiety_quantized* from, const char* device,
                                       const moiety_context* context, moiety_quantized** quantized) {
  return api::create(api::kQuantizedName, quantized, [&] {
    return api::move(required("from", from), &required("device", device), api::read_context(context));
  });
}

moiety_status moiety_quantized_select(const moiety_quantized* from, moiety_indices experts,
                                      moiety_indices rows, moiety_range columns,
                                      moiety_quantized** quantized) {
  return moiety_quantized_select_with(from, experts, rows, columns, nullptr, quantized);
}

moiety_status moiety_quantized_select_with(const moiety_quantized* from, moiety_indices experts,
                                           moiety_indices rows, moiety_range columns,
                                           const moiety_context* context, moiety_quantized** quantized) {
  return api::create(api::kQuantizedName, quantized, [&] {
    return api::select(required("from", from), experts, rows, columns, api::read_context(context));
  });
}

moiety_status moiety_quantized_concatenate(const moiety_quantized* const* parts, int64_t count, int64_t axis,
                                           moiety_quantized** quantized) {
  return moiety_quantized_concatenate_with(parts, count, axis, nullptr, quantized);
}

moiety_status moiety_quantized_concatenate_with(const moiety_quantized* const* parts, int64_t count,
                                                int64_t axis, const moiety_context* context,
                                                moiety_quantized** quantized) {
  return api::create("concatenate", quantized,
                     [&] { return api::concatenate(parts, count, axis, api::read_context(context)); });
}

moiety_status moiety_quantized_save(const moiety_quantized* quantized, const char* path) {
  return api::guard(
      "save", [&] { moiety::formats::save(required("quantized", quantized), &required("path", path)); });
}

moiety_status moiety_quantized_load(const char* path, moiety_quantized** quantized) {
  return moiety_quantized_load_with(path, nullptr, quantized);
}

moiety_status moiety_quantized_load_with(const char* path, const moiety_context* context,
                                         moiety_quantized** quantized) {
  return api::create("load", quantized, [&] {
    return moiety::formats::load(&required("path", path), api::read_context(context));
  });
}

moiety_status moiety_quantized_load_bytes(const void* content, size_t bytes, const moiety_context* context,
                                          moiety_quantized** quantized) {
  return api::create("load", quantized, [&] {
    return moiety::formats::load_bytes({&required("content", static_cast<const char*>(content)), bytes},
                                       api::read_context(context));
  });
}

moiety_status moiety_quantized_copy(const moiety_quantized* to, const moiety_quantized* from,
                                    const moiety_context* context) {
  return api::guard("copy_", [&] {
    moiety::formats::copy(required("to", to), required("from", from), api::read_context(context));
  });
}

moiety_status moiety_quantize_into(const moiety_quantized* to, const moiety_tensor* w,
                                   const moiety_context* context) {
  return api::guard("copy_", [&] {
    api::quantize_into(required("to", to), api::read_floats(w), api::read_context(context));
  });
}

void moiety_quantized_destroy(moiety_quantized* quantized) { delete quantized; }

moiety_status moiety_quantized_describe(const moiety_quantized* quantized, moiety_quantized_info* info) {
  return api::guard(api::kQuantizedName,
                    [&] { required("info", info) = api::info_of(required("quantized", quantized)); });
}
