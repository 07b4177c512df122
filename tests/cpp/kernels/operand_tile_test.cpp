#include "kernels/common/tiles/operand_tile.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/gemm/wgmma/plan.h"

namespace moiety::operand_tile {
namespace {

// TMA's 128-byte mode, which works on addresses: bits 4 to 6 are XORed with bits 7 to 9.
TEST(Swizzle, IsTheHardwares) {
  for (u32 address = 0; address < 256 * 128; address += 16)
    ASSERT_EQ(swizzled(address / 128, address % 128 / 16), address ^ (address >> 3 & 0x70));
}

TEST(Swizzle, SpreadsAnyEightRowsOverAllBanks) {
  for (u32 first = 0; first < 256; ++first) {
    for (u32 vector = 0; vector < kRowVectors; ++vector) {
      u32 banks = 0;
      for (u32 row = first; row < first + 8; ++row) banks |= 0xfU << (swizzled(row, vector) / 4 % 32);
      ASSERT_EQ(banks, ~0U) << "row " << first << ", vector " << vector;
    }
  }
}

struct Role {
  i32 column;
  bool up;

  bool operator==(const Role&) const = default;
};

// What each row of a gated weight matrix is. Every layout is runs of gates and runs of ups in turn.
std::vector<Role> roles_of_rows(GateLayout layout, i32 columns) {
  const i32 run = layout == GateLayout::interleaved ? 1 : layout == GateLayout::interleaved32 ? 32 : columns;
  const bool up_first = layout == GateLayout::up_gate;
  std::vector<Role> roles;
  for (i32 first = 0; first < columns; first += run) {
    for (const bool up : {up_first, !up_first}) {
      for (i32 column = first; column < std::min(first + run, columns); ++column)
        roles.push_back({column, up});
    }
  }
  return roles;
}

class GatedWeights : public ::testing::TestWithParam<GateLayout> {
 protected:
  static constexpr i32 kMostColumns = 300;

  // `visit` takes a tile's first column and a position in it.
  template <class Visit>
  void for_each_position(i32 columns, Visit visit) const {
    for (const int panels : {1, 2}) {
      for (i32 first = 0; first < columns; first += panels_by_tokens(spec, panels, 32).columns) {
        for (i32 position = 0; position < panels * kPanelRows && !HasFailure(); ++position)
          visit(first, position);
      }
    }
  }

  const GemmSpec spec{.activation = Activation::swiglu, .layout = GetParam()};
};

TEST_P(GatedWeights, EachColumnFindsItsGateAndItsUp) {
  for (i32 columns = 1; columns <= kMostColumns; ++columns) {
    const std::vector<Role> roles = roles_of_rows(spec.layout, columns);
    for (i32 column = 0; column < columns; ++column) {
      const auto [gate, up] = weight_rows_of(spec, column, columns);
      ASSERT_TRUE((roles.at(gate) == Role{column, false} && roles.at(up) == Role{column, true}))
          << column << " of " << columns;
    }
  }
}

TEST_P(GatedWeights, TilesLoadEachRowOnceAndWhereTheEpilogueExpectsIt) {
  for (i32 columns = 1; columns <= kMostColumns; ++columns) {
    const std::vector<Role> roles = roles_of_rows(spec.layout, columns);
    std::vector<int> loads(roles.size());
    for_each_position(columns, [&](i32 first, i32 position) {
      const i32 row = weight_row(spec, columns, first, position);
      const bool up = spec.layout == GateLayout::interleaved ? position % 2 == 1 : position / 64 % 2 == 1;
      const Role expected{first + column_of(spec, position), up};
      if (expected.column >= columns) {
        ASSERT_GE(row, 2 * columns) << "position " << position;
        return;
      }
      ASSERT_TRUE(roles.at(row) == expected) << "position " << position << ", " << columns << " columns";
      ++loads[row];
    });
    ASSERT_EQ(std::ranges::count(loads, 2), 2 * columns);  // once for each number of panels
  }
}

// TMA is given only a box's first row.
TEST_P(GatedWeights, TheRowsOfABoxAreConsecutive) {
  for (i32 columns = 1; columns <= kMostColumns; ++columns) {
    for_each_position(columns, [&](i32 first, i32 position) {
      if (first + column_of(spec, position) >= columns) return;
      const i32 within = position % wgmma::weight_box_rows(spec);
      ASSERT_EQ(weight_row(spec, columns, first, position),
                weight_row(spec, columns, first, position - within) + within)
          << "position " << position << ", " << columns << " columns";
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, GatedWeights,
                         ::testing::Values(GateLayout::gate_up, GateLayout::up_gate, GateLayout::interleaved,
                                           GateLayout::interleaved32));

TEST(UngatedWeights, ARowIsItsColumn) {
  constexpr GemmSpec kSpec{.activation = Activation::silu};
  ASSERT_EQ(panels_by_tokens(kSpec, 2, 32).columns, 256);
  for (i32 position = 0; position < 256; ++position) {
    ASSERT_EQ(column_of(kSpec, position), position);
    ASSERT_EQ(weight_row(kSpec, 300, 256, position), 256 + position);
  }
}

}  // namespace
}  // namespace moiety::operand_tile
