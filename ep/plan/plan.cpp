#include "tercet/ep/plan.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <stdexcept>

#include "plan/balance.h"

namespace tercet::ep {

Placement plan(std::span<const std::int32_t> counts, int ranks, double tolerance) {
  if (ranks < 1 || std::ssize(counts) % ranks != 0) throw std::invalid_argument("counts must be [ranks, experts]");
  const Geometry geometry = make_geometry(ranks, std::ssize(counts) / ranks, 0, 1, 1, tolerance);
  if (std::ranges::min(counts) < 0) throw std::invalid_argument("counts must not be negative");
  if (std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) > INT_MAX) {
    throw std::invalid_argument("counts must add up to less than 2^31");
  }
  std::vector<int> hot(BalanceScratch::hot_ints(geometry));
  std::vector<int> moves(BalanceScratch::move_ints(geometry));
  Placement placement{.load = std::vector<std::int32_t>(counts.size())};
  placement.copies = balance<OneThread>(geometry, {counts.data(), geometry.experts},
                                        {geometry, hot.data(), moves.data()}, placement.load.data());
  return placement;
}

}  // namespace tercet::ep
