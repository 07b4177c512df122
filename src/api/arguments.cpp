#include "src/api/arguments.h"

#include <algorithm>

#include "src/api/overlap.h"
#include "src/api/quantized.h"
#include "src/ops/core/workspace.h"

namespace moiety::api {
namespace {

bool same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.type == b.type && a.shape == b.shape && a.strides == b.strides;
}

CheckedWeights in_place(const Tensor& stack, Storage storage, const ops::Weights& weights) {
  if (!is_fp8(stack.type)) return {stack, storage, weights};
  return {stack, storage, weights, stack.type, {Arrangement::fp8_rows}, true};
}

}  // namespace

bool Arguments::Entry::overlaps(const Tensor& other) const {
  if (quantized != nullptr) return overlap(*quantized, other);
  return separate != nullptr ? separate->overlaps(other) : overlap(tensor, other);
}

Arguments::Arguments(const Arguments& held, Phase phase) : phase_(phase), count_(held.count_) {
  std::copy_n(held.entries_.begin(), count_, entries_.begin());
  for (const Entry& entry : std::span(entries_.data(), count_)) require_outside_workspace(entry);
}

void Arguments::require_outside_workspace(const Entry& entry) const {
  constexpr i32 kRowBytes = ops::kWorkspaceAlignment, kColumns = kRowBytes / sizeof(i32);
  const auto bytes = static_cast<i64>(phase_.workspace.size());
  const Tensor workspace{.data = reinterpret_cast<char*>(phase_.workspace.data()),
                         .type = DType::int32,
                         .rank = 2,
                         .shape = {static_cast<i32>(lesser<i64>(bytes / kRowBytes, kMaxExtent)), kColumns},
                         .strides = {kColumns, 1},
                         .end_byte = bytes};
  if (entry.overlaps(workspace))
    fail(MOIETY_BAD_VALUE, "the workspace overlaps ", entry.tensor.name, "; expected memory of its own");
}

const Tensor& Arguments::keep(const Tensor& tensor, const SeparateExperts* separate,
                              const moiety_quantized* quantized) {
  Entry& entry = entries_.at(count_++);
  entry = {tensor, separate, quantized};
  require_outside_workspace(entry);
  return entry.tensor;
}

const Tensor& Arguments::keep_on_device(const Tensor& tensor, const SeparateExperts* separate) {
  const Tensor& kept = keep(tensor, separate);
  require_device(kept, first());
  return kept;
}

const Tensor& Arguments::input(const char* name, const moiety_tensor* given, const Types& types,
                               const Shape& shape) {
  return keep_on_device(read_tensor(name, given, types, shape));
}

const Tensor& Arguments::optional_input(const char* name, const moiety_tensor* given, const Types& types,
                                        const Shape& shape) {
  return given == nullptr ? kAbsent : input(name, given, types, shape);
}

const Tensor& Arguments::keep_on_device_or_host(const Tensor& tensor) {
  return tensor.device == Device::cpu ? keep(tensor) : keep_on_device(tensor);
}

const Tensor& Arguments::optional_scalars(const char* name, const moiety_tensor* given) {
  return given == nullptr ? kAbsent : keep_on_device_or_host(read_flat(name, *given, kFloats));
}

const Tensor& Arguments::input_of_any_rank(const char* name, const moiety_tensor& given, const Types& types) {
  return keep_on_device(read_any_rank(name, given, types));
}

const Tensor& Arguments::input_or_host(const char* name, const moiety_tensor* given, const Types& types,
                                       const Shape& shape) {
  return keep_on_device_or_host(read_tensor(name, given, types, shape));
}

CheckedWeights Arguments::quantized(const char* name, const moiety_quantized& given, const Shape& shape) {
  const formats::Layout& layout = given.layout();
  require_shape(name, std::array<i64, 3>{layout.experts, layout.n, layout.k}, shape);
  const Tensor& stack = keep({.name = name,
                              .device = given.place().device,
                              .type = layout.codes,
                              .rank = 3,
                              .shape = {layout.experts, layout.n, layout.k}},
                             nullptr, &given);
  require_device(stack, first());
  const Storage storage =
      given.experts().first.row_stride % kVectorBytes == 0 ? Storage::row_major : Storage::strided;
  return {stack,        storage,      {given.experts(), {}, given.scales()},
          layout.codes, given.form(), formats::is_fp8(layout.format)};
}

