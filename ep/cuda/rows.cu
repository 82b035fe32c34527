#include "cuda/row_pieces.cuh"

namespace tercet::ep::cuda {
namespace {

constexpr int kRowsPerBatch = 16;         // whose links a warp reads at once
constexpr int kPrefetchingBlocks = 2048;  // about as many as start together
constexpr int kScalesPerSector = 8;

/// A lane's scale, if it has one, among a row's. The first pieces take them all, so that a write is seldom split.
class Scale {
 public:
  __device__ Scale(const Scales& scales, Columns columns)
      : count_(scales.count), index_(columns.start / kPieceBytes * kWarp + lane_index()) {}

  __device__ float read(const float* scales, std::int64_t row) const {
    return index_ < count_ ? scales[row * count_ + index_] : 0.0F;
  }
  __device__ void write(float* scales, std::int64_t row, float value) const {
    if (index_ < count_) scales[row * count_ + index_] = value;
  }

 private:
  int count_;
  int index_;
};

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

__device__ bool is_everything(Span span) { return span.first == 0 && span.last == INT_MAX; }

__device__ unsigned due_heads(const Pair& pair, Span due_rows) {
  if (is_everything(due_rows)) return __ballot_sync(kAllLanes, pair.destination >= 0);
  const unsigned alike = __match_any_sync(kAllLanes, pair.destination == kNowhere ? -1 : pair.rank);
  const int lowest_row = __reduce_min_sync(alike, pair.row);
  return __ballot_sync(kAllLanes, pair.destination >= 0 && due_rows.has(lowest_row));
}

__global__ void __launch_bounds__(kWidestBlock) scatter(const __grid_constant__ ScatterRows step) {
  if (step.member.header->broken != 0) return;
  const bool sends_most = step.due_rows.last == INT_MAX;  // so it reads a token before it knows that it is due
  RowPart(step.row_bytes).share_out(step.tokens, [&](int token, Columns columns) {
    const Scale scale(step.scales, columns);
    const float factor = scale.read(step.scales.given, token);
    Piece piece;
    if (sends_most) piece.read(step.hidden + token * step.row_bytes, columns);
    const Pair pair(step.member.geometry, step.destinations, token);
    unsigned heads = due_heads(pair, step.due_rows);
    if (!sends_most && heads != 0) piece.read(step.hidden + token * step.row_bytes, columns);
    while (heads != 0) {
      const int lane = take_lowest(heads);
      const int rank = __shfl_sync(kAllLanes, pair.rank, lane);
      const int row = __shfl_sync(kAllLanes, pair.row, lane);
      piece.write(step.rows[rank] + row * step.row_bytes, columns);
      scale.write(step.scales.results[rank], row, factor);
    }
    if (!columns.is_first_piece || pair.destination == kNowhere) return;
    if (step.weights != nullptr) step.row_weights[pair.rank][pair.row] = step.weights[pair.index];
    if (step.links != nullptr) step.row_links[pair.rank][pair.row] = step.links[pair.index];
  });
}

/// Consecutive rows, one on each of a warp's first lanes.
struct Batch {
  int first_row;
  bool has_row;
  int link;

  __device__ int row() const { return first_row + lane_index(); }
};

/// Calls `visit(batch, columns)` for each piece of each batch.
template <class Step, class Visit>
__device__ __forceinline__ void each_batch(const Step& step, RowPart part, Visit visit) {
  const int used = min(*step.used_rows, step.member.geometry.rows);
  if (step.member.header->broken != 0) return;
  part.share_out(ceil_div(used, kRowsPerBatch), [&](int batch, Columns columns) {
    const int row = batch * kRowsPerBatch + lane_index();
    const bool has_row = lane_index() < kRowsPerBatch && row < used;
    visit(Batch{batch * kRowsPerBatch, has_row, has_row ? step.links[row] : make_link(false, -1)}, columns);
  });
}

/// The heads with a due row to write. In place, a head's own row is done already.
__device__ unsigned heads_with_work(const Batch& batch, const int* links, bool in_place, Span due_rows = {}) {
  int row = !is_head(batch.link) ? -1 : (in_place ? next_row(batch.link) : batch.row());
  while (row >= 0 && !due_rows.has(row)) row = next_row(links[row]);
  return __ballot_sync(kAllLanes, row >= 0);
}

/// A row's scales share sectors with its neighbours'. A partial write to one that is not in the cache has to fetch it,
/// so the first blocks fetch them all in order, and ask that the rows do not push them out.
__device__ void prefetch_scales(const ExpandRows& step) {
  const int blocks = min(int(gridDim.x), kPrefetchingBlocks);
  if (step.scales.count == 0 || int(blockIdx.x) >= blocks) return;
  const std::int64_t count = std::int64_t{min(*step.used_rows, step.member.geometry.rows)} * step.scales.count;
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i * kScalesPerSector < count; i += blocks * blockDim.x) {
    asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(step.scales.results.first + i * kScalesPerSector));
  }
}

