// A whole dispatch and combine, with a thread for each rank and each array at its exact size, for the sanitizers.

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include "cpu/cpu.h"

namespace tercet::ep {
namespace {

constexpr int kWidth = 3;
constexpr int kScales = 2;
constexpr std::int64_t kRowBytes = kWidth * sizeof(float);

template <class T>
struct PerRank {
  std::int64_t size;
  std::vector<T> values;

  PerRank(int ranks, std::int64_t each) : size(each), values(ranks * each) {}
  template <class As = T>
  Peers<As> peers() {
    return {reinterpret_cast<As*>(values.data()), size * std::int64_t{sizeof(T)}};
  }
};

struct Windows {
  Geometry g;
  PerRank<Header> headers{g.ranks, 1};
  PerRank<int> counts{g.ranks, std::int64_t{g.ranks} * (g.experts + kCountTrailer)};
  PerRank<int> links{g.ranks, g.rows};
  PerRank<float> rows{g.ranks, std::int64_t{g.rows} * kWidth};
  PerRank<float> scales{g.ranks, std::int64_t{g.rows} * kScales};
};

void meet(Windows& windows, int rank) {
  Report report{};
  const Barrier barrier{windows.g.ranks, rank, windows.headers.peers(), &report, 2, nullptr, 60'000'000'000};
  cpu::arrive(barrier);
  EXPECT_TRUE(cpu::wait_for_peers(barrier));
  cpu::conclude(barrier);
  EXPECT_EQ(report.fault, Fault::none);
}

/// Each expert multiplies its rows by its number plus one. Rows go out in two ranges, and come back in two of columns.
void be_rank(Windows& windows, int rank, const std::vector<int>& ids, int row_cut) {
  const Geometry& g = windows.g;
  const Member member{g, rank, windows.headers.peers()[rank]};
  const int tokens = static_cast<int>(ids.size()) / g.top_k;
  const auto ints = [](std::int64_t count) { return std::vector<int>(count); };
  auto scratch = ints(PlanScratch::ints(g, tokens));
  auto destinations = ints(std::ssize(ids));
  auto pair_links = ints(std::ssize(ids));
  auto load = ints(std::int64_t{g.ranks} * g.experts);
  auto copies = ints(std::int64_t{g.ranks} * g.homed());
  auto ends = ints(g.segments());
  auto padding = ints(std::int64_t{2} * g.segments());
  auto copy_counts = ints(2);
  std::vector<float> hidden(std::int64_t{tokens} * kWidth);
  std::ranges::generate(hidden, [value = 100.0F * static_cast<float>(rank)]() mutable { return ++value; });
  std::vector<float> sums(hidden.size());
  std::vector<float> scales(std::int64_t{tokens} * kScales);
  for (int i = 0; i < tokens * kScales; ++i) scales[i] = hidden[i / kScales * kWidth + i % kScales];
  float* row_scales = windows.scales.peers()[rank];
  int* links = windows.links.peers()[rank];
  std::byte* rows = windows.rows.peers<std::byte>()[rank];
  int stamp = 0;
  Report report{};

  cpu::run(CountPairs{member, tokens, ids.data(), destinations.data(), scratch.data(), windows.counts.peers()});
  meet(windows, rank);
  cpu::run(PlacePairs{member,
                      tokens,
                      ids.data(),
                      destinations.data(),
                      scratch.data(),
                      windows.counts.peers()[rank],
                      {load.data(), copies.data(), ends.data(), padding.data(), copy_counts.data()},
                      &stamp,
                      pair_links.data(),
                      links,
                      &report});
  EXPECT_LE(ends.back(), g.rows);
  for (const Span due : {Span{0, row_cut}, Span{row_cut, INT_MAX}}) {
    cpu::run(ScatterRows{member,
                         tokens,
                         kRowBytes,
                         destinations.data(),
                         std::as_bytes(std::span(hidden)).data(),
                         nullptr,
                         due.first == 0 ? pair_links.data() : nullptr,
                         windows.rows.peers<std::byte>(),
                         {},
                         windows.links.peers(),
                         {kScales, scales.data(), windows.scales.peers()},
                         due});
    meet(windows, rank);
    cpu::run(ExpandRows{member,
                        kRowBytes,
                        &ends.back(),
                        links,
                        rows,
                        nullptr,
                        links,
                        rows,
                        nullptr,
                        {kScales, row_scales, {row_scales, 0}},
                        due});
  }
  for (int i = 0; i < ends.back() * kScales; ++i) {
    EXPECT_EQ(row_scales[i], windows.rows.peers()[rank][i / kScales * kWidth + i % kScales]);
  }
  for (int segment = 0, i = 0; segment < g.segments(); ++segment) {
    const int expert = segment < g.homed() ? rank * g.homed() + segment : copies[(rank - 1) * g.homed() + segment];
    for (; i < ends[segment] * kWidth; ++i) windows.rows.peers()[rank][i] *= static_cast<float>(expert + 1);
  }
  for (const Span due : {Span{0, sizeof(float)}, Span{sizeof(float), INT_MAX}}) {
    cpu::run(FoldRows{member, kRowBytes, Element::float32, &ends.back(), links, rows, nullptr, rows, nullptr, due});
    meet(windows, rank);
    cpu::run(GatherRows{member,
                        tokens,
                        kRowBytes,
                        Element::float32,
                        destinations.data(),
                        windows.rows.peers<const std::byte>(),
                        {},
                        std::as_writable_bytes(std::span(sums)).data(),
                        nullptr,
                        due});
  }

  for (int i = 0; i < tokens * kWidth; ++i) {
    int factor = 0;
    for (int k = 0; k < g.top_k; ++k) factor += ids[i / kWidth * g.top_k + k] + 1;
    ASSERT_EQ(sums[i], hidden[i] * static_cast<float>(factor));
  }
}

TEST(Exchange, EveryPairMeetsItsExpertAndComesBack) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const int tokens = up_to(30);
    Windows windows{make_geometry(up_to(6), up_to(20), tokens, up_to(5), up_to(9), seed % 3 * 0.1)};
    const int favourites = up_to(windows.g.experts);
    const int row_cut = up_to(windows.g.rows);
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < windows.g.ranks; ++rank) {
      // Every other case is full, which is when the receive buffer's bound is tight.
      const bool is_full = seed % 2 == 0;
      std::vector<int> ids(static_cast<std::size_t>(is_full ? tokens : up_to(tokens + 1) - 1) * windows.g.top_k);
      for (int& id : ids) id = is_full ? up_to(favourites) - 1 : up_to(favourites + 1) - 2;
      ranks.emplace_back(be_rank, std::ref(windows), rank, ids, row_cut);
    }
  }
}

}  // namespace
}  // namespace tercet::ep
