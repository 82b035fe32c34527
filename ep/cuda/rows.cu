// Rows move in pieces of 2 KiB, one to a warp, with four 16-byte loads in flight on each lane. Neighbouring warps take
// neighbouring pieces. Only plain loads and stores reach peers, so any link with peer access will do.

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace tercet::ep::cuda {
namespace {

constexpr int kPacksPerLane = 4;
constexpr int kPackBytes = 16;
constexpr int kPieceBytes = kWarp * kPacksPerLane * kPackBytes;
constexpr int kRowsPerBatch = 16;  // whose links a warp reads at once

__host__ __device__ std::int64_t pieces_in(std::int64_t row_bytes) {
  return ceil_div<std::int64_t>(row_bytes, kPieceBytes);
}

/// A lane's share of the same piece of any row.
struct Columns {
  int offset;
  int row_bytes;

  __device__ bool is_first_piece() const { return offset < kPieceBytes; }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPacksPerLane; ++i) {
      if (const int at = offset + i * kWarp * kPackBytes; at < row_bytes) visit(i, at);
    }
  }
};

template <class Packed = uint4>
struct Piece {
  Packed packs[kPacksPerLane] = {};

  __device__ __forceinline__ void read(const std::byte* row, Columns columns) {
    columns.each([&](int i, int at) { packs[i] = load(reinterpret_cast<const Packed*>(row + at)); });
  }
  __device__ __forceinline__ void write(std::byte* row, Columns columns) const {
    columns.each([&](int i, int at) { store(reinterpret_cast<Packed*>(row + at), packs[i]); });
  }
};

template <class T>
struct PieceSum {
  Sum<Pack<T>> sums[kPacksPerLane];

  /// Takes two rows, the second of which may be null, so that both loads are in flight together.
  __device__ __forceinline__ void add(const std::byte* first, const std::byte* second, Columns columns) {
    Piece<> pieces[2];
    pieces[0].read(first, columns);
    if (second != nullptr) pieces[1].read(second, columns);
#pragma unroll
    for (int i = 0; i < kPacksPerLane; ++i) {
      sums[i].add(*reinterpret_cast<const Pack<T>*>(&pieces[0].packs[i]));
      sums[i].add(*reinterpret_cast<const Pack<T>*>(&pieces[1].packs[i]));
    }
  }
  __device__ __forceinline__ void write(std::byte* row, Columns columns) const {
    columns.each([&](int i, int at) { store(reinterpret_cast<Pack<T>*>(row + at), sums[i].rounded()); });
  }
};

/// Shares out `count` tokens or batches of rows, by pieces, among the warps.
template <class Visit>
__device__ __forceinline__ void each_piece(int count, std::int64_t row_bytes, Visit visit) {
  const auto pieces = unsigned(pieces_in(row_bytes));
  for (unsigned item = warp_index(); item < count * pieces; item += warp_count()) {
    visit(int(item / pieces), Columns{int(item % pieces) * kPieceBytes + lane_index() * kPackBytes, int(row_bytes)});
  }
}

__device__ int take_lowest(unsigned& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return lane;
}

template <class T>
__device__ T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), lane));
}

/// Lane k's pair of a token.
struct Pair {
  int index;
  int destination;
  int rank;
  int row;

  __device__ Pair(const Geometry& g, const int* destinations, int token)
      : index(token * g.top_k + lane_index()),
        destination(lane_index() < g.top_k ? destinations[index] : kNowhere),
        rank(position_of(destination) / g.rows),
        row(position_of(destination) % g.rows) {}
};

__global__ void __launch_bounds__(kWideBlock) scatter(const __grid_constant__ ScatterRows step) {
  if (step.member.header->broken != 0) return;
  each_piece(step.tokens, step.row_bytes, [&](int token, Columns columns) {
    Piece<> piece;
    piece.read(step.hidden + token * step.row_bytes, columns);
    const Pair pair(step.member.geometry, step.destinations, token);
    std::byte* target = step.rows[pair.rank] + pair.row * step.row_bytes;
    for (unsigned heads = __ballot_sync(kAllLanes, pair.destination >= 0); heads != 0;) {
      piece.write(from_lane(target, take_lowest(heads)), columns);
    }
    if (!columns.is_first_piece() || pair.destination == kNowhere) return;
    if (step.weights != nullptr) step.row_weights[pair.rank][pair.row] = step.weights[pair.index];
    if (step.links != nullptr) step.row_links[pair.rank][pair.row] = step.links[pair.index];
  });
}

/// Calls `visit(first_row, columns, link, has_row)` for each piece of each batch, with a row on each of the first
/// lanes.
template <class Step, class Visit>
__device__ __forceinline__ void each_batch(const Step& step, Visit visit) {
  const int used = min(*step.used_rows, step.member.geometry.rows);
  if (step.member.header->broken != 0) return;
  each_piece(ceil_div(used, kRowsPerBatch), step.row_bytes, [&](int batch, Columns columns) {
    const int row = batch * kRowsPerBatch + lane_index();
    const bool has_row = lane_index() < kRowsPerBatch && row < used;
    visit(batch * kRowsPerBatch, columns, has_row ? step.links[row] : make_link(false, -1), has_row);
  });
}

