// A pair's row depends on how many earlier pairs name its expert. Those ordinals come from a stable count in three
// levels (lane, warp, block) and not from atomics, so the same routing always gives the same rows.

#include <climits>

#include "cuda/block_team.cuh"

namespace tercet::ep::cuda {
namespace {

constexpr int kCountWarps = 8;
constexpr int kCountRounds = kPairsPerBlock / (kCountWarps * kWarp);
constexpr int kSolveThreads = 1024;
constexpr int kPlaceThreads = 256;
static_assert(kSolveThreads / kWarp >= kCandidates, "all candidates run at once");

__device__ int* starts_of_block(const Geometry& g, int* scratch, int block) {
  return PlanScratch(g, scratch).block_starts + std::int64_t{block} * (g.experts + 1);
}

/// Leaves each pair's ordinal within its block, and the block's counts.
__global__ void __launch_bounds__(kCountWarps* kWarp) count_in_blocks(const CountPairs step) {
  extern __shared__ std::uint16_t warp_counts[];  // [kCountWarps, experts]
  __shared__ int first_bad;
  const Geometry& g = step.member.geometry;
  const int warp = threadIdx.x / kWarp;
  const int first = blockIdx.x * kPairsPerBlock + warp * kCountRounds * kWarp + lane_index();
  int experts[kCountRounds];
  int ordinals[kCountRounds];
#pragma unroll
  for (int round = 0; round < kCountRounds; ++round) {
    const int pair = first + round * kWarp;
    experts[round] = pair < step.tokens * g.top_k ? step.ids[pair] : -1;
  }
  if (threadIdx.x == 0) first_bad = INT_MAX;
  BlockTeam::each(kCountWarps * g.experts, [&](int i) { warp_counts[i] = 0; });

  std::uint16_t* counts = warp_counts + warp * g.experts;
#pragma unroll
  for (int round = 0; round < kCountRounds; ++round) {
    int& expert = experts[round];
    if (expert < -1 || expert >= g.experts) {
      atomicMin(&first_bad, first + round * kWarp);
      expert = -1;
    }
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const int before = expert < 0 ? 0 : counts[expert];
    ordinals[round] = before + __popc(alike & earlier_lanes());
    __syncwarp();
    if (expert >= 0 && (alike & earlier_lanes()) == 0) counts[expert] = before + __popc(alike);
    __syncwarp();
  }
  __syncthreads();

  int* block_counts = starts_of_block(g, step.scratch, blockIdx.x);
  if (threadIdx.x == 0) block_counts[g.experts] = first_bad;
  BlockTeam::each(g.experts, [&](int expert) {
    int sum = 0;
#pragma unroll
    for (int other = 0; other < kCountWarps; ++other) {
      const int count = warp_counts[other * g.experts + expert];
      warp_counts[other * g.experts + expert] = sum;
      sum += count;
    }
    block_counts[expert] = sum;
  });
#pragma unroll
  for (int round = 0; round < kCountRounds; ++round) {
    if (experts[round] >= 0) step.ordinals[first + round * kWarp] = counts[experts[round]] + ordinals[round];
  }
}

/// Turns the blocks' counts into starts, and sends the totals. A lane has a column, and a warp a stretch of blocks.
__global__ void __launch_bounds__(kWarp* kWarp) publish_counts(const CountPairs step, int blocks) {
  __shared__ int stretch_values[kWarp][kWarp];
  const Geometry& g = step.member.geometry;
  const int column = blockIdx.x * kWarp + lane_index();
  const int stretch = threadIdx.x / kWarp;
  const int first = stretch * ceil_div(blocks, kWarp);
  const int last = column <= g.experts ? min(blocks, first + ceil_div(blocks, kWarp)) : first;
  const bool is_count = column < g.experts;  // the last column wants its minimum
  const int neutral = is_count ? 0 : INT_MAX;
  const auto merge = [&](int a, int b) { return is_count ? a + b : min(a, b); };

  int value = neutral;
  for (int block = first; block < last; ++block) value = merge(value, starts_of_block(g, step.scratch, block)[column]);
  stretch_values[stretch][lane_index()] = value;
  __syncthreads();
  int total = neutral;
  int start = 0;
#pragma unroll
  for (int other = 0; other < kWarp; ++other) {
    if (other == stretch) start = total;
    total = merge(total, stretch_values[other][lane_index()]);
  }
  for (int block = first; is_count && block < last; ++block) {
    int& entry = starts_of_block(g, step.scratch, block)[column];
    const int count = entry;
    entry = start;
    start += count;
  }

  if (column > g.experts || step.member.header->broken != 0) return;
  for (int peer = stretch; peer < g.ranks; peer += kWarp) {
    int* row = step.counts[peer] + step.member.rank * (g.experts + kCountTrailer);
    if (is_count) {
      row[column] = total;
    } else {
      row[column] = total == INT_MAX ? 0 : total / g.top_k + 1;
      row[column + 1] = total == INT_MAX ? 0 : step.ids[total];
    }
  }
}

/// Every rank solves the whole plan for itself, which spares a second exchange. It is a template on where the hot
/// scratch lies, because loads from a known memory are quicker.
template <bool kForCluster, bool kFitsInShared>
__global__ void __launch_bounds__(kSolveThreads) solve(const __grid_constant__ PlacePairs step) {
  extern __shared__ int shared_scratch[];
  const Geometry& g = step.member.geometry;
  if (step.member.header->broken != 0) {
    // An empty plan, so that the caller's own kernels stay in bounds.
    BlockTeam::each(g.ranks * g.experts, [&](int i) { step.tables.load[i] = 0; });
    return;
  }
  if (threadIdx.x == kSolveThreads - 1) *step.stamp = int(++step.member.header->plans);
  const bool has_bad_id = threadIdx.x < g.ranks && step.all_counts()(threadIdx.x, g.experts) != 0;
  int* hot = kFitsInShared ? shared_scratch : PlanScratch(g, step.scratch).hot;
  if (!kForCluster || !step.solve_for_cluster<BlockTeam>(hot)) {
    __syncthreads();
    step.solve_evenly<BlockTeam>(hot);
    if (kForCluster && threadIdx.x == 0) step.report->plan_is_even = 1;
  }
  if (__syncthreads_or(has_bad_id) && threadIdx.x == 0) {
    describe_bad_id(g, step.counts, *step.report);
    __threadfence_system();
    step.report->bad_id_found = 1;
  }
}

__global__ void __launch_bounds__(kWarp) lay_out(const __grid_constant__ PlacePairs step) {
  step.layout().build<GridTeam>();
}

/// A token has `lanes_per_token` lanes, a power of two, so that its pairs meet within a warp.
__global__ void __launch_bounds__(kPlaceThreads) place(const __grid_constant__ PlacePairs step, int lanes_per_token) {
  const Geometry& g = step.member.geometry;
  const bool is_broken = step.member.header->broken != 0;
  for (int segment = warp_index(); segment < g.segments(); segment += warp_count()) {
    const int* range = step.tables.padding_ranges + 2 * segment;
    for (int i = lane_index(); i < range[1]; i += kWarp) step.row_links[range[0] + i] = kPaddingLink;
  }

  const int token = warp_index() * (kWarp / lanes_per_token) + lane_index() / lanes_per_token;
  const int k = lane_index() % lanes_per_token;
  const bool is_pair = token < step.tokens && k < g.top_k;
  const int pair = is_pair ? token * g.top_k + k : 0;
  const int expert = is_pair && !is_broken ? step.ids[pair] : -1;
  Place found{-1, -1};
  if (expert >= 0 && expert < g.experts) {
    const int block_start = starts_of_block(g, step.scratch, pair / kPairsPerBlock)[expert];
    found = step.layout().find(expert, block_start + step.destinations[pair]);
  }

  const unsigned alike = __match_any_sync(kAllLanes, (found.rank + 1) * kWarp + lane_index() / lanes_per_token);
  const bool head = (alike & earlier_lanes()) == 0;
  const unsigned later = alike & ~earlier_lanes() & ~(1U << lane_index());
  const int next = __shfl_sync(kAllLanes, found.row, later == 0 ? 0 : __ffs(later) - 1);
  if (!is_pair) return;
  const int position = found.rank * g.rows + found.row;
  step.destinations[pair] = found.rank < 0 ? kNowhere : (head ? position : ~position);
  step.pair_links[pair] = make_link(head, later == 0 ? -1 : next);
}

}  // namespace

void run(const CountPairs& step, Launch launch) {
  const Geometry& g = step.member.geometry;
  const int blocks = ceil_div(step.tokens * g.top_k, kPairsPerBlock);
  const std::size_t shared_bytes = sizeof(std::uint16_t) * kCountWarps * g.experts;
  launch_kernel(count_in_blocks, {unsigned(blocks), kCountWarps * kWarp, shared_bytes}, launch, step);
  launch_kernel(publish_counts, {unsigned(ceil_div(g.experts + 1, kWarp)), kWarp * kWarp}, launch, step, blocks);
}

void run(const PlacePairs& step, Launch launch) {
  const Geometry& g = step.member.geometry;
  const std::size_t shared_bytes = sizeof(int) * PlanScratch::hot_ints(g);
  const bool fits = shared_bytes <= std::size_t(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  auto* for_cluster = fits ? solve<true, true> : solve<true, false>;
  auto* for_equals = fits ? solve<false, true> : solve<false, false>;
  launch_kernel(step.cluster.nodes > 0 ? for_cluster : for_equals, {1, kSolveThreads, fits ? shared_bytes : 0}, launch,
                step);
  launch_kernel(lay_out, {unsigned(Layout::tasks(g, kWarp)), kWarp}, launch, step);

  int lanes_per_token = 1;
  while (lanes_per_token < g.top_k) lanes_per_token *= 2;
  const int for_pairs = ceil_div(step.tokens, kPlaceThreads / lanes_per_token);
  const int for_padding = ceil_div(g.segments(), kPlaceThreads / kWarp);
  launch_kernel(place, {unsigned(std::max(for_pairs, for_padding)), kPlaceThreads}, launch, step, lanes_per_token);
}

}  // namespace tercet::ep::cuda
