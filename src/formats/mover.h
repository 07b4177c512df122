// Runs the passes of kernels/common/formats/transfer.h on one device, and keeps the scratch memory that they
// read.
#pragma once

#include <optional>
#include <vector>

#include "src/formats/quantized.h"

namespace moiety::formats {

// Indexed by Part.
using StoredArrays = std::array<StoredArray, kPlainParts>;

// An array that the weights lack reads as the values that it stands for.
StoredArrays stored_arrays(const Quantized& weights);

// Only `upload`, `read`, `read_row` and `find` wait for the stream.
class Mover {
 public:
  Mover(Place place, const Context& context) : place_(place), context_(context) {}

  Place place() const { return place_; }

  // New weights with the values of `from`.
  Quantized make(const Layout& layout, const StoredArrays& from);
  // Each block of `to` must lie within one of `from`. The window that starts at row 0 must come first.
  void fill(const Quantized& to, const StoredArrays& from, const transfer::Window& window);
  void fill(const Quantized& to, const StoredArrays& from) {
    fill(to, from, {to.layout().experts, to.layout().n, 0, true});
  }

  // The first integer that is not as expected, in `rows` of each expert from `first_row` on.
  std::optional<transfer::Task> find(const StoredArray& array, i32 experts, i32 rows,
                                     transfer::Expected expected, i32 first_row = 0);

  // A copy on the device, which lives as long as this object.
  template <class T>
  T* upload(std::span<const T> values) {
    return reinterpret_cast<T*>(upload_bytes(std::as_bytes(values)));
  }
  void read(std::span<std::byte> to, const void* from) const {
    place_.backend->read(to, static_cast<const std::byte*>(from), context_.stream);
  }
  // Each expert's first row of integers.
  std::vector<i32> read_row(const StoredArray& array, i32 experts);

 private:
  void sort_columns(const Quantized& to, i32 experts);
  void zero(const Grid& array, i32 experts);
  std::byte* upload_bytes(std::span<const std::byte> bytes);
  void run(const transfer::Params& params);

  Place place_;
  Context context_;
  std::unique_ptr<Step<transfer::Params>> step_;  // made on first use
  std::vector<Memory> scratch_;
};

}  // namespace moiety::formats
