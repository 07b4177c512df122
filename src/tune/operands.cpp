#include "src/tune/operands.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/common/formats/scales.h"

namespace moiety::tune {
namespace {

// Zeros would draw less power than real data, and so run at a higher clock. The pattern is a prime number of
// cache lines, so that it starts at another place in each row.
constexpr size_t kPatternBytes = 1021 * size_t{kCacheLineBytes};
constexpr double kPopularitySpread = 0.4;  // of the mean
constexpr i64 kSampledLines = 128;
constexpr size_t kAlignment = 256;

}  // namespace

// A GEMM is not told its layer's top-k, which is how often each row is gathered. This fits most models.
i32 Operands::gathered_rows(i32 rows, i32 groups) { return ceil_div(rows, std::clamp(groups / 4, 1, 8)); }

std::vector<i64> Operands::sampled_lines(i64 lines) {
  const i64 count = std::min(lines, kSampledLines);
  std::vector<i64> sampled(count);
  for (i64 i = 0; i < count; ++i) sampled[i] = i * (lines - 1) / std::max<i64>(count - 1, 1);
  return sampled;
}

Operands::Span Operands::take(size_t bytes) {
  return {std::exchange(bytes_, bytes_ + round_up(bytes, kAlignment)), bytes};
}

Operands::Array Operands::reserve(DType type, Storage storage, i64 rows, i64 columns, i64 count) {
  if (is_paired(type)) columns = ceil_div<i64>(columns, 2);
  const auto [lines, length] =
      storage == Storage::column_major ? std::pair(columns, rows) : std::pair(rows, columns);
  // One element more puts most lines off any boundary.
  const i64 pitch =
      round_up<i64>(length, kVectorBytes / bytes_of(type)) + (storage == Storage::strided ? 1 : 0);
  const size_t bytes = count * lines * pitch * bytes_of(type);
  return {take(bytes), type, storage, lines, length, pitch};
}

Operands::Array Operands::filled(const Array& array, const Draw& draw) {
  const size_t elements = std::min(array.span.bytes, kPatternBytes) / bytes_of(array.type);
  inputs_.push_back({array.span, numbers(array.type, elements, draw)});
  return array;
}

size_t Operands::add_indices(const std::vector<i32>& indices) {
  const auto bytes = std::as_bytes(std::span(indices));
  const Span span = take(bytes.size());
  inputs_.push_back({span, {bytes.begin(), bytes.end()}});
  return span.offset;
}

// For each draw, groups get a popularity, and then rows fall to them by chance.
size_t Operands::add_offsets(i32 rows, i32 groups) {
  constexpr double kShape = 1 / (kPopularitySpread * kPopularitySpread);
  std::gamma_distribution<double> gamma(kShape);
  std::vector<double> popularity(groups), from_here_on(groups);
  std::vector<i32> offsets;
  for (int draw = 0; draw < kDraws; ++draw) {
    std::ranges::generate(popularity, [&] { return gamma(random_); });
    std::partial_sum(popularity.rbegin(), popularity.rend(), from_here_on.rbegin());
    i32 end = 0;
    for (i32 group = 0; group + 1 < groups; ++group) {
      end += std::binomial_distribution<i32>(rows - end, popularity[group] / from_here_on[group])(random_);
      offsets.push_back(end);
    }
    offsets.push_back(rows);
  }
  return add_indices(offsets);
}

size_t Operands::add_gather(i32 rows, i32 groups) {
  std::uniform_int_distribution<i32> any_row(0, gathered_rows(rows, groups) - 1);
  std::vector<i32> gather(rows);
  std::ranges::generate(gather, [&] { return any_row(random_); });
  return add_indices(gather);
}

Matrix Operands::Array::in(std::byte* base) const {
  if (type == DType::none) return {};
  return storage == Storage::column_major ? Matrix{base + span.offset, 1, pitch}
                                          : Matrix{base + span.offset, pitch, 1};
}

std::vector<float> Operands::Array::read_line(const Reader& read, i64 line) const {
  std::vector<std::byte> bytes(length * bytes_of(type));
  read(bytes, span.offset + line * pitch * bytes_of(type));
  std::vector<float> values(length);
  for (i64 i = 0; i < length; ++i) values[i] = load_scale(type, bytes.data(), i);
  return values;
}

}  // namespace moiety::tune
