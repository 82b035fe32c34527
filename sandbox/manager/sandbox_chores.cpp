// What the caretaker does for a sandbox.
#include <spdlog/spdlog.h>

#include "manager/sandbox.h"

namespace tercet::sandbox {
namespace {

using std::chrono::seconds;

constexpr seconds kSampleInterval{5};
constexpr seconds kSampleLimit{2};
constexpr std::size_t kKeptSamples = 720;
constexpr seconds kRetryInterval{2};
constexpr int kMostFailedRestores = 2;

}  // namespace

void Sandbox::sample() {
  {
    const std::scoped_lock lock(state_);
    if (!live_) return;
    sampled_at_ = Clock::now();
  }
  try {
    const GuestUsage usage = link_->usage(Clock::now() + kSampleLimit);
    const std::scoped_lock lock(state_);
    samples_.push_back({wall_now(), usage});
    if (samples_.size() > kKeptSamples) samples_.pop_front();
  } catch (const Error& error) {
    spdlog::debug("no usage sample: {}", error.what());
  }
}

std::vector<UsageSample> Sandbox::usage() {
  std::unique_lock lock(state_);
  if (samples_.empty() || wall_now() - samples_.back().at > seconds(1)) {
    lock.unlock();
    sample();
    lock.lock();
  }
  return {samples_.begin(), samples_.end()};
}

Sandbox::Chore Sandbox::next_chore() {
  const Deadline now = Clock::now();
  if (removed()) return Chore::none;
  if (services_.options.fleet != nullptr && !services_.options.fleet->is_sure()) {
    const std::scoped_lock lock(state_);
    if (record_.phase != Phase::paused && record_.suspended_at == WallTime()) record_.suspended_at = wall_now();
    return Chore::none;
  }
  if (now < next_attempt_) return Chore::none;
  if (doomed_) return Chore::erase;
  if (in_doubt_ || record_.suspended_at != WallTime()) return Chore::recommit;
  if (record_.phase == Phase::paused) return Chore::none;
  if (has_ended()) return Chore::recover;
  if (wall_now() >= record_.info.ends_at) return Chore::expire;
  if (!machine_) {
    if (record_.phase != Phase::running) return Chore::none;
    const std::scoped_lock lock(state_);
    return services_.admission.may_return(record_.info.shape, leases_ > 0) ? Chore::restore : Chore::none;
  }
  if (tenancy_->relief() != Relief::none || (held_ && !tenancy_->held())) return Chore::relieve;

  const SandboxOptions& options = record_.info.options;
  if (options.snapshot_every > seconds(0) && now - checkpointed_at_ >= options.snapshot_every) return Chore::checkpoint;
  const std::scoped_lock lock(state_);
  if (options.pause_when_idle > seconds(0) && leases_ == 0 && now - used_at_ >= options.pause_when_idle)
    return Chore::doze;
  // Asking wakes the guest and dirties its memory, so one that nobody uses is left alone.
  const bool was_used = leases_ > 0 || used_at_ > sampled_at_;
  return was_used && now - sampled_at_ >= kSampleInterval ? Chore::sample : Chore::none;
}

bool Sandbox::needs_care() {
  const std::unique_lock turn(turn_, std::try_to_lock);
  if (turn && tenancy_ && tenancy_->held()) hold();  // which cannot wait for a worker
  return turn && next_chore() != Chore::none;
}

void Sandbox::hold() {
  if (!std::exchange(held_, true)) machine_->hold();
}

void Sandbox::relieve() {
  const Relief relief = tenancy_->relief();
  if (relief == Relief::evict) {
    spdlog::warn("sandbox {} waits on the disk until the host has memory for it", record_.info.id);
    stop(Phase::running, true);
    return;
  }
  if (relief == Relief::shed) {
    hold();  // or it would grow unwatched while its snapshot is stored
    try {
      save(nullptr);
    } catch (const Error&) {
      if (!tenancy_->held() && std::exchange(held_, false)) machine_->release();
      throw;
    }
    tenancy_->has_shed();
  }
  if (!tenancy_->held() && std::exchange(held_, false)) machine_->release();
}

void Sandbox::doze() {
  {
    const std::scoped_lock lock(state_);
    if (leases_ > 0) return;
    live_ = false;  // under the same lock, so that no request slips in and then waits for a wake-up
  }
  stop(Phase::dozing, true);
}

void Sandbox::restore() {
  try {
    wake(std::nullopt, Patience::none);
    failed_restores_ = 0;
  } catch (const Error& error) {
    if (error.fault() == Fault::busy) return;
    const bool is_outage = error.fault() == Fault::unavailable && services_.options.fleet != nullptr;
    if (error.fault() == Fault::no_space || is_outage || ++failed_restores_ < kMostFailedRestores) throw;
    spdlog::error("sandbox {} stays paused: {}", record_.info.id, error.what());
    become_paused(true);
  }
}

void Sandbox::care() {
  std::unique_lock turn(turn_);
  try {
    switch (next_chore()) {
      case Chore::none:
        break;
      case Chore::erase:
        erase();
        break;
      case Chore::recommit:
        recommit();
        return;  // which says nothing of whether uploads work again
      case Chore::recover:
        recover();
        break;
      case Chore::expire:
        expire();
        break;
      case Chore::restore:
        restore();
        break;
      case Chore::relieve:
        relieve();
        break;
      case Chore::doze:
        doze();
        break;
      case Chore::checkpoint:
        save(nullptr);
        break;
      case Chore::sample:
        turn.unlock();  // a slow guest must not hold up a pause
        sample();
        return;
    }
    failed_chores_ = 0;
  } catch (const std::exception& error) {
    if (!turn) turn.lock();
    // A guest stands still while an upload fails, so in a fleet the attempts thin out.
    const seconds interval =
        kRetryInterval * (services_.options.fleet != nullptr ? 1 << std::min(failed_chores_++, 4) : 1);
    spdlog::error("sandbox {}: {}; trying again in {} s", record_.info.id, error.what(), interval.count());
    next_attempt_ = Clock::now() + interval;
  }
}

}  // namespace tercet::sandbox
