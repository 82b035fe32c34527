#pragma once

#include <algorithm>

#include "cuda/layer/layer.h"

// The order of a grouped product's tiles. It needs no GPU, so it is tested on the CPU.

namespace tercet::ep::cuda {

inline constexpr int kTileRows = kSegmentPadding;
inline constexpr int kTileColumns = 512;  // a cluster's two blocks take half each
inline constexpr int kTileDepth = 64;

/// A tile of the result, and the range that its sum runs over.
struct Tile {
  int segment;
  int row;
  int column;
  int depth_begin;
  int depth_end;
};

/// Numbers the tiles so that neighbours share rows and columns, which the cache then keeps.
class TileWalk {
 public:
  TERCET_PORTABLE explicit TileWalk(const GroupedProduct& product) : product_(product) {}

  /// False past the last tile. The numbers must not fall from one call to the next.
  TERCET_PORTABLE bool find(int number, Tile& tile) {
    const ExpertMatrices& matrices = product_.matrices;
    const bool makes_outputs = product_.result == GroupedProduct::Result::outputs;
    const int columns = ceil_div(makes_outputs ? matrices.outputs : matrices.inputs, kTileColumns);
    while (number >= first_number_ + tile_rows_ * columns) {
      first_number_ += tile_rows_ * columns;
      if (!enter_next_segment()) return false;
    }
    const int band = (number - first_number_) / (kBandRows * columns);
    const int within = (number - first_number_) % (kBandRows * columns);
    const int height = std::min(int{kBandRows}, tile_rows_ - band * kBandRows);
    const int row = (band * kBandRows + within % height) * kTileRows;
    const int column = within / height * kTileColumns;
    tile = makes_matrices()
               ? Tile{segment_, row, column, begin_, end_}
               : Tile{segment_, begin_ + row, column, 0, makes_outputs ? matrices.inputs : matrices.outputs};
    return true;
  }

 private:
  static constexpr int kBandRows = 16;
  static constexpr int kLongSegmentRows = 4096;

  TERCET_PORTABLE bool makes_matrices() const { return product_.result == GroupedProduct::Result::matrices; }

  /// A hot expert's gradient has tiles that take long. They get a pass of their own, first, so none is left to the end.
  TERCET_PORTABLE bool enter_next_segment() {
    const ExpertMatrices& matrices = product_.matrices;
    const int segments = matrices.slots == nullptr ? matrices.own_count : 2 * matrices.homed;
    if (++segment_ >= segments) {
      if (!makes_matrices() || !wants_long_ || segments == 0) return false;
      wants_long_ = false;
      segment_ = end_ = 0;
    }
    begin_ = end_;
    end_ = product_.segment_ends[segment_];
    const bool is_written = end_ > begin_ || segment_ < matrices.own_count;
    const bool is_due = is_written && (end_ - begin_ >= kLongSegmentRows) == wants_long_;
    const int matrix_rows = is_due ? matrices.outputs : 0;
    tile_rows_ = ceil_div(makes_matrices() ? matrix_rows : end_ - begin_, kTileRows);
    return true;
  }

  const GroupedProduct& product_;
  bool wants_long_ = true;
  int segment_ = -1;
  int begin_ = 0;
  int end_ = 0;
  int tile_rows_ = 0;
  int first_number_ = 0;  ///< of the segment's tiles
};

}  // namespace tercet::ep::cuda
