#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "plan/cluster_balance.h"

namespace tercet::ep {
namespace {

struct ClusterProblem {
  Geometry geometry;
  std::vector<int> counts;
  std::vector<int> node_starts;
  std::vector<int> shares;
  std::vector<int> held;

  std::optional<std::vector<int>> solve() const {
    const Cluster cluster{static_cast<int>(node_starts.size()) - 1, node_starts.data(), shares.data(),
                          static_cast<int>(held.size()) / geometry.ranks, held.data()};
    std::vector<int> hot(ClusterScratch::hot_ints(geometry), INT_MIN);
    std::vector<int> moves(ClusterScratch::move_ints(geometry), INT_MIN);
    std::vector<int> load(counts.size(), -1);
    ClusterBalance<OneThread> balance(geometry, {counts.data(), geometry.experts}, cluster,
                                      {geometry, hot.data(), moves.data()});
    return balance.solve(load.data()) ? std::optional(load) : std::nullopt;
  }

  /// [ranks, homed], as a plan lists them.
  std::vector<int> copies_in(const std::vector<int>& load) const {
    std::vector<int> table;
    for (int rank = 0; rank < geometry.ranks; ++rank) {
      for (int expert = 0; expert < geometry.experts; ++expert) {
        if (geometry.home(expert) != rank && load[rank * geometry.experts + expert] > 0) table.push_back(expert);
      }
      EXPECT_LE(std::ssize(table), (rank + 1) * geometry.homed());
      table.resize(static_cast<std::size_t>(rank + 1) * geometry.homed(), -1);
    }
    return table;
  }

  void draw_counts(std::mt19937& random) {
    std::vector<unsigned> ceilings(geometry.experts);
    for (unsigned& ceiling : ceilings) ceiling = 1U << random() % 12;
    counts.resize(static_cast<std::size_t>(geometry.ranks) * geometry.experts);
    for (std::size_t i = 0; i < counts.size(); ++i)
      counts[i] = static_cast<int>(random() % ceilings[i % ceilings.size()]);
  }

  void expect_valid(const std::vector<int>& load) const {
    const Geometry& g = geometry;
    const std::int64_t pairs = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
    const std::int64_t whole = std::accumulate(shares.begin(), shares.end(), std::int64_t{0});
    std::vector<std::int64_t> unplaced(g.experts);
    for (int rank = 0; rank < g.ranks; ++rank) {
      std::int64_t total = 0;
      for (int expert = 0; expert < g.experts; ++expert) {
        const int i = rank * g.experts + expert;
        ASSERT_GE(load[i], 0);
        total += load[i];
        unplaced[expert] += counts[i] - load[i];
      }
      const std::int64_t least = pairs * shares[rank] / whole;
      EXPECT_LE(total, std::max(ceil_div(pairs * shares[rank], whole), least + least * g.tolerance / kMillion));
      EXPECT_TRUE(g.tolerance > 0 || total >= least);
    }
    EXPECT_EQ(std::ranges::count(unplaced, 0), g.experts);
    copies_in(load);
  }
};

ClusterProblem draw_cluster(std::mt19937& random, bool has_equal_shares) {
  const auto ranks = static_cast<int>(1 + random() % 16);
  const auto experts = static_cast<int>(1 + random() % 80);
  ClusterProblem problem;
  problem.geometry = make_geometry(ranks, experts, 0, 1, 1, random() % 3 == 0 ? 0.05 : 0.0);
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank == 0 || random() % 4 == 0) problem.node_starts.push_back(rank);
    problem.shares.push_back(has_equal_shares ? 1 : kMaxShare >> random() % 2);
  }
  problem.node_starts.push_back(ranks);
  problem.draw_counts(random);
  return problem;
}

TEST(ClusterPlan, ConservesMeetsTheSharesAndFitsTheSlots) {
  int solved = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    ClusterProblem problem = draw_cluster(random, seed % 2 == 0);
    for (int step = 0; step < 3; ++step) {
      const auto load = problem.solve();
      if (!load) break;
      ++solved;
      problem.expect_valid(*load);
      problem.held = problem.copies_in(*load);
      problem.draw_counts(random);
    }
  }
  EXPECT_GT(solved, 2700);
}

TEST(ClusterPlan, TheSameCountsNeedNoCopyButThoseHeld) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    ClusterProblem problem = draw_cluster(random, seed % 2 == 0);
    const auto first = problem.solve();
    if (!first) continue;
    problem.held = problem.copies_in(*first);
    const std::vector<int> again = problem.copies_in(problem.solve().value_or(problem.counts));
    const int homed = problem.geometry.homed();
    for (int i = 0; i < std::ssize(again); ++i) {
      const auto slots = std::span(problem.held).subspan(static_cast<std::size_t>(i / homed) * homed, homed);
      EXPECT_TRUE(again[i] < 0 || std::ranges::count(slots, again[i]) == 1);
    }
  }
}

TEST(ClusterPlan, TakesTheLargestTotal) {
  ClusterProblem problem{.geometry = make_geometry(kMaxRanks, kMaxExperts, 0, 1, 1, 0.0),
                         .counts = std::vector(std::size_t{kMaxRanks} * kMaxExperts, 1),
                         .node_starts = {0, 8, kMaxRanks},
                         .shares = std::vector(kMaxRanks, kMaxShare),
                         .held = {}};
  problem.counts.back() = INT_MAX - static_cast<int>(problem.counts.size() - 1);
  for (const int tolerance : {0, 20'000, 256'000'000}) {
    problem.geometry.tolerance = tolerance;
    problem.expect_valid(problem.solve().value_or(problem.counts));
  }
}

}  // namespace
}  // namespace tercet::ep
