#include "cuda/layer/tiles.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace tercet::ep::cuda {
namespace {

using Result = GroupedProduct::Result;
using Tiles = std::multiset<std::tuple<int, int, int, int, int>>;

// Three own experts of four, one idle and one hot; then one slot in use, and three that are not.
constexpr std::array kEnds{256, 256, 4736, 4736, 4864, 4864, 4864, 4864};
constexpr int kOutputs = 2200;
constexpr int kInputs = 520;

int any_matrix = 0;

GroupedProduct whole_product(Result result) {
  return {
      .result = result,
      .rows = kEnds.back(),
      .segment_ends = kEnds.data(),
      .counter = nullptr,
      .input_rows = nullptr,
      .output_rows = nullptr,
      .matrices{
          .own = nullptr, .slots = &any_matrix, .own_count = 3, .homed = 4, .outputs = kOutputs, .inputs = kInputs}};
}

Tiles walk_all(const GroupedProduct& product, int walkers) {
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
    for (const int walkers : {1, 7, 66, 1000})
      EXPECT_EQ(walk_all(whole_product(result), walkers), expected_tiles(result));
  }
}

TEST(TileWalk, ThePartsOfAProductMakeTheWhole) {
  constexpr int kMostHomed = 40;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    GroupedProduct whole = whole_product(static_cast<Result>(seed % 3));
    const int homed = whole.matrices.homed = 1 + below(kMostHomed);
    const int own = whole.matrices.own_count = below(homed + 1);
    const int used_slots = below(homed + 1);
    std::vector<int> ends;
    int rows = 0;
    for (int segment = 0; segment < 2 * homed; ++segment) {
      const bool is_used = segment < homed ? segment < own : segment - homed < used_slots;
      ends.push_back(rows += is_used && below(3) > 0 ? kTileRows * below(4) : 0);
    }
    whole.segment_ends = ends.data();

    std::array<std::array<bool, kMostHomed>, 2> chosen{};
    for (int expert = 0; expert < own; ++expert) chosen.at(below(2)).at(expert) = true;
    const int cut = kTileRows * below(rows / kTileRows + 2);
    Tiles parts;
    for (const int half : {0, 1}) {
      GroupedProduct part = whole;
      if (half == 0) part.matrices.slots = nullptr;
      if (whole.result == Result::matrices) {
        part.own_matrices = chosen.at(half).data();
        parts.merge(walk_all(part, 3));
        continue;
      }
      part.own_rows = half == 0 ? Span{0, cut} : Span{.first = cut};
      for (const Span columns : {Span{0, kTileColumns}, Span{.first = kTileColumns}}) {
        part.columns = columns;
        parts.merge(walk_all(part, 3));
      }
    }
    EXPECT_EQ(parts, walk_all(whole, 1));
    if (whole.result == Result::outputs) {
      EXPECT_EQ(std::ssize(parts), rows / kTileRows * ceil_div(kOutputs, kTileColumns));
    }
  }
}

}  // namespace
}  // namespace tercet::ep::cuda
