// The C ABI's functions that show the arrays of quantized weights, or wrap the caller's.
#include <algorithm>
#include <vector>

#include "src/api/overlap.h"
#include "src/api/quantized.h"
#include "src/formats/fields.h"
#include "src/support/join.h"

namespace moiety::api {
namespace {

using formats::KeptLayout;
using formats::kPartNames;
using formats::Quantized;

// Few array libraries have dtypes for e8m0 or for pairs.
DType shown_type(DType type) { return is_paired(type) || type == DType::e8m0 ? DType::uint8 : type; }

std::vector<size_t> parts_in(const formats::Arrays& arrays) {
  std::vector<size_t> parts;
  for (size_t part = 0; part < arrays.size(); ++part) {
    if (arrays[part].present()) parts.push_back(part);
  }
  return parts;
}

moiety_layout public_layout(const KeptLayout& kept) {
  const formats::Layout& layout = kept.layout;
  moiety_layout result{
      .format =
          describe(layout.format).data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
      .shape = {layout.experts, layout.n, layout.k}};
  text_of(kept).copy(result.text, sizeof(result.text) - 1);
  const formats::Arrays arrays = arrays_of(layout, kept.form());
  for (const size_t part : parts_in(arrays)) {
    const Grid& array = arrays[part];
    result.arrays[result.count++] = {
        kPartNames[part], public_dtype(shown_type(array.type)), {layout.experts, array.rows, array.columns}};
  }
  return result;
}

Quantized from_tensors(const KeptLayout& kept, const moiety_tensor* given, i64 count) {
  const formats::Arrays arrays = arrays_of(kept.layout, kept.form());
  const std::vector<size_t> parts = parts_in(arrays);
  if (count != std::ssize(parts) || given == nullptr) {
    fail(MOIETY_BAD_VALUE, "there are ", given == nullptr ? 0 : count, " tensors; expected ", parts.size(),
         ": ", join(parts, [](size_t part) { return kPartNames[part]; }));
  }
  std::vector<Tensor> tensors;
  Quantized::Addresses addresses{};
  for (const size_t part : parts) {
    const Grid& array = arrays[part];
    const Types types{array.type, is_narrow(array.type) ? DType::uint8 : array.type};
    const Tensor tensor = read_tensor(kPartNames[part], given + tensors.size(), types,
                                      {{kept.layout.experts, array.rows, array.columns}});
    require_dense(tensor);
    for (const Tensor& earlier : tensors) {
      require_device(tensor, earlier);
      if (overlap(tensor, earlier))
        fail(MOIETY_BAD_VALUE, tensor.name, " overlaps ", earlier.name, "; expected memory of its own");
    }
    addresses[part] = tensors.emplace_back(tensor).data;
  }
  return Quantized::over(kept, place_of(tensors[0].device), addresses);
}

Quantized view(const Quantized& from, moiety_range experts) {
  if (experts.first < 0 || experts.first > experts.end || experts.end > from.layout().experts) {
    fail(MOIETY_BAD_VALUE, "the experts are ", experts.first, " to ", experts.end,
         "; expected a range within 0 to ", from.layout().experts);
  }
  return from.view(static_cast<i32>(experts.first), static_cast<i32>(experts.end - experts.first));
}

}  // namespace

bool overlap(const Quantized& weights, const Tensor& tensor) {
  return std::ranges::any_of(weights.arrays(), [&](const Grid& array) {
    const auto begin = reinterpret_cast<intptr_t>(array.data);
    if (begin == 0 || begin >= end_of(tensor)) return false;
    const i64 matrix = i64{array.rows} * array.columns;
    const i64 bytes = weights.layout().experts * matrix * bytes_of(array.type);
    return begin + bytes > begin_of(tensor) &&
           overlap(Tensor{.data = static_cast<char*>(array.data),
                          .type = array.type,
                          .rank = 3,
                          .shape = {weights.layout().experts, array.rows, array.columns},
                          .strides = {matrix, array.columns, 1},
                          .end_byte = bytes},
                   tensor);
  });
}

}  // namespace moiety::api

namespace api = moiety::api;
using api::required;
using moiety::formats::parse_layout;

moiety_status moiety_quantized_layout(const moiety_quantized* quantized, moiety_layout* layout) {
  return api::guard(api::kQuantizedName, [&] {
    required("layout", layout) = api::public_layout(required("quantized", quantized).kept_layout());
  });
}

moiety_status moiety_layout_parse(const char* text, moiety_layout* layout) {
  return api::guard("QuantizedLayout", [&] {
    required("layout", layout) = api::public_layout(parse_layout(&required("text", text)));
  });
}

moiety_status moiety_quantized_tensors(const moiety_quantized* quantized,
                                       void* addresses[MOIETY_LAYOUT_ARRAYS]) {
  return api::guard(api::kQuantizedName, [&] {
    void** next = &required("addresses", addresses);
    for (const moiety::Grid& array : required("quantized", quantized).arrays()) {
      if (array.present()) *next++ = array.data;
    }
  });
}

moiety_status moiety_quantized_from_tensors(const char* layout, const moiety_tensor* tensors, int64_t count,
                                            moiety_quantized** quantized) {
  return api::create("from_tensors", quantized, [&] {
    return api::from_tensors(parse_layout(&required("layout", layout)), tensors, count);
  });
}

moiety_status moiety_quantized_view(const moiety_quantized* from, moiety_range experts,
                                    moiety_quantized** quantized) {
  return api::create(api::kQuantizedName, quantized,
                     [&] { return api::view(required("from", from), experts); });
}

moiety_status moiety_quantized_hold(moiety_quantized* quantized, void* owner, void (*release)(void* owner)) {
  return api::guard(api::kQuantizedName, [&] {
    if (release == nullptr) moiety::fail(MOIETY_BAD_VALUE, "release is null; expected a function");
    std::shared_ptr<void> held(owner, release);
    required("quantized", quantized).hold(std::move(held));
  });
}