__global__ void __launch_bounds__(kWidestBlock) expand(const __grid_constant__ ExpandRows step) {
  prefetch_scales(step);
  const bool in_place = step.rows_out == step.rows;
  each_batch(step, RowPart(step.row_bytes), [&](const Batch& batch, Columns columns) {
    const Scale scale(step.scales, columns);
    const auto write = [&](int row, const Piece& piece, float factor) {
      piece.write(step.rows_out + row * step.row_bytes, columns);
      scale.write(step.scales.results.first, row, factor);
    };
    for (unsigned heads = heads_with_work(batch, step.links, in_place, step.due_rows); heads != 0;) {
      const int lane = take_lowest(heads);
      Piece piece;
      piece.read(step.rows + (batch.first_row + lane) * step.row_bytes, columns);
      const float factor = scale.read(step.scales.given, batch.first_row + lane);
      int to = in_place ? next_row(__shfl_sync(kAllLanes, batch.link, lane)) : batch.first_row + lane;
      while (to >= 0) {
        const int next = next_row(step.links[to]);
        if (step.due_rows.has(to)) write(to, piece, factor);
        to = next;
      }
    }
    const int row = batch.row();
    for (unsigned padding = __ballot_sync(kAllLanes, batch.link == kPaddingLink && step.due_rows.has(row));
         padding != 0;) {
      write(batch.first_row + take_lowest(padding), {}, 0.0F);
    }
    if (!columns.is_first_piece || !batch.has_row) return;
    if (step.links_out != step.links) step.links_out[row] = batch.link;
    if (step.weights != nullptr) step.weights_out[row] = batch.link == kPaddingLink ? 0.0F : step.weights[row];
  });
}

template <class T>
__global__ void __launch_bounds__(kWideBlock) fold(const __grid_constant__ FoldRows step) {
  const auto address = [&](int row) { return row < 0 ? nullptr : step.rows + row * step.row_bytes; };
  each_batch(step, RowPart(step.row_bytes, step.due_bytes), [&](const Batch& batch, Columns columns) {
    for (unsigned heads = heads_with_work(batch, step.links, step.rows_out == step.rows); heads != 0;) {
      const int lane = take_lowest(heads);
      PieceSum<T> sum;
      int first = batch.first_row + lane;
      int second = next_row(__shfl_sync(kAllLanes, batch.link, lane));
      while (first >= 0) {
        const int third = second < 0 ? -1 : next_row(step.links[second]);
        sum.add(address(first), address(second), columns);
        first = third;
        second = third < 0 ? -1 : next_row(step.links[third]);
      }
      sum.write(step.rows_out + (batch.first_row + lane) * step.row_bytes, columns);
    }
    const int row = batch.row();
    if (columns.is_first_piece && batch.has_row && step.weights != nullptr) step.weights_out[row] = step.weights[row];
  });
}

template <class T>
__global__ void __launch_bounds__(kWideBlock) gather(const __grid_constant__ GatherRows step) {
  const bool is_broken = step.member.header->broken != 0;
  RowPart(step.row_bytes, step.due_bytes).share_out(step.tokens, [&](int token, Columns columns) {
    std::byte* out = step.hidden + token * step.row_bytes;
    const int top_k = step.member.geometry.top_k;
    const bool has_weight = columns.is_first_piece && step.weights != nullptr && lane_index() < top_k;
    if (is_broken) {  // all ones is NaN in either type: the result of a failed call must not pass for a number
      columns.each([&](int, int at) { *reinterpret_cast<uint4*>(out + at) = {~0U, ~0U, ~0U, ~0U}; });
      if (has_weight) step.weights[token * top_k + lane_index()] = __uint_as_float(~0U);
      return;
    }
    const Pair pair(step.member.geometry, step.destinations, token);
    PieceSum<T> sum;
    sum.add_each(__ballot_sync(kAllLanes, pair.destination >= 0), step.rows[pair.rank] + pair.row * step.row_bytes,
                 columns);
    sum.write(out, columns);
    if (has_weight) {
      step.weights[pair.index] = pair.destination == kNowhere ? 0.0F : step.row_weights[pair.rank][pair.row];
    }
  });
}

template <int kLimitedThreads, class Step>
void launch_batches(void (*kernel)(Step), const Step& step, RowPart part, Launch launch) {
  const std::int64_t batches = ceil_div(step.member.geometry.rows, kRowsPerBatch);
  launch_warps<kLimitedThreads>(kernel, batches * part.pieces(), launch, step);
}

}  // namespace

void run(const ScatterRows& step, Launch launch) {
  launch_warps<kWidestBlock>(scatter, std::int64_t{step.tokens} * RowPart(step.row_bytes).pieces(), launch, step);
}

void run(const ExpandRows& step, Launch launch) {
  launch_batches<kWidestBlock>(expand, step, RowPart(step.row_bytes), launch);
}

void run(const FoldRows& step, Launch launch) {
  launch_batches<kWideBlock>(step.element == Element::bfloat16 ? fold<__nv_bfloat16> : fold<float>, step,
                             RowPart(step.row_bytes, step.due_bytes), launch);
}

void run(const GatherRows& step, Launch launch) {
  launch_warps(step.element == Element::bfloat16 ? gather<__nv_bfloat16> : gather<float>,
               std::int64_t{step.tokens} * RowPart(step.row_bytes, step.due_bytes).pieces(), launch, step);
}

}  // namespace tercet::ep::cuda
