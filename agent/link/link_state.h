#pragma once

#include <bitset>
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
//   online        -> degraded       two of the last eight attempts failed
//   degraded      -> offline        enough failures in a row, over at least the debounce time
//   offline       -> transitioning  a success
//   transitioning -> offline        a failure
//   degraded, transitioning -> online   enough successes in a row, over at least the debounce time
class LinkMonitor {
 public:
  LinkMonitor(const LinkConfig& config, std::uint64_t seed, LinkState state = LinkState::online);

  // Each returns the new state if it changed.
  std::optional<LinkState> succeeded(Deadline now);
  std::optional<LinkState> failed(Deadline now);

  LinkState state() const { return state_; }
  Deadline next_attempt() const { return next_attempt_; }  // in the past unless it is backing off

 private:
  std::optional<LinkState> enter(LinkState state);
  bool extend_streak(bool success, Deadline now, std::int64_t needed);

  LinkConfig config_;
  std::mt19937_64 random_;
  LinkState state_;
  std::bitset<8> recent_failures_;
  bool streak_succeeds_ = true;
  std::int64_t streak_ = 0;
  Deadline streak_began_{};
  std::chrono::milliseconds backoff_{0};
  Deadline next_attempt_{};
};

}  // namespace tercet::agent
