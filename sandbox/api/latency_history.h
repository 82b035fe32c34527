#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "common/json.h"

namespace tercet::sandbox {

// How long each operation took during the last hour, for the page's charts. Thread-safe.
class LatencyHistory {
 public:
  using Time = std::chrono::system_clock::time_point;
  static constexpr std::chrono::seconds kStep{15};
  static constexpr std::chrono::seconds kSpan = std::chrono::hours(1);

  void add(const std::string& operation, std::chrono::duration<double> taken, Time now);
  Json report(std::chrono::seconds span, Time now) const;

 private:
  // Eight buckets to each doubling from 10 µs on, so a percentile is at most 9% too high.
  struct Step {
    std::int64_t start = 0;
    std::uint64_t count = 0;
    double longest = 0;
    std::array<std::uint32_t, 208> buckets{};

    double percentile(std::uint64_t percent) const;
    Json fields() const;
  };

  mutable std::mutex mutex_;
  std::map<std::string, std::deque<Step>> steps_;  // only those in which something happened
};

}  // namespace tercet::sandbox
