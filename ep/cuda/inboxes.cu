#include "cuda/block_team.cuh"
#include "cuda/inboxes.h"
#include "cuda/row_pieces.cuh"

namespace tercet::ep::cuda {
namespace {

constexpr int kElsewhere = -1;
constexpr int kBadId = -2;  // the pair's weight holds the id's bits; one that is too high lies as far past the seats
constexpr int kTallyThreads = 256;
constexpr int kSortThreads = 256;

/// Multiples of the golden ratio spread evenly, however few of them there are.
__device__ int route_of(int rank, int token, int ranks) {
  return int(unsigned(token * ranks + rank) * 0x9E3779B9U >> (32 - kRouteBits));
}

__global__ void __launch_bounds__(kWideBlock) post(const __grid_constant__ PostTokens step) {
  const Geometry& g = step.member.geometry;
  const int rank = step.member.rank;
  const int seats = g.homed();
  const bool is_broken = step.member.header->broken != 0;
  if (warp_index() == 0) {
    for (int i = lane_index(); i <= seats; i += kWarp) step.tallies[i] = 0;
    for (int peer = lane_index(); peer < g.ranks && !is_broken; peer += kWarp)
      step.token_counts[peer][rank] = step.tokens;
    if (lane_index() == 0) ++step.seen[step.experts];
  }
  if (is_broken) return;
  RowPart(step.row_bytes).share_out(step.tokens, [&](int token, Columns columns) {
    Piece piece;
    piece.read(step.hidden + token * step.row_bytes, columns);
    const bool has_pair = lane_index() < g.top_k;
    const int pair = token * g.top_k + lane_index();
    const int id = has_pair ? step.ids[pair] : -1;
    const float weight = has_pair ? step.given_weights[pair] : 0.0F;
    const bool exists = id >= 0 && id < step.experts;
    const int seat = exists ? step.routes[(id << kRouteBits) + route_of(rank, token, g.ranks)] : -1;
    const int target = exists ? seat / seats : -1;
    const bool is_head = (__match_any_sync(kAllLanes, target) & earlier_lanes()) == 0 && exists;
    const int place = rank * step.capacity + token;
    for (unsigned heads = __ballot_sync(kAllLanes, is_head); heads != 0;) {
      piece.write(step.rows[__shfl_sync(kAllLanes, target, take_lowest(heads))] + place * step.row_bytes, columns);
    }
    if (!columns.is_first_piece || !has_pair) return;
    step.destinations[pair] = is_head ? target * g.rows + token : kNowhere;
    if (exists) atomicAdd(reinterpret_cast<unsigned long long*>(step.seen + id), 1ULL);
    const bool is_bad = !exists && id != -1;
    const int spare_ids = g.experts - step.experts;
    const float bad_id = __int_as_float(id < 0 ? id : min(id, INT_MAX - spare_ids) + spare_ids);
    const int entry = place * g.top_k + lane_index();
    for (int peer = 0; peer < g.ranks; ++peer) {
      step.segments[peer][entry] = peer == target ? seat - target * seats : (is_bad ? kBadId : kElsewhere);
      if (peer == target || is_bad) step.weights[peer][entry] = is_bad ? bad_id : weight;
    }
  });
}

__device__ bool is_posted(const Inboxes& boxes, int place) {
  return place % boxes.capacity < boxes.token_counts[boxes.member.rank][place / boxes.capacity];
}

/// Numbers the pairs within their segments. The last tally finds the first bad id, counting back from INT_MAX.
__global__ void __launch_bounds__(kTallyThreads) tally(const __grid_constant__ OpenInbox step) {
  const Geometry& g = step.member.geometry;
  const int entry = blockIdx.x * kTallyThreads + threadIdx.x;
  if (entry >= g.ranks * step.capacity * g.top_k) return;
  const int segment = step.segments[step.member.rank][entry];
  const bool counts = is_posted(step, entry / g.top_k) && step.member.header->broken == 0;
  step.ordinals[entry] = counts && segment >= 0 ? atomicAdd(step.tallies + segment, 1) : -1;
  if (counts && segment == kBadId) atomicMax(step.tallies + g.homed(), INT_MAX - entry);
}

__device__ void report_bad_id(const OpenInbox& step, int entry) {
  const int place = entry / step.member.geometry.top_k;
  step.report->bad_id_rank = place / step.capacity;
  step.report->bad_id_token = place % step.capacity;
  step.report->bad_id = __float_as_int(step.weights[step.member.rank][entry]);
  __threadfence_system();
  step.report->bad_id_found = 1;
}

/// Every block works out where the segments start, which spares a kernel.
__global__ void __launch_bounds__(kSortThreads) sort(const __grid_constant__ OpenInbox step) {
  extern __shared__ int starts[];
  const Geometry& g = step.member.geometry;
  const int rank = step.member.rank;
  const int seats = g.homed();
  BlockTeam::each(seats, [&](int i) { starts[i] = ceil_div(step.tallies[i], g.padding) * g.padding; });
  BlockTeam::each_in_a_group(1, [&](int) {
    for (int batch = 0, end = 0; batch < g.segments(); batch += kWarp) {
      const int i = batch + lane_index();
      const int rows = i < seats ? starts[i] : 0;
      const int start = end + BlockTeam::sum_of_earlier_lanes(rows);
      if (i < seats) starts[i] = start;
      if (i < g.segments() && blockIdx.x == 0) step.segment_ends[i] = start + rows;
      end += BlockTeam::sum(rows);
    }
  });
  if (blockIdx.x == 0 && threadIdx.x == 0 && step.tallies[seats] != 0)
    report_bad_id(step, INT_MAX - step.tallies[seats]);

  RowPart(step.row_bytes).share_out(g.ranks * step.capacity, [&](int place, Columns columns) {
    const int entry = place * g.top_k + lane_index();
    const int ordinal = lane_index() < g.top_k ? step.ordinals[entry] : -1;
    unsigned pairs = __ballot_sync(kAllLanes, ordinal >= 0);
    if (pairs == 0) return;
    Piece piece;
    piece.read(step.rows[rank] + place * step.row_bytes, columns);
    const int row = ordinal < 0 ? -1 : starts[step.segments[rank][entry]] + ordinal;
    if (columns.is_first_piece && row >= 0) step.weights_out[row] = step.weights[rank][entry];
    while (pairs != 0) {
      piece.write(step.rows_out + __shfl_sync(kAllLanes, row, take_lowest(pairs)) * step.row_bytes, columns);
    }
  });
}

__global__ void __launch_bounds__(kWideBlock) answer(const __grid_constant__ AnswerTokens step) {
  const Geometry& g = step.member.geometry;
  const int rank = step.member.rank;
  RowPart(step.row_bytes).share_out(g.ranks * step.capacity, [&](int place, Columns columns) {
    const int entry = place * g.top_k + lane_index();
    const int ordinal = lane_index() < g.top_k ? step.ordinals[entry] : -1;
    const int segment = lane_index() < g.top_k ? step.segments[rank][entry] : -1;
    unsigned pairs = __ballot_sync(kAllLanes, ordinal >= 0);
    if (pairs == 0) return;
    const int start = ordinal >= 0 && segment > 0 ? step.segment_ends[segment - 1] : 0;
    PieceSum<__nv_bfloat16> sum;
    sum.add_each(pairs, step.results + (start + ordinal) * step.row_bytes, columns);
    const int token = place % step.capacity;
    sum.write(step.answers[place / step.capacity] + (rank * step.capacity + token) * step.row_bytes, columns);
  });
}

std::int64_t inbox_pieces(const Inboxes& boxes) {
  return std::int64_t{boxes.member.geometry.ranks} * boxes.capacity * RowPart(boxes.row_bytes).pieces();
}

}  // namespace

void run(const PostTokens& step, Launch launch) {
  launch_warps(post, std::max(1, step.tokens * RowPart(step.row_bytes).pieces()), launch, step);
}

void run(const OpenInbox& step, Launch launch) {
  const Geometry& g = step.member.geometry;
  launch_kernel(tally, {unsigned(ceil_div(g.ranks * step.capacity * g.top_k, kTallyThreads)), kTallyThreads}, launch,
                step);
  const auto blocks = std::min<std::int64_t>(ceil_div<std::int64_t>(inbox_pieces(step), kSortThreads / kWarp),
                                             4 * device_attribute(cudaDevAttrMultiProcessorCount));
  launch_kernel(sort, {unsigned(blocks), kSortThreads, sizeof(int) * g.homed()}, launch, step);
}

void run(const AnswerTokens& step, Launch launch) { launch_warps(answer, inbox_pieces(step), launch, step); }

}  // namespace tercet::ep::cuda
