#include "link/link_state.h"

#include <algorithm>
#include <array>

namespace tercet::agent {

std::string_view to_string(LinkState state) {
  constexpr std::array<std::string_view, 4> kNames{"online", "degraded", "transitioning", "offline"};
  return kNames.at(static_cast<std::size_t>(state));
}

LinkMonitor::LinkMonitor(const LinkConfig& config, std::uint64_t seed, LinkState state)
    : config_(config), random_(seed), state_(state) {}

std::optional<LinkState> LinkMonitor::enter(LinkState state) {
  if (state == state_) return std::nullopt;
  if (state == LinkState::online) recent_failures_.reset();
  state_ = state;
  return state;
}

// Whether the streak is now long enough, and old enough, to be believed.
bool LinkMonitor::extend_streak(bool success, Deadline now, std::int64_t needed) {
  (recent_failures_ <<= 1)[0] = !success;
  if (streak_ == 0 || streak_succeeds_ != success) {
    streak_succeeds_ = success;
    streak_ = 0;
    streak_began_ = now;
  }
  return ++streak_ >= needed && now - streak_began_ >= config_.debounce;
}

std::optional<LinkState> LinkMonitor::succeeded(Deadline now) {
  const bool steady = extend_streak(true, now, config_.successes_to_online);
  next_attempt_ = now;
  // A link that flaps keeps some of its backoff.
  backoff_ = steady || state_ == LinkState::online ? Milliseconds{0} : backoff_ / 4;
  if (state_ == LinkState::offline) return enter(LinkState::transitioning);
  return steady ? enter(LinkState::online) : std::nullopt;
}

std::optional<LinkState> LinkMonitor::failed(Deadline now) {
  const bool steady = extend_streak(false, now, config_.failures_to_offline);
  backoff_ = std::min(std::max(backoff_ * 2, config_.first_backoff), config_.longest_backoff);
  // Jitter keeps a site's devices from all returning at the same moment.
  std::uniform_int_distribution<Milliseconds::rep> jittered((backoff_.count() + 1) / 2, backoff_.count());
  next_attempt_ = now + Milliseconds(jittered(random_));
  if (steady || state_ == LinkState::transitioning) return enter(LinkState::offline);
  return state_ == LinkState::online && recent_failures_.count() >= 2 ? enter(LinkState::degraded) : std::nullopt;
}

}  // namespace tercet::agent
