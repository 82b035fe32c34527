#include "cuda/layer/tiles.h"

#include <gtest/gtest.h>

#include <array>
#include <set>
#include <tuple>

namespace tercet::ep::cuda {
namespace {

using Result = GroupedProduct::Result;
using Tiles = std::multiset<std::tuple<int, int, int, int, int>>;

// Three own experts of four, one idle and one hot; then one slot in use, and three that are not.
constexpr std::array kEnds{256, 256, 4736, 4736, 4864, 4864, 4864, 4864};
constexpr int kOutputs = 2200;
constexpr int kInputs = 520;

Tiles walk_all(Result result, int walkers) {
  int slots = 0;
  const GroupedProduct product{
      .result = result,
      .rows = kEnds.back(),
      .segment_ends = kEnds.data(),
      .counter = nullptr,
      .input_rows = nullptr,
      .output_rows = nullptr,
      .matrices{.own = nullptr, .slots = &slots, .own_count = 3, .homed = 4, .outputs = kOutputs, .inputs = kInputs}};
  Tiles tiles;
  for (int walker = 0; walker < walkers; ++walker) {
    TileWalk walk(product);
    Tile t{};
    for (int number = walker; walk.find(number, t); number += walkers) {
      tiles.emplace(t.segment, t.row, t.column, t.depth_begin, t.depth_end);
    }
  }
  return tiles;
}

Tiles expected_tiles(Result result) {
  Tiles tiles;
  for (const int segment : {0, 1, 2, 4}) {
    const int begin = segment == 0 ? 0 : kEnds.at(segment - 1);
    const int end = kEnds.at(segment);
    for (int column = 0; column < (result == Result::outputs ? kOutputs : kInputs); column += kTileColumns) {
      if (result == Result::matrices) {
        for (int row = 0; row < kOutputs; row += kTileRows) tiles.emplace(segment, row, column, begin, end);
        continue;
      }
      const int depth = result == Result::outputs ? kInputs : kOutputs;
      for (int row = begin; row < end; row += kTileRows) tiles.emplace(segment, row, column, 0, depth);
    }
  }
  return tiles;
}

TEST(TileWalk, VisitsEachTileOnce) {
  for (const Result result : {Result::outputs, Result::inputs, Result::matrices}) {
    for (const int walkers : {1, 7, 66, 1000}) EXPECT_EQ(walk_all(result, walkers), expected_tiles(result));
  }
}

}  // namespace
}  // namespace tercet::ep::cuda
