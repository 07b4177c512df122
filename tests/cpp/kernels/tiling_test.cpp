#include "kernels/common/tiles/tiling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace moiety {
namespace {

constexpr i32 kGroup = 5;
constexpr i32 kFirstRow = 1003;
constexpr i32 kColumns = 64;

std::vector<Tile> tiles_of(TileShape shape, u32 column_tiles, i32 rows) {
  std::vector<Tile> tiles(row_tiles(shape, rows) * column_tiles);
  for (u32 index = 0; index < tiles.size(); ++index)
    tiles[index] = tile_of(shape, column_tiles, kGroup, kFirstRow, rows, index);
  return tiles;
}

// In each strip of columns, the blocks' shares must follow each other from the group's first row to its last.
::testing::AssertionResult covers_once(TileShape shape, u32 blocks, u32 column_tiles, i32 rows) {
  const auto fault = [&](const char* what) {
    return ::testing::AssertionFailure() << what << ": " << rows << " rows, " << column_tiles
                                         << " strips, tiles of " << shape.max_rows << ", band " << shape.band;
  };
  std::vector<i32> covered(column_tiles);
  for (const Tile& tile : tiles_of(shape, column_tiles, rows)) {
    if (tile.group != kGroup || tile.rows == 0) return fault("an idle tile");
    if (tile.first_column % kColumns != 0) return fault("a tile between strips");
    if (tile.sole_reader != (tile.rows == rows)) return fault("a wrong sole_reader");
    i32& done = covered.at(tile.first_column / kColumns);
    for (u32 rank = 0; rank < blocks; ++rank) {
      const Tile share = share_of(tile, blocks, rank);
      if (share.first_column != tile.first_column) return fault("a share in another strip");
      if (share.first_row != kFirstRow + done) return fault("a gap or an overlap");
      if (share.rows > shape.max_rows / blocks) return fault("a share that is too tall");
      done += share.rows;
      if (done != rows && done % kTokenStep != 0) return fault("padding before the group's end");
    }
  }
  if (std::ranges::count(covered, rows) != column_tiles) return fault("rows left over");
  return ::testing::AssertionSuccess();
}

TEST(Tiling, CoversEveryRowAndColumnOnce) {
  for (const u32 blocks : {1, 2}) {
    for (const i32 block_rows : {16, 32, 64, 128, 160, 192}) {
      for (const i32 band : {1, 2, 3, 6, 16}) {
        const TileShape shape{static_cast<i32>(blocks) * block_rows, kColumns, band};
        for (const u32 column_tiles : {1, 2, 5}) {
          for (i32 rows = 0; rows <= 2700; ++rows)
            ASSERT_TRUE(covers_once(shape, blocks, column_tiles, rows));
        }
      }
    }
  }
}

TEST(Tiling, DoesNotOverflowOnTheTallestGroup) {
  constexpr TileShape kShape{320, kColumns, 8};
  constexpr u32 kColumnTiles = 3;
  const u32 count = row_tiles(kShape, kMaxExtent) * kColumnTiles;
  const Tile last = tile_of(kShape, kColumnTiles, 0, 0, kMaxExtent, count - 1);
  EXPECT_EQ(last.first_row + last.rows, kMaxExtent);
  EXPECT_EQ(last.first_column, 2 * kColumns);
}

TEST(Tiling, AGroupsTilesDifferByOneStepAtMost) {
  const auto steps = [](const Tile& tile) { return (tile.rows + kTokenStep - 1) / kTokenStep; };
  for (i32 rows = 1; rows <= 2700; ++rows) {
    const auto [least, most] = std::ranges::minmax(tiles_of({160, kColumns, 4}, 1, rows), {}, steps);
    ASSERT_LE(steps(most) - steps(least), 1) << rows;
  }
}

// Seven row tiles in bands of at most five make a band of four and one of three, not five and two.
TEST(Tiling, EvenBandsSweepAllColumnsInTurn) {
  std::vector<i32> rows, columns;
  for (const Tile& tile : tiles_of({kTokenStep, kColumns, 5}, 2, 7 * kTokenStep)) {
    rows.push_back((tile.first_row - kFirstRow) / kTokenStep);
    columns.push_back(tile.first_column / kColumns);
  }
  EXPECT_EQ(rows, (std::vector{0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 4, 5, 6}));
  EXPECT_EQ(columns, (std::vector{0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1}));
}

TEST(Tiling, RunsAreAsLongAsHandsOfCardsDealtInTurn) {
  for (u32 parts = 1; parts <= 40; ++parts) {
    std::vector<u32> hands(parts);
    for (u32 total = 0; total <= 200; ++hands[total++ % parts]) {
      for (u32 index = 0, first = 0; index < parts; first += hands[index++]) {
        const auto run = moiety::Run::of(total, parts, index);
        ASSERT_TRUE(run.first == first && run.length == hands[index]) << total << " in " << parts;
      }
    }
  }
}

}  // namespace
}  // namespace moiety
