#include "src/tune/gemm_workload.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "kernels/common/formats/transfer.h"
#include "kernels/common/tiles/operand_tile.h"

namespace moiety::tune {
namespace {

// Valid for every kind, and tame.
constexpr ActivationParams kActivation{.alpha = 1, .beta = 1, .limit = 7};

i32 blocks_in(i32 extent, i32 block) { return static_cast<i32>(ceil_div<i64>(extent, block)); }

// A dtype of x's scales, and the columns under each.
std::pair<DType, i32> example_of(const GemmSpec& spec) {
  switch (spec.x_scales) {
    case ScaleSpan::block: return {DType::fp32, kFp8Block};
    case ScaleSpan::narrow: return {DType::bf16, kMaxExtent};
    case ScaleSpan::finer: return {DType::e8m0, scale_layout::kMicroBlock};
    case ScaleSpan::micro: return {spec.form.scales, spec.form.group};
    default: return {DType::fp32, kMaxExtent};
  }
}

// One of the arrays of a plain matrix, into its packed units.
void pack(transfer::Pass pass, const Grid& from, const StoredArray& to, Bounds bounds) {
  if (!from.present()) return;
  const transfer::Params p{pass, StoredArray::dense(from, to.columns), to, {1, from.rows}, bounds};
  for (i32 row = 0; row < p.task_rows(); ++row) {
    for (i32 column = 0; column < p.task_columns(); ++column) transfer::run(p, {0, row, column});
  }
}

}  // namespace

GemmWorkload::GemmWorkload(const GemmProblem& problem)
    : Operands(problem.spec.accumulate), problem_(problem) {
  const auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w,
               out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes,
               preactivation, gradient, up_from_counts, joins_shared, lora, transposed, x_zipped] =
      problem.spec;  // a new field may need an operand
  const auto& [spec, rows, groups, n, k, max_sms, batch_invariant, expected_rows, shared] = problem;
  // The sums have a deviation of 1.
  const i32 x_rows = gather ? gathered_rows(rows, groups) : rows;
  const float w_deviation = 1 / std::sqrt(static_cast<float>(k));
  x_ = filled(reserve(input, x, x_rows, k), normal(random(), 1));
  if (x_scales != ScaleSpan::none) add_input_scales(x_rows);
  if (codes == DType::none) {
    w_ = filled(reserve(input, w, n, k, groups), normal(random(), w_deviation));
  } else {
    add_quantized_weights(w_deviation);
  }
  out_ = reserve(requantizes ? DType::e4m3 : output, out, rows,
                 is_gated(gradient.activation) ? 2 * n : problem.columns());
  if (requantizes)
    out_scales_ = reserve(DType::fp32, Storage::row_major, rows, blocks_in(problem.columns(), kFp8Block));

  const auto term = [&](DType type, i64 term_rows, i64 columns) {
    return type == DType::none
               ? Array{}
               : filled(reserve(type, Storage::row_major, term_rows, columns), normal(random(), 1));
  };
  alpha_ = term(alpha, 1, groups);
  bias_ = term(bias, groups, n);
  row_bias_ = term(row_bias, rows, n);
  row_scale_ = term(row_scale, 1, rows);
  x_scale_ = term(x_scale, 1, rows);
  expert_activation_ = term(expert_activation, groups, 3);
  preactivation_ = term(preactivation, rows, is_gated(gradient.activation) ? 2 * n : n);
  beta_ = term(gradient.beta, 1, groups);
  if (gradient.keeps_activation) kept_activation_ = reserve(output, Storage::row_major, rows, n);
  // No tactic has more than four parts for a panel of weights.
  if (gradient.sums_rows)
    row_sums_ =
        reserve(DType::fp32, Storage::row_major, rows, i64{4} * blocks_in(n, operand_tile::kPanelRows));
  offsets_ = add_offsets(rows, groups);
  if (gather) gather_ = add_gather(rows, groups);
}

void GemmWorkload::add_input_scales(i32 rows) {
  const auto [type, block] = example_of(problem_.spec);
  x_block_ = block;
  x_scales_ =
      filled(reserve(type, Storage::row_major, rows, blocks_in(problem_.k, x_block_)), near(random(), 1));
}

// The codes fill their range, and the outermost scales bring them to `deviation`. The spec does not describe
// the scales of plain weights, which get one for each row.
void GemmWorkload::add_quantized_weights(float deviation) {
  const GemmSpec& spec = problem_.spec;
  const WeightForm form = spec.form;
  const float scale = deviation / code_magnitude(spec.codes, form.zeros != DType::none);
  if (form.arrangement == Arrangement::fp8_blocks) {
    add_weight_scales(grids_.scales, kFp8Block, kFp8Block, scale);
  } else if (form.row_factors || form.arrangement == Arrangement::plain) {
    add_weight_scales(form.scales != DType::none ? grids_.globals : grids_.scales, 1, kMaxExtent, scale);
  }
  const bool scaled = w_scales_.type != DType::none;
  if (form.is_packed()) return add_packed_weights(scaled ? 1 : scale);
  w_ = filled(
      reserve(spec.codes, spec.w_storage, problem_.stored_rows(), problem_.stored_columns(), problem_.groups),
      scaled ? codes(random(), spec.codes) : normal(random(), deviation));
}