/// In place, a head without further rows is done already.
__device__ unsigned heads_with_work(int link, bool in_place) {
  return __ballot_sync(kAllLanes, is_head(link) && !(in_place && next_row(link) < 0));
}

__global__ void __launch_bounds__(kWideBlock) expand(const __grid_constant__ ExpandRows step) {
  const bool in_place = step.rows_out == step.rows;
  each_batch(step, [&](int first_row, Columns columns, int link, bool has_row) {
    for (unsigned heads = heads_with_work(link, in_place); heads != 0;) {
      const int lane = take_lowest(heads);
      Piece<> piece;
      piece.read(step.rows + (first_row + lane) * step.row_bytes, columns);
      int to = in_place ? next_row(__shfl_sync(kAllLanes, link, lane)) : first_row + lane;
      while (to >= 0) {
        const int next = next_row(step.links[to]);
        piece.write(step.rows_out + to * step.row_bytes, columns);
        to = next;
      }
    }
    for (unsigned padding = __ballot_sync(kAllLanes, link == kPaddingLink); padding != 0;) {
      Piece<>{}.write(step.rows_out + (first_row + take_lowest(padding)) * step.row_bytes, columns);
    }
    if (!columns.is_first_piece() || !has_row) return;
    const int row = first_row + lane_index();
    if (step.links_out != step.links) step.links_out[row] = link;
    if (step.weights != nullptr) step.weights_out[row] = link == kPaddingLink ? 0.0F : step.weights[row];
  });
}

template <class T>
__global__ void __launch_bounds__(kWideBlock) fold(const __grid_constant__ FoldRows step) {
  const auto address = [&](int row) { return row < 0 ? nullptr : step.rows + row * step.row_bytes; };
  each_batch(step, [&](int first_row, Columns columns, int link, bool has_row) {
    for (unsigned heads = heads_with_work(link, step.rows_out == step.rows); heads != 0;) {
      const int lane = take_lowest(heads);
      PieceSum<T> sum;
      int first = first_row + lane;
      int second = next_row(__shfl_sync(kAllLanes, link, lane));
      while (first >= 0) {
        const int third = second < 0 ? -1 : next_row(step.links[second]);
        sum.add(address(first), address(second), columns);
        first = third;
        second = third < 0 ? -1 : next_row(step.links[third]);
      }
      sum.write(step.rows_out + (first_row + lane) * step.row_bytes, columns);
    }
    const int row = first_row + lane_index();
    if (columns.is_first_piece() && has_row && step.weights != nullptr) step.weights_out[row] = step.weights[row];
  });
}

template <class T>
__global__ void __launch_bounds__(kWideBlock) gather(const __grid_constant__ GatherRows step) {
  const bool is_broken = step.member.header->broken != 0;
  each_piece(step.tokens, step.row_bytes, [&](int token, Columns columns) {
    std::byte* out = step.hidden + token * step.row_bytes;
    const int top_k = step.member.geometry.top_k;
    const bool has_weight = columns.is_first_piece() && step.weights != nullptr && lane_index() < top_k;
    if (is_broken) {  // all ones is NaN in either type: the result of a failed call must not pass for a number
      columns.each([&](int, int at) { *reinterpret_cast<uint4*>(out + at) = {~0U, ~0U, ~0U, ~0U}; });
      if (has_weight) step.weights[token * top_k + lane_index()] = __uint_as_float(~0U);
      return;
    }
    const Pair pair(step.member.geometry, step.destinations, token);
    const std::byte* source = step.rows[pair.rank] + pair.row * step.row_bytes;
    PieceSum<T> sum;
    for (unsigned heads = __ballot_sync(kAllLanes, pair.destination >= 0); heads != 0;) {
      const std::byte* first = from_lane(source, take_lowest(heads));
      sum.add(first, heads == 0 ? nullptr : from_lane(source, take_lowest(heads)), columns);
    }
    sum.write(out, columns);
    if (has_weight) {
      step.weights[pair.index] = pair.destination == kNowhere ? 0.0F : step.row_weights[pair.rank][pair.row];
    }
  });
}

template <class Step>
std::int64_t batch_pieces(const Step& step) {
  return ceil_div(step.member.geometry.rows, kRowsPerBatch) * pieces_in(step.row_bytes);
}

}  // namespace

void run(const ScatterRows& step, Launch launch) {
  launch_warps(scatter, step.tokens * pieces_in(step.row_bytes), launch, step);
}

void run(const ExpandRows& step, Launch launch) { launch_warps(expand, batch_pieces(step), launch, step); }

void run(const FoldRows& step, Launch launch) {
  launch_warps(step.element == Element::bfloat16 ? fold<__nv_bfloat16> : fold<float>, batch_pieces(step), launch, step);
}

void run(const GatherRows& step, Launch launch) {
  launch_warps(step.element == Element::bfloat16 ? gather<__nv_bfloat16> : gather<float>,
               step.tokens * pieces_in(step.row_bytes), launch, step);
}

}  // namespace tercet::ep::cuda
