#include "src/tune/wgrad_workload.h"

#include <algorithm>
#include <cmath>

namespace moiety::tune {

WgradWorkload::WgradWorkload(const WgradProblem& problem)
    : Operands(problem.spec.accumulate), problem_(problem) {
  const auto& [spec, rows, groups, n, k, max_sms] = problem;
  const auto& [input, output, gathered, accumulate, dy, x, out, x_codes, in_bands] =
      spec;  // a new field may need an operand
  const i32 tokens = gathered_rows(rows, groups);
  // The sums of an average group have a deviation of 1.
  const float deviation =
      std::pow(std::max(static_cast<float>(rows) / static_cast<float>(groups), 1.0F), -0.25F);
  dy_ = filled(reserve(input, dy, gathered == Gathered::dy ? tokens : rows, n), normal(random(), deviation));
  x_ = filled(reserve(input, x, gathered == Gathered::x ? tokens : rows, k), normal(random(), deviation));
  out_ = reserve(output, out, n, k, groups);
  offsets_ = add_offsets(rows, groups);
  if (gathered != Gathered::neither) gather_ = add_gather(rows, groups);
}

WgradParams WgradWorkload::params(std::byte* base, int draw) const {
  const auto& [spec, rows, groups, n, k, max_sms] = problem_;
  return {
      .dy = dy_.in(base),
      .x = x_.in(base),
      .gather = spec.gathered != Gathered::neither ? reinterpret_cast<const i32*>(base + gather_) : nullptr,
      .offsets = {base + offsets_ + sizeof(i32) * draw * groups, 1, DType::int32},
      .out = {.first = out_.in(base), .expert_stride = out_.lines * out_.pitch},
      .rows = rows,
      .groups = groups,
      .n = n,
      .k = k};
}

std::vector<float> WgradWorkload::sample(const Reader& read) const {
  std::vector<float> all;
  for (const i64 line : sampled_lines(problem_.groups * out_.lines)) {
    const std::vector<float> values = out_.read_line(read, line);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

}  // namespace moiety::tune
