#include "tercet/ep/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <random>
#include <stdexcept>

namespace tercet::ep {
namespace {

void expect_conserved_and_balanced(const std::vector<std::int32_t>& counts, int ranks) {
  const int experts = static_cast<int>(counts.size()) / ranks;
  const int homed = (experts + ranks - 1) / ranks;
  const Placement placement = plan(counts, ranks);
  std::vector<std::int64_t> shares(ranks);
  std::vector<std::int64_t> unplaced(experts);
  std::vector<int> copies(ranks);
  for (int i = 0; i < ranks * experts; ++i) {
    ASSERT_GE(placement.load[i], 0);
    shares[i / experts] += placement.load[i];
    unplaced[i % experts] += counts[i] - placement.load[i];
    copies[i / experts] += placement.load[i] > 0 && i % experts / homed != i / experts ? 1 : 0;
  }
  EXPECT_EQ(std::ranges::count(unplaced, 0), experts);
  EXPECT_LE(std::ranges::max(shares) - std::ranges::min(shares), 1);
  EXPECT_LE(std::ranges::max(copies), homed);
}

TEST(Plan, ConservesAndBalancesRandomCounts) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto ranks = 1 + random() % 12;
    std::vector<std::int32_t> counts(ranks * (1 + random() % 40));
    for (std::int32_t& count : counts) count = static_cast<int>(random() % (1U << random() % 12));
    expect_conserved_and_balanced(counts, static_cast<int>(ranks));
  }
}

TEST(Plan, TakesTheLargestSizesAndTotal) {
  std::vector<std::int32_t> counts(std::size_t{kMaxRanks} * kMaxExperts, 1);
  counts.back() = INT_MAX - static_cast<int>(counts.size() - 1);
  expect_conserved_and_balanced(counts, kMaxRanks);
  EXPECT_EQ(plan(counts, kMaxRanks, 1e9).copies, 0);
}

TEST(Plan, RefusesBadInput) {
  EXPECT_THROW(plan(std::vector{1, 2, 3}, 2), std::invalid_argument);
  EXPECT_THROW(plan(std::vector{1, 2}, 0), std::invalid_argument);
  EXPECT_THROW(plan({}, 1), std::invalid_argument);
  EXPECT_THROW(plan(std::vector{1, -2}, 1), std::invalid_argument);
  EXPECT_THROW(plan(std::vector{1, INT_MAX}, 1), std::invalid_argument);
  EXPECT_THROW(plan(std::vector{1, 2}, 1, -0.5), std::invalid_argument);
}

}  // namespace
}  // namespace tercet::ep