void GemmWorkload::add_weight_scales(Grid& grid, i32 block_rows, i32 block_columns, float typical) {
  const DType narrow = problem_.spec.form.narrow_scales;
  grid = {nullptr,
          blocks_in(problem_.stored_rows(), block_rows),
          blocks_in(problem_.stored_columns(), block_columns),
          block_rows,
          block_columns,
          narrow != DType::none ? narrow : DType::fp32};
  const i64 count = i64{problem_.groups} * grid.rows * grid.columns;
  w_scales_ = filled(reserve(grid.type, Storage::row_major, 1, count), near(random(), typical));
}

// The pattern is a prime number of strips, packed as real weights are.
void GemmWorkload::add_packed_weights(float typical_scale) {
  constexpr i32 kPatternStrips = 13, kPatternRows = kPatternStrips * packed::kRows;
  const packed::Unit unit = problem_.spec.unit();
  const i32 n = problem_.stored_rows(), k = problem_.stored_columns();
  const i64 strip_bytes = i64{unit.bytes()} * blocks_in(k, packed::kDepth);
  w_ = reserve(DType::uint8, Storage::row_major, blocks_in(n, packed::kRows), strip_bytes, problem_.groups);

  std::deque<std::vector<std::byte>> arrays;
  const auto plain = [&](DType type, i32 block, const Draw& draw) {
    if (type == DType::none) return Grid{};
    const i32 columns = blocks_in(k, block);
    void* const data = arrays.emplace_back(numbers(type, size_t{kPatternRows} * columns, draw)).data();
    return Grid{data, kPatternRows, columns, 1, block, type};
  };
  const Grid plain_codes = plain(unit.codes, is_paired(unit.codes) ? 2 : 1, codes(random(), unit.codes));
  const Draw point = zero_points(random(), unit.codes);
  const Draw added = [&] { return -typical_scale * point(); };
  const WeightScales scales{
      plain(unit.form.scales, unit.form.group, near(random(), typical_scale)),
      plain(unit.form.zeros, unit.form.group, unit.form.zeros == DType::int16 ? point : added)};

  std::vector<std::byte> pattern(kPatternStrips * strip_bytes);
  std::vector<i32> bounds(Bounds::kNanRows + blocks_in(std::max(kPatternRows, n), 32));
  const auto pack_array = [&](transfer::Pass pass, const Grid& from, i32 offset) {
    const Experts units{{pattern.data(), strip_bytes, unit.bytes()}};
    pack(pass, from, StoredArray::in_units(units, unit, k, offset, from.type),
         {reinterpret_cast<u32*>(bounds.data())});
  };
  pack_array(transfer::Pass::codes, plain_codes, 0);
  pack_array(transfer::Pass::values, scales.scales, unit.scales());
  pack_array(transfer::Pass::values, scales.zeros, unit.zeros());
  bounds_ = add_indices(bounds);
  pattern.resize(std::min(pattern.size(), w_.span.bytes));
  add_input({w_.span, std::move(pattern)});
}

GemmParams GemmWorkload::params(std::byte* base, int draw) const {
  Matrix w = w_.in(base);
  if (problem_.spec.form.is_packed()) w.column_stride = problem_.spec.unit().bytes();
  WeightScales w_scales = grids_;
  w_scales.bounds = {reinterpret_cast<u32*>(base + bounds_)};  // which all experts share
  (w_scales.globals.present() ? w_scales.globals : w_scales.scales).data = w_scales_.in(base).data;
  return {.x = x_.in(base),
          .gather = problem_.spec.gather ? reinterpret_cast<const i32*>(base + gather_) : nullptr,
          .w = {.first = w, .expert_stride = w_.lines * w_.pitch},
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
          .columns = problem_.columns(),
          .w_scales = w_scales,
          .x_scales = {.values = x_scales_.in(base), .block_columns = x_block_, .type = x_scales_.type},
          .preactivation = preactivation_.in(base),
          .beta = {beta_.in(base).data, 1},
          .kept_activation = kept_activation_.in(base),
          .row_sums = row_sums_.in(base),
          .out_scales = out_scales_.in(base)};
}

Operands::Span GemmWorkload::output() const {
  const Span& last = problem_.spec.requantizes ? out_scales_.span : out_.span;
  return {out_.span.offset, last.offset + last.bytes - out_.span.offset};
}

std::vector<float> GemmWorkload::sample(const Reader& read) const {
  std::vector<float> all;
  for (const i64 line : sampled_lines(out_.lines)) {
    std::vector<float> values = out_.read_line(read, line);
    if (problem_.spec.requantizes) {
      const std::vector<float> scales = out_scales_.read_line(read, line);
      for (size_t column = 0; column < values.size(); ++column) values[column] *= scales[column / kFp8Block];
    }
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

}  // namespace moiety::tune
