#include "loop/loop_detector.h"

#include <algorithm>

namespace tercet::agent {
namespace {

constexpr std::int64_t kLongestCycle = 4;
constexpr std::size_t kCallsRemembered = 400;

std::size_t hash_of(const ToolCall& call) { return std::hash<std::string>{}(call.name + '\0' + call.arguments); }

}  // namespace

void LoopDetector::add(const ToolCall& call, std::string_view result) {
  seen_.push_back({hash_of(call), std::hash<std::string_view>{}(result)});
  if (seen_.size() > kCallsRemembered) seen_.pop_front();
}

bool LoopDetector::continues_loop(const ToolCall& call, std::int64_t repeats) const {
  if (repeats == 0) return false;
  const std::size_t next = hash_of(call);
  for (std::int64_t cycle = 1; cycle <= kLongestCycle && cycle * repeats <= std::ssize(seen_); ++cycle) {
    const auto first = seen_.end() - cycle * repeats;
    if (first->call == next && std::equal(first + cycle, seen_.end(), first)) return true;
  }
  return false;
}

}  // namespace tercet::agent
