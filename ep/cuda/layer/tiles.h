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

/// Walks every `stride`-th tile from `first`. Tiles that run together share rows and columns, which the cache keeps.
class TileWalk {
 public:
  TERCET_PORTABLE TileWalk(const GroupedProduct& product, int first, int stride)
      : product_(product), index_(first - stride), stride_(stride) {}

  TERCET_PORTABLE bool next(Tile& tile) {
    using Result = GroupedProduct::Result;
    const ExpertMatrices& matrices = product_.matrices;
    const bool makes_matrices = product_.result == Result::matrices;
    const int columns = ceil_div(product_.result == Result::outputs ? matrices.outputs : matrices.inputs, kTileColumns);
    const int segments = matrices.slots == nullptr ? matrices.own_count : 2 * matrices.homed;
    for (index_ += stride_; index_ >= tile_rows_ * columns;) {
      index_ -= tile_rows_ * columns;
      if (++segment_ >= segments) return false;
      begin_ = end_;
      end_ = product_.segment_ends[segment_];
      const bool is_written = end_ > begin_ || segment_ < matrices.own_count;
      const int matrix_rows = is_written ? matrices.outputs : 0;
      tile_rows_ = ceil_div(makes_matrices ? matrix_rows : end_ - begin_, kTileRows);
    }
    const int band = index_ / (kBandRows * columns);
    const int within = index_ % (kBandRows * columns);
    const int height = std::min(int{kBandRows}, tile_rows_ - band * kBandRows);
    const int row = (band * kBandRows + within % height) * kTileRows;
    const int column = within / height * kTileColumns;
    const int depth = product_.result == Result::outputs ? matrices.inputs : matrices.outputs;
    tile = makes_matrices ? Tile{segment_, row, column, begin_, end_} : Tile{segment_, begin_ + row, column, 0, depth};
    return true;
  }

 private:
  static constexpr int kBandRows = 16;

  const GroupedProduct& product_;
  int index_;  ///< within the segment
  int stride_;
  int segment_ = -1;
  int begin_ = 0;
  int end_ = 0;
  int tile_rows_ = 0;
};

}  // namespace tercet::ep::cuda
