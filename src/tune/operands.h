// Made-up operands to measure with, laid out in one block of memory. It needs no GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "src/tune/bench.h"
#include "src/tune/numbers.h"

namespace moiety::tune {

class Operands {
 public:
  // A part of the block.
  struct Span {
    size_t offset, bytes;
  };
  // A span that holds `pattern` over and over.
  struct Fill {
    Span span;
    std::vector<std::byte> pattern;
  };

  using Reader = std::function<void(std::span<std::byte> to, size_t offset)>;

  virtual ~Operands() = default;

  // The block must be aligned as a workspace is.
  size_t bytes() const { return bytes_; }
  const std::vector<Fill>& inputs() const { return inputs_; }

  virtual Span output() const = 0;
  // What each byte of the output holds before a launch that is checked. In every type the first makes a
  // number near 1, which can be added to, and the second makes NaN.
  u8 poison() const { return accumulates_ ? 0x3f : 0xff; }
  // The values of whole rows or columns of the output, from its first to its last.
  virtual std::vector<float> sample(const Reader& read) const = 0;

 protected:
  // Matrices of one shape, back to back. Each is `lines` rows, or columns if it is column-major.
  struct Array {
    Span span;
    DType type;
    Storage storage;
    i64 lines, length, pitch;

    Matrix in(std::byte* base) const;
    std::vector<float> read_line(const Reader& read, i64 line) const;
  };

  explicit Operands(bool accumulates) : accumulates_(accumulates) {}

  Array reserve(DType type, Storage storage, i64 rows, i64 columns, i64 count = 1);
  Array filled(const Array& array, const Draw& draw);
  void add_input(Fill fill) { inputs_.push_back(std::move(fill)); }
  // Each returns where its indices start. There are kDraws sets of offsets, one after another.
  size_t add_offsets(i32 rows, i32 groups);
  size_t add_gather(i32 rows, i32 groups);

  // How many rows the operand has that `rows` are gathered from.
  static i32 gathered_rows(i32 rows, i32 groups);
  // Up to 128 of them, evenly spaced.
  static std::vector<i64> sampled_lines(i64 lines);

  std::mt19937& random() { return random_; }
  size_t add_indices(const std::vector<i32>& indices);

 private:
  Span take(size_t bytes);

  bool accumulates_;
  std::mt19937 random_;
  size_t bytes_ = 0;
  std::vector<Fill> inputs_;
};

}  // namespace moiety::tune
