// The C ABI's function that reads a checkpoint's tensors.
#include <deque>

#include "src/api/quantized.h"
#include "src/formats/checkpoint.h"
#include "src/support/join.h"

namespace moiety::api {
namespace {

using formats::Checkpoint;
using formats::Quantized;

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

// Reads a checkpoint's tensors, and brings those that lie elsewhere, such as a scale that is a number, to the
// device of its weights.
class Fetcher {
 public:
  Fetcher(const Kind& kind, const moiety_checkpoint& given, formats::Mover& mover)
      : kind_(kind), given_(given), mover_(mover) {}

  formats::Source operator()(const char* field, const char* name, const moiety_tensor* given) {
    if (given == nullptr) return {name};
    if (name == nullptr)
      fail(MOIETY_BAD_VALUE, field, " is given, but ", kind_.name, " has none; expected null");
    const Tensor first = read_any_rank(name, *given, kAnyType);
    std::vector<char*>& starts = starts_.emplace_back(1, first.data);
    for (i64 expert = 1; expert < given_.listed; ++expert)
      starts.push_back(read_like(first, given[expert], expert));
    if (first.device != mover_.place().device && !first.empty()) bring(first, starts);

    formats::Source source{name,
                           starts[0],
                           first.type,
                           {first.shape.begin(), first.shape.begin() + first.rank},
                           {first.strides.begin(), first.strides.begin() + first.rank}};
    if (given_.listed == 0) return source;
    if (first.rank == kMaxRank || (given == given_.weights && first.rank != 2))
      fail(MOIETY_BAD_VALUE, has_shape(first), " in a list; expected that of a single expert");
    source.shape.insert(source.shape.begin(), static_cast<i32>(given_.listed));
    source.strides.insert(source.strides.begin(), 0);
    source.listed = {starts, mover_.upload<char*>(starts)};
    return source;
  }

 private:
  static char* read_like(const Tensor& first, const moiety_tensor& given, i64 expert) {
    const Tensor own = read_any_rank(first.name, given, kAnyType);
    if (std::tie(own.device, own.type, own.rank, own.shape, own.strides) !=
        std::tie(first.device, first.type, first.rank, first.shape, first.strides)) {
      fail(MOIETY_BAD_VALUE, first.name, " of expert ", expert,
           " differs from the first; expected the same shape, strides, dtype and device");
    }
    return own.data;
  }

  // In one upload, however many they are.
  void bring(const Tensor& like, std::span<char*> starts) {
    if (given_.in_place != 0) {
      fail(MOIETY_BAD_VALUE, like.name, " is on ", describe(like.device), ", but ", kind_.weights, " is on ",
           describe(mover_.place().device),
           ", so it cannot be read in place; expected the same device, or a copy");
    }
    const size_t bytes = like.end_byte - like.first_byte;
    std::vector<std::byte> all(bytes * starts.size());
    for (size_t i = 0; i < starts.size(); ++i) {
      place_of(like.device)
          .backend->read(std::span(all).subspan(i * bytes, bytes),
                         reinterpret_cast<const std::byte*>(starts[i]) + like.first_byte, given_.stream);
    }
    char* const copy = reinterpret_cast<char*>(mover_.upload<std::byte>(all));
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = copy + i * bytes - like.first_byte;
  }

  const Kind& kind_;
  const moiety_checkpoint& given_;
  formats::Mover& mover_;
  std::deque<std::vector<char*>> starts_;
};

i32 read_count(const char* name, i64 value) {
  if (value < 0) fail(MOIETY_BAD_VALUE, name, " is ", value, "; expected a positive number");
  return static_cast<i32>(lesser<i64>(value, kMaxExtent));
}

void require_options_of(const Kind& kind, const moiety_checkpoint& given) {
  if (given.block_rows != 0 && given.block_columns == 0)
    fail(MOIETY_BAD_VALUE, "block_rows is given, but block_columns is not; expected both");
  if (given.listed < 0 || given.listed > kMaxExperts)
    fail(MOIETY_BAD_VALUE, "there are ", given.listed, " experts in a list; expected at most ", kMaxExperts);
  if (given.in_place != 0 && (kind.name != "fp8" || given.listed != 0))
    fail(MOIETY_BAD_VALUE, "these tensors cannot be read in place; expected stacked FP8 ones, or a copy");
  if (given.symmetric != 0 && !kind.name.starts_with("gptq"))
    fail(MOIETY_BAD_VALUE, "symmetric is set, but the kind is ", kind.name, "; expected gptq or gptq_v2");
  if (given.act_order != 0 && given.groups == nullptr)
    fail(MOIETY_BAD_VALUE, "act_order is set, but no tensor gives each column's group; expected one");
}

Quantized import(const Kind& kind, const moiety_checkpoint& given) {
  using formats::Symmetry;
  require_options_of(kind, given);
  const formats::Place place =
      place_of(given.weights != nullptr ? read_device(kind.weights, given.weights->device) : Device::cpu);
  const auto read = [&] {
    formats::Mover mover(place, {given.stream, given.allocator, given.allocator});
    Fetcher fetch(kind, given, mover);
    return kind.import({.mover = mover,
                        .weights = fetch("weights", kind.weights, given.weights),
                        .scales = fetch("scales", kind.scales, given.scales),
                        .zeros = fetch("zeros", kind.zeros, given.zeros),
                        .groups = fetch("groups", kind.groups, given.groups),
                        .global_scale = fetch("global_scale", kind.global_scale, given.global_scale),
                        .shape = fetch("shape", kind.shape, given.shape),
                        .global_divides = given.global_divides != 0 || kind.name == "compressed_tensors",
                        .bits = read_count("bits", given.bits),
                        .block_rows = read_count("block_rows", given.block_rows),
                        .block_columns = given.block_columns == -1
                                             ? formats::kWhole
                                             : read_count("block_columns", given.block_columns),
                        .symmetry = given.symmetric == 0  ? Symmetry::unknown
                                    : given.symmetric > 0 ? Symmetry::symmetric
                                                          : Symmetry::asymmetric,
                        .act_order = given.act_order != 0,
                        .in_place = given.in_place != 0});
  };
  return given.in_place != 0 ? read() : finished(place, given.stream, read);
}

}  // namespace
}  // namespace moiety::api

namespace api = moiety::api;

moiety_status moiety_quantized_import(const moiety_checkpoint* checkpoint, moiety_quantized** quantized) {
  moiety_checkpoint given{};
  const api::Kind* kind = nullptr;
  const moiety_status status = api::guard(api::kQuantizedName, [&] {
    api::cleared("quantized", quantized);
    given = api::whole("checkpoint", checkpoint);
    kind = &api::find_kind(&api::required("kind", given.kind));
  });
  if (kind == nullptr) return status;
  return api::create(kind->operation, quantized, [&] { return api::import(*kind, given); });
}
