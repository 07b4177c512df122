#include "src/formats/source.h"

#include <algorithm>

#include "src/backend/names.h"
#include "src/support/error.h"
#include "src/support/join.h"

namespace moiety::formats {

bool Stack::is_dense() const {
  if (std::ranges::count(shape, 0) > 0) return true;
  return listed.on_host.empty() && (shape[2] == 1 || strides[2] == 1) &&
         (shape[1] == 1 || strides[1] == shape[2]) &&
         (shape[0] == 1 || strides[0] == i64{shape[1]} * shape[2]);
}

StoredArray Stack::stored(i32 k, i32 block_rows, i32 block_columns) const {
  const i64 bytes = moiety::bytes_of(type);
  return {.data = data,
          .table = listed.on_device,
          .expert_stride = strides[0] * bytes,
          .row_stride = strides[1] * bytes,
          .column_stride = strides[2] * bytes,
          .encoding = Encoding::elements,
          .type = type,
          .columns = k,
          .block_rows = block_rows,
          .block_columns = block_columns};
}

i32 unpacked_extent(const Source& source, i32 packed, i32 per_element) {
  if (packed > kMaxExtent / per_element)
    fail(MOIETY_BAD_VALUE, source.has_shape(), "; expected at most ", kMaxExtent, " values along an axis");
  return packed * per_element;
}

std::string Source::has_shape() const {
  return concat(name, " has shape [", join(shape, [](i32 extent) { return std::to_string(extent); }), "]");
}

void Source::require_type(std::initializer_list<DType> types) const {
  if (!present()) fail(MOIETY_BAD_VALUE, name, " is missing; expected a tensor");
  if (std::ranges::count(types, type) > 0) return;
  fail(MOIETY_BAD_TYPE, name, " has dtype ", ops::describe(type), "; expected ",
       join(
           types, [](DType each) { return ops::describe(each); }, " or "));
}

Companions::Companions(const Source& weights, const char* form) : source_(weights) {
  if (weights.shape.size() != 2 && weights.shape.size() != 3)
    fail(MOIETY_BAD_VALUE, weights.has_shape(), "; expected [E, ", form, "], or [", form, "] for one expert");
  stack_.shape[0] = stacked() ? weights.shape[0] : 1;
  if (experts() > kMaxExperts)
    fail(MOIETY_BAD_VALUE, weights.has_shape(), "; expected at most ", kMaxExperts, " experts");
  stack_ = view(weights, {-1, -1});
}

std::string Companions::shape_text(std::initializer_list<i32> extents) const {
  return concat("[", stacked() ? concat(experts(), ", ") : "",
                join(extents, [](i32 extent) { return extent < 0 ? "any" : std::to_string(extent); }), "]");
}

void Companions::refuse(const Source& source, const std::string& expected) const {
  fail(MOIETY_BAD_VALUE, source.has_shape(), ", but ", source_.has_shape(), "; expected ", expected);
}

// `extents` are the last of the three axes.
Stack Companions::view(const Source& source, std::initializer_list<i32> extents) const {
  const size_t first = stacked() ? 1 : 0;
  const auto matches = [](i32 given, i32 expected) { return expected < 0 || given == expected; };
  if (source.shape.size() != first + extents.size() || (stacked() && source.shape[0] != experts()) ||
      !std::equal(source.shape.begin() + static_cast<i64>(first), source.shape.end(), extents.begin(),
                  matches)) {
    refuse(source, shape_text(extents));
  }
  Stack stack{
      source.data, source.listed, source.type, {experts(), 1, 1}, {stacked() ? source.strides[0] : 0, 0, 0}};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    stack.shape[3 - extents.size() + axis] = source.shape[first + axis];
    stack.strides[3 - extents.size() + axis] = source.strides[first + axis];
  }
  return stack;
}

Stack Companions::matrices(const Source& source, i32 rows, i32 columns) const {
  return view(source, {rows, columns});
}

Stack Companions::vectors(const Source& source, i32 length) const { return view(source, {length}); }

Stack Companions::row_values(const Source& source, i32 rows, bool halves) const {
  if (std::ranges::all_of(source.shape, [](i32 extent) { return extent == 1; }))
    return {source.data, source.listed, source.type, {experts(), 1, 1}, {}};
  if (stacked() && source.shape == std::vector{experts()}) return view(source, {});
  const size_t rank = source.shape.size() - (stacked() ? 1 : 0);
  const i32 length = rank == 1 ? source.shape.back() : -1;
  const bool fits = length == 1 || length == rows || (halves && length == 2 && rows % 2 == 0);
  if (!fits || (stacked() && source.shape[0] != experts())) {
    refuse(source, concat("one value, ", stacked() ? "one for each expert, " : "",
                          halves ? shape_text({2}) + " for the two halves, " : "", "or ", shape_text({rows}),
                          " for the rows"));
  }
  return vectors(source, length).transposed();
}

}  // namespace moiety::formats
