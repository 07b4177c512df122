// The C ABI's functions that make quantized weights.
#include "src/api/quantized.h"

#include "moiety/quantized.h"
#include "src/api/devices.h"
#include "src/api/guard.h"
#include "src/api/tensor.h"
#include "src/formats/assemble.h"
#include "src/formats/checkpoint.h"
#include "src/formats/file.h"
#include "src/formats/quantize.h"
#include "src/support/join.h"

namespace moiety::api {
namespace {

using formats::Checkpoint;
using formats::Quantized;

constexpr const char* kName = "QuantizedWeights";

formats::Place place_of(Device device) { return {device, &backend_of(device).formats()}; }

template <class Make>
moiety_status create(const char* operation, moiety_quantized** quantized, const Make& make) {
  return guard(operation, [&] {
    moiety_quantized*& handle = cleared("quantized", quantized);
    handle = new moiety_quantized{make()};
  });
}

Quantized quantize(const moiety_quantize_args& args) {
  const formats::Format format = formats::parse_format(&required("format", args.format));
  const bool single = args.w != nullptr && args.w->ndim == 2;
  const Tensor w = single ? as_stack(read_tensor("w", args.w, kFloats, {{"N", "K"}}))
                          : read_tensor("w", args.w, kFloats, {{"E", "N", "K"}});
  return formats::quantize({place_of(w.device), w.type, w.experts(), w.shape[0], w.shape[1], w.shape[2]},
                           {format, args.group_size, args.zero_points != 0}, args.stream);
}

// The names are those of the checkpoint's own tensors, for messages. A kind takes none that it does not name.
struct Kind {
  std::string_view name;
  const char* operation;
  Quantized (*import)(const Checkpoint&);
  const char *weights, *scales, *zeros, *groups, *global_scale, *shape;
};

constexpr auto kKinds = std::to_array<Kind>({
    {"fp8", "from_fp8", formats::from_fp8, "weight", "scale"},
    {"gptq", "from_gptq", [](const Checkpoint& given) { return formats::from_gptq(given, 1); }, "qweight",
     "scales", "qzeros", "g_idx"},
    {"gptq_v2", "from_gptq", [](const Checkpoint& given) { return formats::from_gptq(given, 2); }, "qweight",
     "scales", "qzeros", "g_idx"},
    {"awq", "from_awq", formats::from_awq, "qweight", "scales", "qzeros"},
    {"compressed_tensors", "from_compressed_tensors", formats::from_compressed_tensors, "weight_packed",
     "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_shape"},
    {"mxfp4", "from_mxfp4", formats::from_mxfp4, "blocks", "scales"},
    {"nvfp4", "from_nvfp4", formats::from_nvfp4, "weight", "weight_scale", nullptr, nullptr,
     "the global scale"},
    {"integers", "from_integers", formats::from_integers, "q", "scales", "zeros"},
});

const Kind& find_kind(std::string_view name) {
  const auto* const found = std::ranges::find(kKinds, name, &Kind::name);
  if (found == kKinds.end())
    fail(MOIETY_BAD_VALUE, "kind is '", name, "'; expected ",
         join(
             kKinds, [](const Kind& kind) { return kind.name; }, " or "));
  return *found;
}

// Importing only moves bits about, and does so on the host.
class Fetcher {
 public:
  Fetcher(const Kind& kind, Stream stream) : kind_(kind), stream_(stream) {}

  formats::Source operator()(const char* field, const char* name, const moiety_tensor* given) {
    if (given == nullptr) return {name};
    if (name == nullptr)
      fail(MOIETY_BAD_VALUE, field, " is given, but ", kind_.name, " has none; expected null");
    const Tensor tensor = read_any_rank(name, *given, kAnyType);
    const char* data = tensor.data;
    if (tensor.device != Device::cpu && !tensor.empty()) {
      const size_t bytes = tensor.end_byte - tensor.first_byte;
      const Memory& copy = copies_.emplace_back(formats::host().backend->allocate(bytes));
      place_of(tensor.device)
          .backend->read({copy.get(), bytes}, reinterpret_cast<const std::byte*>(data) + tensor.first_byte,
                         stream_);
      data = reinterpret_cast<const char*>(copy.get()) - tensor.first_byte;
    }
    return {name,
            data,
            tensor.type,
            {tensor.shape.begin(), tensor.shape.begin() + tensor.rank},
            {tensor.strides.begin(), tensor.strides.begin() + tensor.rank}};
  }

