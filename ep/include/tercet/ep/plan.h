#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tercet::ep {

inline constexpr int kMaxRanks = 256;
inline constexpr int kMaxExperts = 4096;

struct Placement {
  /// [ranks, experts]: how many of each expert's pairs each rank computes.
  std::vector<std::int32_t> load;
  /// How many times an expert is computed away from its home, which is rank expert / ceil(experts / ranks).
  int copies = 0;
};

/// Shares out token-expert pairs. `counts` is [ranks, experts]: how many pairs each rank sends to each expert.
/// The ranks' totals differ by at most one. With a tolerance, such as 0.02, a rank may instead exceed the mean by that
/// fraction. Throws std::invalid_argument for a negative count, or for 2^31 pairs or more.
Placement plan(std::span<const std::int32_t> counts, int ranks, double tolerance = 0);

}  // namespace tercet::ep
