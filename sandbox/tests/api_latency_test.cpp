#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "api/latency_history.h"

namespace tercet::sandbox {
namespace {

LatencyHistory::Time at_second(int second) { return LatencyHistory::Time(std::chrono::seconds(second)); }

TEST(LatencyHistory, PercentilesAreAtMostATenthTooHigh) {
  LatencyHistory history;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<double> times(1000);
  for (double& time : times) {
    time = std::pow(10, std::uniform_real_distribution<>(-4, 2)(random));
    history.add("create", std::chrono::duration<double>(time), at_second(static_cast<int>(&time - times.data())));
  }
  std::ranges::sort(times);
  const Json whole = history.report(LatencyHistory::kSpan, at_second(1000))["operations"]["create"]["whole"];
  EXPECT_EQ(whole["count"], 1000);
  EXPECT_EQ(whole["max"], times.back());
  EXPECT_NEAR(whole["p50"].get<double>() / times[499], 1.05, 0.05);
  EXPECT_NEAR(whole["p99"].get<double>() / times[989], 1.05, 0.05);
}

TEST(LatencyHistory, ReportsOnlyThePeriodAndKeepsOnlyAnHour) {
  LatencyHistory history;
  history.add("pause", std::chrono::seconds(0), at_second(0));
  for (int second = 0; second < 9000; second += 5) history.add("fork", std::chrono::hours(9), at_second(second));
  const Json operations = history.report(std::chrono::seconds(60), at_second(9000))["operations"];
  EXPECT_FALSE(operations.contains("pause"));
  EXPECT_EQ(operations["fork"]["steps"].size(), 4);
  EXPECT_EQ(operations["fork"]["steps"][0],
            Json({{"start", 8940}, {"count", 3}, {"p50", 32400}, {"p99", 32400}, {"max", 32400}}));
  EXPECT_EQ(history.report(std::chrono::hours(9), at_second(9000))["operations"]["fork"]["steps"].size(), 241);
}

}  // namespace
}  // namespace tercet::sandbox
