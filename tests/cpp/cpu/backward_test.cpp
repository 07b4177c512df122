// What the backward pass asks of the CPU's kernels and no public operation can: gathers, the kept activation,
// continued groups, and the kernels that this processor lacks. The Python suite holds the formulas.
#include <gtest/gtest.h>

#include "src/cpu/gemm.h"
#include "src/cpu/tactics.h"
#include "src/cpu/wgrad.h"
#include "tests/cpp/cpu/emulated_kernels.h"
#include "tests/cpp/cpu/gemm_case.h"

namespace moiety::test {
namespace {

using enum Storage;

std::vector<cpu::Tactic> usable_tactics() {
  std::vector<cpu::Tactic> tactics = cpu::tactics_for({.input = DType::bf16});
  std::erase_if(tactics, [](const cpu::Tactic& tactic) { return !tactic.refused.empty(); });
  tactics.push_back({"emulated_avx512", &kEmulatedAvx512Kernel});
  tactics.push_back({"emulated_amx", &kEmulatedAmxKernel});
  return tactics;
}

struct WgradCase {
  WgradSpec spec;
  std::vector<i64> offsets;
  i32 rows, n, k;

  i32 groups = static_cast<i32>(offsets.size());
  Array dy = Array(spec.input, rows, n, spec.dy_storage).fill(small_integers(1));
  Array x = Array(spec.input, rows, k, spec.x_storage).fill(small_integers(2));

  static i32 source_of(i32 row) { return row * 7 / 11; }

  double expected(i32 expert, i32 i, i32 j) const {
    double sum = spec.accumulate ? 3 : 0;
    for (auto row = static_cast<i32>(expert == 0 ? 0 : offsets[expert - 1]); row < offsets[expert]; ++row) {
      sum += dy(spec.gathered == Gathered::dy ? source_of(row) : row, i) *
             x(spec.gathered == Gathered::x ? source_of(row) : row, j);
    }
    return sum;
  }

  void check(const cpu::Kernel& kernel) {
    Array out(DType::fp32, i64{groups} * n, k, spec.out_storage);
    if (spec.accumulate) out.fill([] { return 3.0F; });
    std::vector<i32> gather(offsets.back());
    for (i32 row = 0; row < std::ssize(gather); ++row) gather[row] = source_of(row);
    cpu::grouped_wgrad(kernel, spec,
                       {.dy = dy.view(),
                        .x = x.view(),
                        .gather = gather.data(),
                        .offsets = {offsets.data(), 1, DType::int64},
                        .out = {out.view(), n * out.view().row_stride, nullptr},
                        .rows = rows,
                        .groups = groups,
                        .n = n,
                        .k = k});
    for (i32 row = 0; row < groups * n; ++row) {
      for (i32 j = 0; j < k; ++j) ASSERT_EQ(out(row, j), expected(row / n, row % n, j)) << row << ", " << j;
    }
  }
};

TEST(CpuWgrad, IsExactWithEveryGatherAndStorage) {
  for (const cpu::Tactic& tactic : usable_tactics()) {
    SCOPED_TRACE(tactic.name);
    for (const Gathered gathered : {Gathered::neither, Gathered::dy, Gathered::x}) {
      for (const Storage storage : {row_major, column_major, strided}) {
        const bool accumulate = gathered == Gathered::dy;
        WgradCase{{DType::bf16, DType::fp32, gathered, accumulate, storage, storage, storage},
                  {0, 1, 34, 34, 51},
                  54,
                  19,
                  70}
            .check(*tactic.kernel);
      }
    }
  }
}

TEST(CpuWgrad, IsExactAcrossTilesAndSlabs) {
  for (const cpu::Tactic& tactic : usable_tactics()) {
    SCOPED_TRACE(tactic.name);
    const WgradSpec spec{DType::bf16, DType::fp32, Gathered::x};
    WgradCase{spec, {3, 5}, 5, 150, 600}.check(*tactic.kernel);
    WgradCase{spec, {2, 1300}, 1300, 14, 66}.check(*tactic.kernel);
  }
}

TEST(CpuBackwardGemm, ContinuesFromTheOffsetBeforeItsFirst) {
  GemmCase c{{.input = DType::bf16, .output = DType::fp32}, {4, 6, 9}, 11, 20, 8};
  GemmParams p = c.params();
  p.offsets.data = &c.offsets[1];
  p.w.first = p.w.matrix(DType::bf16, 1);
  p.groups = 2;
  p.continues = p.zero_tail = true;
  cpu::grouped_gemm(cpu::kGenericKernel, c.spec, p);
  for (i32 row = 0; row < 4; ++row) EXPECT_TRUE(std::isnan(c.out(row, 3)));
  for (i32 row = 4; row < 11; ++row) EXPECT_EQ(c.out(row, 3), row < 9 ? c.dot(row, c.expert_of(row), 3) : 0);
}

// ReGLU keeps integers exact.
void check_gradient(const cpu::Kernel& kernel, GateLayout layout, Storage storage) {
  constexpr i32 kRows = 10, kUsed = 9, kColumns = 150, kParts = ceil_div(kColumns, cpu::kRowSumColumns);
  constexpr float kRowScale = 2;
  GemmCase c{{.input = DType::bf16,
              .output = DType::fp32,
              .row_scale = DType::fp32,
              .w_storage = column_major,
              .preactivation = DType::bf16,
              .gradient = {true, Activation::reglu, layout, DType::none, true, true}},
             {2, kUsed},
             kRows,
             kColumns,
             12};
  Array z = Array(DType::bf16, kRows, 2 * kColumns, storage).fill(small_integers(3));
  Array out(DType::fp32, kRows, 2 * kColumns, storage), kept(DType::fp32, kRows, kColumns, storage);
  Array parts(DType::fp32, kRows, kParts);
  GemmParams p = c.params();
  p.out = out.view();
  p.row_scale = {&kRowScale, 0};
  p.zero_tail = true;
  p.preactivation = z.view();
  p.kept_activation = kept.view();
  p.row_sums = parts.view();
  cpu::grouped_gemm(kernel, c.spec, p);

  for (i32 column = 0; column < 2 * kColumns; ++column) ASSERT_EQ(out(kUsed, column), 0);
  for (i32 row = 0; row < kUsed; ++row) {
    double sum = 0;
    for (i32 column = 0; column < kColumns; ++column) {
      const GateRows at = gate_rows(layout, column, kColumns);
      const double r = c.dot(row, c.expert_of(row), column);
      const double relu = std::max(z(row, at.gate), 0.0), up = z(row, at.up);
      ASSERT_EQ(out(row, at.gate), relu > 0 ? kRowScale * r * up : 0);
      ASSERT_EQ(out(row, at.up), kRowScale * r * relu);
      ASSERT_EQ(kept(row, column), kRowScale * relu * up);
      sum += r * relu * up;
    }
    for (i32 part = 0; part < kParts; ++part) sum -= parts(row, part);
    ASSERT_EQ(sum, 0);
  }
}

TEST(CpuBackwardGemm, AGradientKeepsTheActivationAndSumsItsRows) {
  for (const cpu::Tactic& tactic : usable_tactics()) {
    SCOPED_TRACE(tactic.name);
    check_gradient(*tactic.kernel, GateLayout::gate_up, row_major);
    check_gradient(*tactic.kernel, GateLayout::up_gate, strided);
    check_gradient(*tactic.kernel, GateLayout::interleaved, column_major);
    check_gradient(*tactic.kernel, GateLayout::interleaved32, row_major);
  }
}

}  // namespace
}  // namespace moiety::test
