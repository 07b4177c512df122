#include "src/tune/workload.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "src/ops/shapes.h"

namespace moiety::tune {
namespace {

// Zeros would draw less power than real data, and so run at a higher clock. The pattern is a prime number of
// cache lines, so that it starts at another place in each row.
constexpr size_t kPatternBytes = 1021 * size_t{kCacheLineBytes};
constexpr double kPopularitySpread = 0.4;  // of the mean
constexpr i64 kSampledLines = 128;
// Valid for every kind, and tame.
constexpr ActivationParams kActivation{.alpha = 1, .beta = 1, .limit = 7};

// A GEMM is not told its layer's top-k, which is how often each row of x is gathered. This fits most models.
i32 gathered_rows(const GemmProblem& problem) {
  return ceil_div(problem.rows, std::clamp(problem.groups / 4, 1, 8));
}

}  // namespace

Workload::Workload(const GemmProblem& problem) : problem_(problem) {
  const auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w,
               out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes] =
      problem.spec;  // a new field may need an operand
  const auto& [spec, rows, groups, n, k, max_sms, batch_invariant] = problem;
  // The sums have a deviation of 1.
  x_ = random_numbers(reserve(input, x, gather ? gathered_rows(problem) : rows, k), 1);
  w_ = random_numbers(reserve(input, w, n, k, groups), 1 / std::sqrt(static_cast<float>(k)));
  out_ = reserve(output, out, rows, problem.columns());

  const auto term = [&](DType type, i64 term_rows, i64 columns) {
    return type == DType::none ? Array{}
                               : random_numbers(reserve(type, Storage::row_major, term_rows, columns), 1);
  };
  alpha_ = term(alpha, 1, groups);
  bias_ = term(bias, groups, n);
  row_bias_ = term(row_bias, rows, n);
  row_scale_ = term(row_scale, 1, rows);
  x_scale_ = term(x_scale, 1, rows);
  expert_activation_ = term(expert_activation, groups, 3);
  offsets_ = add_indices(draw_offsets());
  if (gather) gather_ = add_indices(draw_gather());
}

Workload::Array Workload::reserve(DType type, Storage storage, i64 rows, i64 columns, i64 count) {
  const auto [lines, length] =
      storage == Storage::column_major ? std::pair(columns, rows) : std::pair(rows, columns);
  // One element more puts most lines off any boundary.
  const i64 pitch = ops::padded_stride(type, length, kVectorBytes) + (storage == Storage::strided ? 1 : 0);
  const size_t bytes = count * lines * pitch * bytes_of(type);
  return {{layout_.reserve<std::byte>(bytes).offset, bytes}, type, storage, lines, length, pitch};
}

Workload::Array Workload::random_numbers(const Array& array, float deviation) {
  std::vector<std::byte> pattern(std::min(array.span.bytes, kPatternBytes));
  std::normal_distribution<float> normal(0, deviation);
  for (i64 i = 0; i < std::ssize(pattern) / bytes_of(array.type); ++i) {
    store_float(array.type, pattern.data(), i, normal(random_));
  }
  inputs_.push_back({array.span, std::move(pattern)});
  return array;
}

size_t Workload::add_indices(const std::vector<i32>& indices) {
  const auto bytes = std::as_bytes(std::span(indices));
  const size_t offset = layout_.reserve<i32>(indices.size()).offset;
  inputs_.push_back({{offset, bytes.size()}, {bytes.begin(), bytes.end()}});
  return offset;
}

// For each draw, groups get a popularity, and then rows fall to them by chance.
std::vector<i32> Workload::draw_offsets() {
  constexpr double kShape = 1 / (kPopularitySpread * kPopularitySpread);
  std::gamma_distribution<double> gamma(kShape);
  std::vector<double> popularity(problem_.groups), from_here_on(problem_.groups);
  std::vector<i32> offsets;
  for (int draw = 0; draw < kDraws; ++draw) {
    std::ranges::generate(popularity, [&] { return gamma(random_); });
    std::partial_sum(popularity.rbegin(), popularity.rend(), from_here_on.rbegin());
    i32 end = 0;
    for (i32 group = 0; group + 1 < problem_.groups; ++group) {
      end += std::binomial_distribution<i32>(problem_.rows - end,
                                             popularity[group] / from_here_on[group])(random_);
      offsets.push_back(end);
    }
    offsets.push_back(problem_.rows);
  }
  return offsets;
}

std::vector<i32> Workload::draw_gather() {
  std::uniform_int_distribution<i32> any_row(0, gathered_rows(problem_) - 1);
  std::vector<i32> gather(problem_.rows);
  std::ranges::generate(gather, [&] { return any_row(random_); });
  return gather;
}

Matrix Workload::Array::in(std::byte* base) const {
  if (type == DType::none) return {};
  return storage == Storage::column_major ? Matrix{base + span.offset, 1, pitch}
                                          : Matrix{base + span.offset, pitch, 1};
}

GemmParams Workload::params(std::byte* base, int draw) const {
  return {.x = x_.in(base),
          .gather = problem_.spec.gather ? reinterpret_cast<const i32*>(base + gather_) : nullptr,
          .w = {.first = w_.in(base), .expert_stride = w_.lines * w_.pitch},
          .offsets = {base + offsets_ + sizeof(i32) * draw * problem_.groups, 1, DType::int32},
          .out = out_.in(base),
          .alpha = {alpha_.in(base).data, 1},
          .bias = bias_.in(base),
          .row_bias = row_bias_.in(base),
          .row_scale = {row_scale_.in(base).data, 1},
          .activation = kActivation,
          .x_scale = {x_scale_.in(base).data, 1},
          .expert_activation = expert_activation_.in(base),
          .rows = problem_.rows,
          .groups = problem_.groups,
          .n = problem_.n,
          .k = problem_.k,
          .columns = problem_.columns()};
}

// In every type the first makes a number near 1, which can be added to, and the second makes NaN.
u8 Workload::poison() const { return problem_.spec.accumulate ? 0x3f : 0xff; }

std::vector<Workload::Span> Workload::samples() const {
  const i64 count = std::min(out_.lines, kSampledLines);
  const size_t element_bytes = bytes_of(out_.type);
  std::vector<Span> spans;
  for (i64 i = 0; i < count; ++i) {
    const i64 line = i * (out_.lines - 1) / std::max<i64>(count - 1, 1);
    spans.push_back({out_.span.offset + line * out_.pitch * element_bytes, out_.length * element_bytes});
  }
  return spans;
}

}  // namespace moiety::tune
