// The parts of kernels/common/formats/plain_rows.h that only a GPU runs.
#include "kernels/common/formats/plain_rows.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace moiety::plain_rows {
namespace {

TEST(PlainRows, WholeVectorsDecodeAsSingleCodesDo) {
  alignas(kVectorBytes) u8 codes[256];
  for (int i = 0; i < 256; ++i) codes[i] = static_cast<u8>(i);
  for (const DType type : {DType::e4m3, DType::e5m2, DType::e2m1x2}) {
    const Params p{.x = {codes, 0, 1}, .rows = 1, .columns = is_paired(type) ? 510 : 255};
    for (i32 column = 0; column < p.columns; column += kPatchColumns) {
      Line whole, single;
      load_line({type, DType::bf16, false, true}, p, 0, column, whole);
      load_line({type, DType::bf16, false, false}, p, 0, column, single);
      for (i32 i = 0; i < kPatchColumns; ++i) EXPECT_EQ(bits_of(whole[i]), bits_of(single[i])) << column + i;
    }
  }
}

TEST(PlainRows, ACopyKeepsEveryValueOfItsGroupAndWritesNoOtherRow) {
  constexpr i32 kRows = 4096, kUsed = kRows - 1;
  constexpr u16 kUnwritten = 0x1234;
  std::vector<u16> from(1 << 16);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<u16>(i);
  for (const DType type : {DType::bf16, DType::fp16}) {
    std::vector<u16> to(from.size(), kUnwritten);
    const Params p{.x = {from.data(), 1, kRows},
                   .out = {to.data(), kPatchColumns, 1},
                   .rows = kRows,
                   .columns = kPatchColumns};
    for (i32 row = 0; row < kUsed; row += kPatchRows) rewrite_patch({type, type}, p, {0, kUsed}, row, 0);
    for (i32 column = 0; column < kPatchColumns; ++column) {
      for (i32 row = 0; row < kUsed; ++row) {
        const float value = p.x.load(type, row, column), copy = p.out.load(type, row, column);
        ASSERT_TRUE(std::isnan(value) ? std::isnan(copy) : bits_of(copy) == bits_of(value));
      }
      EXPECT_EQ(to[kUsed * kPatchColumns + column], kUnwritten);
    }
  }
}

TEST(PlainRows, NoOffsetsMakeMoreBandsThanAreLaunched) {
  constexpr i32 kRows = 20, kHeight = 4;
  for (i32 first = 0; first <= kRows; ++first) {
    for (i32 second = first; second <= kRows; ++second) {
      const i32 bands =
          ceil_div(first, kHeight) + ceil_div(second - first, kHeight) + ceil_div(kRows - second, kHeight);
      EXPECT_LE(bands, most_bands(kRows, 3, kHeight));
    }
  }
}

}  // namespace
}  // namespace moiety::plain_rows
