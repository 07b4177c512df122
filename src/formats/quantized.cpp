#include "src/formats/quantized.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "src/cpu/formats.h"

namespace moiety::formats {
namespace {

bool is_aligned(const void* address, int bytes = kVectorBytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// An allocator promises only half of what such units need, though it nearly always gives more.
Memory allocate_in_order(const Context& context, const Place& place, size_t bytes) {
  static_assert(packed::kInOrderAlignment == 2 * kVectorBytes);
  if (Memory exact = context.allocate(place, bytes); is_aligned(exact.get(), packed::kInOrderAlignment))
    return exact;
  Memory wider = context.allocate(place, bytes + kVectorBytes);
  return {wider, wider.get() + (is_aligned(wider.get(), packed::kInOrderAlignment) ? 0 : kVectorBytes)};
}

// The form of arrays that already lie at `place`.
WeightForm form_at(const KeptLayout& kept, const Place& place) {
  const WeightForm usual = form_for(kept.layout, place.cores);
  if (kept.packed && place.cores == TensorCores::none) {
    fail(MOIETY_BAD_VALUE, "the layout is a GPU's packed one, but the tensors are on ",
         describe(place.device), "; expected them on a GPU with tensor cores");
  }
  if (kept.in_order && place.cores != TensorCores::fp4) {
    fail(MOIETY_BAD_VALUE, "the layout is that of compute capability 10.0 and later, but the tensors are on ",
         describe(place.device), ", which is older; expected weights that were moved there with `to`");
  }
  if (kept.packed) return kept.form();
  if (!usual.is_packed()) return usual;
  // A checkpoint's FP8 tensors may be read in place on any card, as plain FP8 tensors may.
  if (is_fp8(kept.layout.codes)) return {};
  fail(MOIETY_BAD_VALUE, "the layout is the plain one, but ", describe(place.device),
       " packs such weights; expected the layout and tensors of weights on that GPU");
}

}  // namespace

Place host() { return {ops::Device::cpu, &cpu::formats()}; }

Memory Context::allocate(const Place& place, size_t bytes) const {
  const moiety_allocator& allocator = place.is_host() ? cpu : gpu;
  if (allocator.allocate == nullptr) return place.backend->allocate(bytes);
  const moiety_device device = place.is_host() ? moiety_device{MOIETY_CPU, 0}
                                               : moiety_device{MOIETY_CUDA, static_cast<i32>(place.device)};
  void* const data = allocator.allocate(allocator.context, device, greater<size_t>(bytes, 1));
  if (data == nullptr)
    fail(MOIETY_OUT_OF_MEMORY, "the allocator could not give ", bytes, " bytes on ", describe(place.device));
  Memory memory(static_cast<std::byte*>(data), [allocator](std::byte* given) {
    if (allocator.release != nullptr) allocator.release(allocator.context, given);
  });
  if (!is_aligned(data))
    fail(MOIETY_BAD_VALUE, "the allocator gave the address ", data, "; expected a multiple of ",
         kVectorBytes);
  return memory;
}

Quantized::Quantized(const Layout& layout, WeightForm form, Place place)
    : layout_(layout), place_(place), form_(form), arrays_(arrays_of(layout, form)) {
  if (layout.experts > kMaxExperts)
    fail(MOIETY_BAD_VALUE, "there are ", layout.experts, " experts; expected at most ", kMaxExperts);
}

Quantized::Quantized(const Layout& layout, Place place, const Context& context)
    : Quantized(layout, form_for(layout, place.cores), place) {
  const auto memory = std::make_shared<std::array<Memory, kPartNames.size()>>();
  for (size_t part = 0; part < arrays_.size(); ++part) {
    if (!arrays_[part].present()) continue;
    const size_t bytes = bytes_of(layout, arrays_[part]);
    (*memory)[part] = form_.in_order && part == kUnits ? allocate_in_order(context, place, bytes)
                                                       : context.allocate(place, bytes);
    arrays_[part].data = (*memory)[part].get();
  }
  owners_ = memory;
}

Quantized Quantized::over(const KeptLayout& kept, Place place, const Addresses& addresses) {
  alignas(kVectorBytes) static std::byte nowhere;  // arrays have an address even if they are empty
  Quantized result(kept.layout, form_at(kept, place), place);
  for (size_t part = 0; part < addresses.size(); ++part) {
    if (result.arrays_[part].present())
      result.arrays_[part].data = addresses[part] != nullptr ? addresses[part] : &nowhere;
  }
  const int alignment = kept.in_order ? packed::kInOrderAlignment : kVectorBytes;
  for (const Part loaded : {kept.packed ? kUnits : kCodes, kOrder}) {
    if (result.form_.arrangement == Arrangement::plain || is_aligned(addresses[loaded], alignment)) continue;
    fail(MOIETY_BAD_VALUE, "the ", kPartNames[loaded], loaded == kOrder ? " is" : " are", " at address ",
         addresses[loaded], "; expected a multiple of ", alignment, ", for a GPU to read them in place");
  }
  return result;
}

size_t Quantized::bytes() const {
  size_t sum = 0;
  for (const Grid& array : arrays_) sum += bytes_of(layout_, array);
  return sum;
}

bool Quantized::overlaps(const Quantized& other) const {
  const auto meets = [&](const Grid& own, const Grid& theirs) {
    const auto a = reinterpret_cast<uintptr_t>(own.data), b = reinterpret_cast<uintptr_t>(theirs.data);
    return greater(a, b) < lesser(a + bytes_of(layout_, own), b + bytes_of(other.layout_, theirs));
  };
  return place_.device == other.place_.device && std::ranges::any_of(arrays_, [&](const Grid& own) {
           return std::ranges::any_of(other.arrays_, [&](const Grid& theirs) { return meets(own, theirs); });
         });
}

WeightScales Quantized::scales() const {
  const Bounds bounds{static_cast<u32*>(arrays_[kBounds].data), arrays_[kBounds].columns};
  ColumnOrder order = order_of(layout_, form_);
  order.data = static_cast<ColumnOrder::Entry*>(arrays_[kOrder].data);
  return {arrays_[kScales],
          arrays_[kZeros],
          arrays_[kGlobals],
          arrays_[kGroups],
          layout_.globals_divide,
          bounds,
          order};
}

Experts Quantized::experts() const {
  const Grid& array = arrays_[form_.is_packed() ? kUnits : kCodes];
  const i64 column_stride = form_.is_packed() ? packed::Unit{layout_.codes, form_}.bytes() : 1;
  return {.first = {array.data, array.columns, column_stride},
          .expert_stride = i64{array.rows} * array.columns};
}

dequantize::Params Quantized::dequantizing(DType type, const Experts& out) const {
  return {experts(), layout_.codes, form_, scales(), 0, out, type, layout_.experts, layout_.n, layout_.k};
}

Quantized Quantized::view(i32 first, i32 count) const {
  if (count == 0) {  // no form packs nothing
    Layout empty = layout_;
    empty.experts = 0;
    return over({empty}, place_, {});
  }
  Quantized result = *this;
  result.layout_.experts = count;
  for (Grid& array : result.arrays_) {
    const i64 expert_bytes = i64{array.rows} * array.columns * moiety::bytes_of(array.type);
    array.data = static_cast<char*>(array.data) + first * expert_bytes;
  }
  return result;
}

void Quantized::hold(std::shared_ptr<void> owner) {
  owners_ = std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{owners_, std::move(owner)});
}

}  // namespace moiety::formats
