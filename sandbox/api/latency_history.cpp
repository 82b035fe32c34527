#include "api/latency_history.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace tercet::sandbox {
namespace {

constexpr double kShortestLatency = 1e-5;
constexpr double kBucketsToDouble = 8;

}  // namespace

double LatencyHistory::Step::percentile(std::uint64_t percent) const {
  std::uint64_t seen = 0;
  for (std::size_t index = 0; index + 1 < buckets.size(); ++index) {
    seen += buckets[index];
    if (seen * 100 >= count * percent)
      return std::min(longest, kShortestLatency * std::exp2(static_cast<double>(index) / kBucketsToDouble));
  }
  return longest;
}

Json LatencyHistory::Step::fields() const {
  return {{"start", start}, {"count", count}, {"p50", percentile(50)}, {"p99", percentile(99)}, {"max", longest}};
}

void LatencyHistory::add(const std::string& operation, std::chrono::duration<double> taken, Time now) {
  const std::int64_t start = now.time_since_epoch() / kStep * kStep.count();
  const double bucket = std::ceil(kBucketsToDouble * std::log2(std::max(taken.count() / kShortestLatency, 1.0)));
  const std::scoped_lock lock(mutex_);
  std::deque<Step>& steps = steps_[operation];
  if (steps.empty() || steps.back().start < start) steps.push_back({.start = start});
  while (steps.front().start < start - kSpan.count()) steps.pop_front();
  Step& step = steps.back();
  ++step.count;
  ++step.buckets[std::min(static_cast<std::size_t>(bucket), step.buckets.size() - 1)];
  step.longest = std::max(step.longest, taken.count());
}

Json LatencyHistory::report(std::chrono::seconds span, Time now) const {
  const std::int64_t end = std::chrono::system_clock::to_time_t(now);
  Json operations = Json::object();
  const std::scoped_lock lock(mutex_);
  for (const auto& [operation, steps] : steps_) {
    Step whole{.start = end - span.count()};
    Json points = Json::array();
    for (const Step& step : steps) {
      if (step.start < whole.start) continue;
      points.push_back(step.fields());
      whole.count += step.count;
      whole.longest = std::max(whole.longest, step.longest);
      std::ranges::transform(whole.buckets, step.buckets, whole.buckets.begin(), std::plus());
    }
    if (whole.count > 0) operations[operation] = {{"whole", whole.fields()}, {"steps", std::move(points)}};
  }
  return {{"now", end}, {"stepSeconds", kStep.count()}, {"operations", std::move(operations)}};
}

}  // namespace tercet::sandbox
