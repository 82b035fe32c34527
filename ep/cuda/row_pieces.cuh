#pragma once

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

// Rows move in pieces of 2 KiB, one to a warp, with four 16-byte loads in flight on each lane. Neighbouring warps take
// neighbouring pieces. Only plain loads and stores reach peers, so any link with peer access will do.

namespace tercet::ep::cuda {

inline constexpr int kPacksPerLane = 4;
inline constexpr int kPackBytes = 16;
inline constexpr int kPieceBytes = kWarp * kPacksPerLane * kPackBytes;

/// A lane's share of the same piece of any row.
struct Columns {
  int start;  ///< the piece's first byte
  int end;
  bool is_first_piece;

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPacksPerLane; ++i) {
      if (const int at = start + (i * kWarp + lane_index()) * kPackBytes; at < end) visit(i, at);
    }
  }
};

/// The bytes of each row that a step moves.
class RowPart {
 public:
  __host__ __device__ explicit RowPart(std::int64_t row_bytes, Span due = {})
      : first_(due.first), end_(due.first + due.size_below(row_bytes)) {}

  __host__ __device__ int pieces() const { return ceil_div(end_ - first_, kPieceBytes); }
  __device__ Columns piece(int index) const { return {first_ + index * kPieceBytes, end_, index == 0}; }

  /// Shares out the pieces of `count` tokens among the warps.
  template <class Visit>
  __device__ __forceinline__ void share_out(int count, Visit visit) const {
    const auto each = unsigned(pieces());
    for (unsigned item = warp_index(); item < count * each; item += warp_count()) {
      visit(int(item / each), piece(int(item % each)));
    }
  }

 private:
  int first_;
  int end_;
};

__device__ inline int take_lowest(unsigned& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return lane;
}

template <class T>
__device__ T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), lane));
}

struct Piece {
  uint4 packs[kPacksPerLane] = {};

  __device__ __forceinline__ void read(const std::byte* row, Columns columns) {
    columns.each([&](int i, int at) { packs[i] = load(reinterpret_cast<const uint4*>(row + at)); });
  }
  /// Rows are the first to leave the cache, so that it can put together the short writes of scales, weights and links.
  __device__ __forceinline__ void write(std::byte* row, Columns columns) const {
    columns.each([&](int i, int at) { __stcs(reinterpret_cast<uint4*>(row + at), packs[i]); });
  }
};

template <class T>
struct PieceSum {
  Sum<Pack<T>> sums[kPacksPerLane];

  /// Takes two rows, the second of which may be null, so that both loads are in flight together.
  __device__ __forceinline__ void add(const std::byte* first, const std::byte* second, Columns columns) {
    Piece pieces[2];
    pieces[0].read(first, columns);
    if (second != nullptr) pieces[1].read(second, columns);
#pragma unroll
    for (int i = 0; i < kPacksPerLane; ++i) {
      sums[i].add(*reinterpret_cast<const Pack<T>*>(&pieces[0].packs[i]));
      sums[i].add(*reinterpret_cast<const Pack<T>*>(&pieces[1].packs[i]));
    }
  }
  /// Adds the `row` of each of those lanes, in order.
  __device__ __forceinline__ void add_each(unsigned lanes, const std::byte* row, Columns columns) {
    while (lanes != 0) {
      const std::byte* first = from_lane(row, take_lowest(lanes));
      add(first, lanes == 0 ? nullptr : from_lane(row, take_lowest(lanes)), columns);
    }
  }
  __device__ __forceinline__ void write(std::byte* row, Columns columns) const {
    columns.each([&](int i, int at) { store(reinterpret_cast<Pack<T>*>(row + at), sums[i].rounded()); });
  }
};

}  // namespace tercet::ep::cuda