 private:
  const Kind& kind_;
  Stream stream_;
  std::vector<Memory> copies_;
};

i32 read_count(const char* name, i64 value) {
  if (value < 0) fail(MOIETY_BAD_VALUE, name, " is ", value, "; expected a positive number");
  return static_cast<i32>(lesser<i64>(value, kMaxExtent));
}

Quantized import(const Kind& kind, const moiety_checkpoint& given) {
  if (given.block_rows != 0 && given.block_columns == 0)
    fail(MOIETY_BAD_VALUE, "block_rows is given, but block_columns is not; expected both");
  Fetcher fetch(kind, given.stream);
  const Quantized on_host = kind.import(
      {.weights = fetch("weights", kind.weights, given.weights),
       .scales = fetch("scales", kind.scales, given.scales),
       .zeros = fetch("zeros", kind.zeros, given.zeros),
       .groups = fetch("groups", kind.groups, given.groups),
       .global_scale = fetch("global_scale", kind.global_scale, given.global_scale),
       .shape = fetch("shape", kind.shape, given.shape),
       .global_divides = given.global_divides != 0 || kind.name == "compressed_tensors",
       .bits = read_count("bits", given.bits),
       .block_rows = read_count("block_rows", given.block_rows),
       .block_columns =
           given.block_columns == -1 ? formats::kWhole : read_count("block_columns", given.block_columns)});
  return on_host.to(place_of(read_device(kind.weights, given.weights->device)));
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

Quantized select(const Quantized& from, moiety_indices experts, moiety_indices rows, moiety_range columns) {
  const formats::Layout& layout = from.layout();
  if (columns.first < 0 || columns.first > columns.end || columns.end > layout.k) {
    fail(MOIETY_BAD_VALUE, "the columns are ", columns.first, " to ", columns.end,
         "; expected a range within 0 to ", layout.k);
  }
  return formats::select(from,
                         {read_indices("experts", experts, layout.experts, kMaxExperts),
                          read_indices("rows", rows, layout.n, kMaxExtent), static_cast<i32>(columns.first),
                          static_cast<i32>(columns.end - columns.first)});
}

Quantized concatenate(const moiety_quantized* const* given, i64 count, i64 axis) {
  if (count < 1 || count > kMaxExtent)
    fail(MOIETY_BAD_VALUE, "there are ", count, " parts; expected 1 to ", kMaxExtent);
  if (axis != 0 && axis != 1)
    fail(MOIETY_BAD_VALUE, "axis is ", axis, "; expected 0 for experts, or 1 for rows");
  std::vector<Quantized> parts;
  for (const moiety_quantized* part : std::span(&required("parts", given), count))
    parts.push_back(required("a part", part));
  return formats::concatenate(parts, static_cast<int>(axis));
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

moiety_status moiety_quantized_import(const moiety_checkpoint* checkpoint, moiety_quantized** quantized) {
  const api::Kind* kind = nullptr;
  const moiety_status status = api::guard(api::kName, [&] {
    api::cleared("quantized", quantized);
    kind = &api::find_kind(&required("kind", api::whole("checkpoint", checkpoint).kind));
  });
  if (kind == nullptr) return status;
  return api::create(kind->operation, quantized, [&] { return api::import(*kind, *checkpoint); });
}

moiety_status moiety_quantized_to(const moiety_quantized* from, const char* device,
                                  moiety_quantized** quantized) {
  return api::create(api::kName, quantized, [&] {
    const std::optional<api::Device> parsed = api::parse_device(&required("device", device));
    if (!parsed) moiety::fail(MOIETY_BAD_VALUE, "device is '", device, "'; expected cpu or cuda:N");
    return required("from", from).to(api::place_of(*parsed));
  });
}

moiety_status moiety_quantized_select(const moiety_quantized* from, moiety_indices experts,
                                      moiety_indices rows, moiety_range columns,
                                      moiety_quantized** quantized) {
  return api::create(api::kName, quantized,
                     [&] { return api::select(required("from", from), experts, rows, columns); });
}

moiety_status moiety_quantized_concatenate(const moiety_quantized* const* parts, int64_t count, int64_t axis,
                                           moiety_quantized** quantized) {
  return api::create("concatenate", quantized, [&] { return api::concatenate(parts, count, axis); });
}

moiety_status moiety_quantized_save(const moiety_quantized* quantized, const char* path) {
  return api::guard(
      "save", [&] { moiety::formats::save(required("quantized", quantized), &required("path", path)); });
}

moiety_status moiety_quantized_load(const char* path, moiety_quantized** quantized) {
  return api::create("load", quantized, [&] { return moiety::formats::load(&required("path", path)); });
}

void moiety_quantized_destroy(moiety_quantized* quantized) { delete quantized; }

moiety_status moiety_quantized_describe(const moiety_quantized* quantized, moiety_quantized_info* info) {
  return api::guard(api::kName,
                    [&] { required("info", info) = api::info_of(required("quantized", quantized)); });
}
