#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "plan/cluster_balance.h"
#include "plan/layout.h"
#include "transport/protocol.h"

// The steps that a call is made of. cpu/cpu.h and cuda/cuda.h each run all of them, with the same bits as a result.
// No step waits for a peer: the caller puts barriers between them. An optional array is null when it is absent.

namespace tercet::ep {

enum class Element : std::uint8_t { bfloat16, float32 };

struct Member {
  Geometry geometry;
  int rank = 0;
  Header* header = nullptr;
};

/// The GPU counts pairs in blocks of this many.
inline constexpr int kPairsPerBlock = 1024;

struct PlanScratch {
  int* moves;
  int* hot;
  int* layout;
  int* block_starts;  ///< [blocks, experts + 1]; the last column is the block's first bad pair

  TERCET_PORTABLE PlanScratch(const Geometry& g, int* memory)
      : moves(memory),
        hot(moves + move_ints(g)),
        layout(hot + hot_ints(g)),
        block_starts(layout + LayoutScratch::ints(g)) {}

  // The two planners never run at once.
  TERCET_PORTABLE static int move_ints(const Geometry& g) {
    return std::max(BalanceScratch::move_ints(g), ClusterScratch::move_ints(g));
  }
  TERCET_PORTABLE static int hot_ints(const Geometry& g) {
    return std::max(BalanceScratch::hot_ints(g), ClusterScratch::hot_ints(g));
  }

  static std::int64_t ints(const Geometry& g, std::int64_t tokens) {
    const auto blocks = ceil_div<std::int64_t>(tokens * g.top_k, kPairsPerBlock);
    return move_ints(g) + hot_ints(g) + LayoutScratch::ints(g) + blocks * (g.experts + 1);
  }
};

/// Counts this rank's pairs by expert, and gives every rank the counts.
struct CountPairs {
  Member member;
  int tokens;
  const int* ids;  ///< [tokens, top_k]
  int* ordinals;   ///< [tokens, top_k], for PlacePairs
  int* scratch;
  Peers<int> counts;  ///< [ranks, experts + kCountTrailer]
};

/// Plans the step from all ranks' counts, and finds each of this rank's pairs its row.
struct PlacePairs {
  Member member;
  int tokens;
  const int* ids;
  int* destinations;  ///< holds CountPairs' ordinals on entry
  int* scratch;
  const int* counts;
  PlanTables tables;
  int* stamp;       ///< which plan of the group this is
  int* pair_links;  ///< [tokens, top_k]: the link of each pair's row
  int* row_links;   ///< [rows]: only the padding's are written, and peers write the rest
  Report* report;
  Cluster cluster{};  ///< with no nodes, the ranks are all alike

  TERCET_PORTABLE Counts all_counts() const { return {counts, member.geometry.experts + kCountTrailer}; }
  /// Writes the load. `hot` is PlanScratch's, or faster memory of its size.
  template <class Team>
  TERCET_PORTABLE void solve_evenly(int* hot) const {
    const Geometry& g = member.geometry;
    balance<Team>(g, all_counts(), {g, hot, PlanScratch(g, scratch).moves}, tables.load);
  }
  /// The same. If the slots are too few, it returns false, and the load is yet to be written.
  template <class Team>
  TERCET_PORTABLE bool solve_for_cluster(int* hot) const {
    const Geometry& g = member.geometry;
    return ClusterBalance<Team>(g, all_counts(), cluster, {g, hot, PlanScratch(g, scratch).moves}).solve(tables.load);
  }
  TERCET_PORTABLE Layout layout() const {
    const Geometry& g = member.geometry;
    return {g, member.rank, all_counts(), tables, {g, PlanScratch(g, scratch).layout}};
  }
};

/// Rows of FP8 have a few float32 scales each, which go wherever the row goes.
struct Scales {
  int count = 0;
  const float* given = nullptr;
  Peers<float> results;  ///< a step within one rank has no stride
};

/// Writes each token to its head row on each of its ranks, and each pair's weight and link to the pair's row.
struct ScatterRows {
  Member member;
  int tokens;
  std::int64_t row_bytes;
  const int* destinations;
  const std::byte* hidden;
  const float* weights;  ///< optional
  const int* links;      ///< optional
  Peers<std::byte> rows;
  Peers<float> row_weights;
  Peers<int> row_links;
  Scales scales{};
  Span due_rows{};  ///< a token goes only to the ranks where its lowest row is among these
};

/// Copies each received head to its token's other rows, and zeroes the padding. An output may be its input.
struct ExpandRows {
  Member member;
  std::int64_t row_bytes;
  const int* used_rows;
  const int* links;
  const std::byte* rows;
  const float* weights;  ///< optional
  int* links_out;
  std::byte* rows_out;
  float* weights_out;
  Scales scales{};
  Span due_rows{};  ///< only these are written; but all links and weights are
};

/// Adds up each token's rows in float32, into its head's place. An output may be its input.
struct FoldRows {
  Member member;
  std::int64_t row_bytes;
  Element element;
  const int* used_rows;
  const int* links;
  const std::byte* rows;
  const float* weights;  ///< optional
  std::byte* rows_out;
  float* weights_out;
  Span due_bytes{};  ///< of each row
};

/// Adds up each token's heads in float32, and brings back each pair's weight.
struct GatherRows {
  Member member;
  int tokens;
  std::int64_t row_bytes;
  Element element;
  const int* destinations;
  Peers<const std::byte> rows;
  Peers<const float> row_weights;
  std::byte* hidden;
  float* weights;    ///< optional
  Span due_bytes{};  ///< of each row
};

/// A tensor with a part for each of this rank's experts, and every rank's slots for such parts.
struct ExpertParts {
  Member member;
  const int* experts_to_copy;
  std::int64_t part_bytes;
  std::byte* own;
  Peers<std::byte> slots;
};

/// Writes this rank's experts into the slots that the plan gives them.
struct LendExperts : ExpertParts {};

/// Adds the slots of this rank's experts to its own parts, in float32 and in rank order.
struct CollectGradients : ExpertParts {
  Element element;
};

/// Zeroes the slots that this rank used.
struct ClearSlots : ExpertParts {};

}  // namespace tercet::ep