CheckedWeights Arguments::weights(const char* name, const moiety_weights& given, const Tensor* model,
                                  const Shape& shape) {
  const int kinds =
      int{given.stacked != nullptr} + int{given.separate != nullptr} + int{given.quantized != nullptr};
  if (kinds != 1) {
    fail(MOIETY_BAD_VALUE, name, " has ", kinds,
         " of stacked, separate and quantized weights; expected exactly one");
  }
  if (given.quantized != nullptr) return quantized(name, *given.quantized, shape);
  const Types types = model == nullptr ? kFloats : Types::like(*model);
  if (given.separate != nullptr) {
    Tensor stack = given.separate->stack();
    stack.name = name;
    if (!is_fp8(stack.type)) types.check(name, public_dtype(stack.type));
    require_shape(name, std::array<i64, 3>{stack.shape[0], stack.shape[1], stack.shape[2]}, shape);
    return in_place(keep_on_device(stack, given.separate), given.separate->storage(),
                    given.separate->weights());
  }
  const Tensor& stack = input(name, given.stacked, or_fp8(types, given.stacked), shape);
  if (stack.shape[0] > kMaxExperts) {
    fail(MOIETY_BAD_VALUE, has_shape(stack), "; expected at most ", kMaxExperts, " experts");
  }
  return in_place(stack, storage_of(stack), {stack.experts()});
}

CheckedWeights Arguments::one_expert(const char* name, const moiety_weights& given, const Tensor& model,
                                     const Shape& shape) {
  const Extent* const extents = shape.extents.begin();
  if (given.quantized != nullptr || given.separate != nullptr)
    return weights(name, given, &model, {{1, extents[0], extents[1]}, shape.sources});
  const Tensor& tensor = input(name, given.stacked, or_fp8(Types::like(model), given.stacked), shape);
  return in_place(tensor, storage_of(tensor), {as_stack(tensor).experts()});
}

const Tensor& Arguments::output(const char* name, const moiety_tensor* given, const Types& types, DType usual,
                                const Shape& shape, const Tensor* may_be) {
  if (given == nullptr && !phase_.runs) return keep(dense_tensor(name, first().device, usual, shape));

  const std::span<const Entry> earlier(entries_.data(), count_);
  const Tensor& out = input(name, given, types, shape);
  if (overlaps_itself(out)) {
    fail(MOIETY_BAD_VALUE, has_shape(out),
         " and strides that make its elements overlap; expected an address for each");
  }
  for (const Entry& entry : earlier) {
    const auto& [other, separate, quantized] = entry;
    // An output that was left null has no memory yet.
    if (other.device != out.device || (other.data == nullptr && separate == nullptr && quantized == nullptr))
      continue;
    if (&other == may_be && same_view(other, out)) continue;
    if (entry.overlaps(out)) {
      fail(MOIETY_BAD_VALUE, name, " overlaps ", other.name, "; expected memory of its own",
           &other == may_be ? concat(", or exactly ", other.name) : "");
    }
  }
  return out;
}

const Tensor& Arguments::separate_output(const char* name, const SeparateExperts& given, const Types& types,
                                         const Shape& shape) {
  const std::span<const Entry> earlier(entries_.data(), count_);
  Tensor stack = given.stack();
  stack.name = name;
  types.check(name, public_dtype(stack.type));
  require_shape(name, std::array<i64, 3>{stack.shape[0], stack.shape[1], stack.shape[2]}, shape);
  const Tensor& out = keep_on_device(stack, &given);
  if (given.overlaps_itself())
    fail(MOIETY_BAD_VALUE, name, " has matrices whose elements overlap; expected an address for each");
  for (const Entry& other : earlier) {
    if (other.tensor.device == out.device && given.overlaps(other.tensor))
      fail(MOIETY_BAD_VALUE, name, " overlaps ", other.tensor.name, "; expected memory of its own");
  }
  return out;
}

void require_slots(const Tensor& slots) {
  if (slots.shape[1] > kMaxTopK) {
    fail(MOIETY_BAD_VALUE, has_shape(slots), "; expected a top-k of at most ", kMaxTopK);
  }
  if (i64{slots.shape[0]} * slots.shape[1] > kMaxExtent) {
    fail(MOIETY_BAD_VALUE, has_shape(slots), "; expected at most ", kMaxExtent, " elements");
  }
}

void require_pairs(const Tensor& stack, Activation kind) {
  if (is_gated(kind) && stack.shape[stack.rank - 2] % 2 != 0) {
    fail(MOIETY_BAD_VALUE, has_shape(stack), ", but the activation ", describe(kind),
         " is gated; expected an even number of rows for each expert");
  }
}

}  // namespace moiety::api
