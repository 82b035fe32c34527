#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <random>
#include <string_view>

#include "common/fd.h"

namespace tercet::agent {

enum class LinkState : std::uint8_t { online, degraded, transitioning, offline };

std::string_view to_string(LinkState state);

struct LinkPolicy {
  int failures_to_degrade = 2;  // in a row
  int failures_to_offline = 4;  // in a row, and for at least `debounce`
  int successes_to_online = 2;  // in a row, and for at least `debounce`
  std::chrono::milliseconds debounce = std::chrono::seconds(2);
  std::chrono::milliseconds backoff_first{250};
  std::chrono::milliseconds backoff_max = std::chrono::seconds(30);
};

// One link's state, from the outcomes of attempts to use it. It reads no clock and does no I/O.
//
//   online ──failures──> degraded ──more failures──> offline ──a success──> transitioning ──successes──> online
//                            └──successes──> online      ^────────a failure───────┘
class LinkMonitor {
 public:
  LinkMonitor(LinkPolicy policy, std::uint64_t seed);

  // Each returns the new state if it changed.
  std::optional<LinkState> succeeded(Deadline now);
  std::optional<LinkState> failed(Deadline now);

  LinkState state() const { return state_; }
  Deadline next_attempt() const { return next_attempt_; }  // in the past unless it is backing off

 private:
  std::optional<LinkState> enter(LinkState state);

  LinkPolicy policy_;
  std::mt19937_64 random_;
  LinkState state_ = LinkState::online;
  std::int64_t streak_ = 0;  // successes in a row, or minus the failures
  Deadline streak_began_{};
  std::chrono::milliseconds backoff_{0};
  Deadline next_attempt_{};
};

}  // namespace tercet::agent
