#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <random>
#include <string_view>

#include "common/fd.h"
#include "loop/config.h"

namespace tercet::agent {

enum class LinkState : std::uint8_t { online, degraded, transitioning, offline };

std::string_view to_string(LinkState state);

// One link's state, from the outcomes of attempts to use it. It reads no clock and does no I/O.
//
//   online ──failures──> degraded ──more failures──> offline ──a success──> transitioning ──successes──> online
//                            └──successes──> online      ^────────a failure───────┘
class LinkMonitor {
 public:
  LinkMonitor(const LinkConfig& config, std::uint64_t seed);

  // Each returns the new state if it changed.
  std::optional<LinkState> succeeded(Deadline now);
  std::optional<LinkState> failed(Deadline now);

  LinkState state() const { return state_; }
  Deadline next_attempt() const { return next_attempt_; }  // in the past unless it is backing off

 private:
  std::optional<LinkState> enter(LinkState state);

  LinkConfig config_;
  std::mt19937_64 random_;
  LinkState state_ = LinkState::online;
  std::int64_t streak_ = 0;  // successes in a row, or minus the failures
  Deadline streak_began_{};
  std::chrono::milliseconds backoff_{0};
  Deadline next_attempt_{};
};

}  // namespace tercet::agent
