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
    const int width = product_.columns.size_below(makes_outputs ? matrices.outputs : matrices.inputs);
    const int columns = ceil_div(width, kTileColumns);
    while (number >= first_number_ + tile_rows_ * columns) {
      first_number_ += tile_rows_ * columns;
      if (!enter_next_segment()) return false;
    }
    const int band = (number - first_number_) / (kBandRows * columns);
    const int within = (number - first_number_) % (kBandRows * columns);
    const int height = std::min(int{kBandRows}, tile_rows_ - band * kBandRows);
    const int row = (band * kBandRows + within % height) * kTileRows;
    const int column = product_.columns.first + within / height * kTileColumns;
    tile = makes_matrices()
               ? Tile{segment_, row, column, begin_, end_}
               : Tile{segment_, begin_ + row, column, 0, makes_outputs ? matrices.inputs : matrices.outputs};
    return true;
  }

 private:
  static constexpr int kBandRows = 16;
  static constexpr int kLongSegmentRows = 4096;

  TERCET_PORTABLE bool makes_matrices() const { return product_.result == GroupedProduct::Result::matrices; }

  TERCET_PORTABLE int start_of(int segment) const { return segment == 0 ? 0 : product_.segment_ends[segment - 1]; }

  // A step from one segment to the next takes a GPU a tenth of a microsecond, so the idle ones at either end are
  // skipped.
  TERCET_PORTABLE bool has_rows_in_slots_from(int segment) const {
    return product_.matrices.slots != nullptr && start_of(segment) < start_of(2 * product_.matrices.homed);
  }

  TERCET_PORTABLE void skip_own_segments_outside_the_part() {
    const int last = product_.matrices.own_count - 1;
    if (segment_ < last && end_ >= product_.own_rows.last) segment_ = last;
    constexpr int kStride = 8;
    while (end_ == 0 && segment_ + kStride <= last && start_of(segment_ + kStride + 1) <= product_.own_rows.first) {
      segment_ += kStride;
    }
  }

  /// A hot expert's gradient has tiles that take long. They get a pass of their own, first, so none is left to the end.
  TERCET_PORTABLE bool enter_next_segment() {
    const ExpertMatrices& matrices = product_.matrices;
    if (!makes_matrices()) skip_own_segments_outside_the_part();
    ++segment_;
    if (segment_ >= matrices.own_count && !has_rows_in_slots_from(segment_)) {
      if (!makes_matrices() || !wants_long_) return false;
      wants_long_ = false;
      segment_ = -1;
      tile_rows_ = 0;
      return true;
    }
    const bool is_own = segment_ < matrices.own_count;
    const Span rows = is_own ? product_.own_rows : Span{};
    begin_ = rows.clamp(start_of(segment_));
    end_ = rows.clamp(product_.segment_ends[segment_]);
    const bool is_written =
        is_own ? product_.own_matrices == nullptr || product_.own_matrices[segment_] : end_ > begin_;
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
