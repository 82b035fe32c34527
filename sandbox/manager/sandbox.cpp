#include "manager/sandbox.h"

#include <spdlog/spdlog.h>

namespace tercet::sandbox {
namespace {

using std::chrono::seconds;

constexpr seconds kAgentLimit{60};
constexpr seconds kLeastTimeoutAfterAutoResume{300};
constexpr seconds kSampleInterval{5};
constexpr seconds kSampleLimit{2};
constexpr std::size_t kKeptSamples = 720;
constexpr seconds kRetryInterval{2};
constexpr int kMostFailedRestores = 2;
constexpr std::size_t kMostCrashesInAMinute = 3;

WallTime wall_now() { return std::chrono::system_clock::now(); }

SandboxRecord with_timeout(SandboxRecord record, seconds timeout) {
  record.info.timeout = timeout;
  record.info.ends_at = wall_now() + timeout;
  return record;
}

}  // namespace

Sandbox::Sandbox(Services& services, SandboxRecord record) : services_(services), record_(std::move(record)) {}

SandboxInfo Sandbox::info() const {
  const std::scoped_lock lock(state_);
  SandboxInfo info = record_.info;
  info.paused = record_.phase != Phase::running;
  info.member = services_.options.member;
  return info;
}

bool Sandbox::removed() const {
  const std::scoped_lock lock(state_);
  return removed_;
}

Error Sandbox::not_found() const {
  const std::scoped_lock lock(state_);
  return {Fault::not_found, "sandbox " + record_.info.id + epitaph_ + " was not found"};
}

void Sandbox::refuse_if_gone() const {
  std::unique_lock lock(state_);
  if (moved_) throw Moved(record_.info.id);
  lock.unlock();
  if (removed()) throw not_found();
}

std::unique_lock<std::mutex> Sandbox::take_turn() {
  std::unique_lock turn(turn_);
  refuse_if_gone();
  require_lease();
  return turn;
}

void Sandbox::require_lease() const {
  if (services_.options.fleet != nullptr) services_.options.fleet->require_lease();
}

void Sandbox::commit(SandboxRecord next, Sync sync, const StoredSnapshot* head, const SourceRecord* source) {
  if (head != nullptr && head->id != next.head) {
    next.head = head->id;
    next.never_saved = false;
  }
  services_.catalog.put(next, sync, head, source);
  const std::scoped_lock lock(state_);
  record_ = std::move(next);
}

void Sandbox::set_live(bool live) {
  const std::scoped_lock lock(state_);
  live_ = live;
  used_at_ = sampled_at_ = Clock::now();
}

GuestIdentity Sandbox::identity() const {
  return {record_.info.id,
          "198.18." + std::to_string(record_.address >> 8) + "." + std::to_string(record_.address & 255)};
}

// Gives it a machine that goes on from `head`. If that fails, nothing has changed. A timeout counts from when the
// guest answers; without one, the one that is running stays.
void Sandbox::run(const StoredSnapshot& head, std::optional<seconds> timeout, Patience patience) {
  const bool returns = record_.generation > 0 && record_.phase == Phase::running;
  auto tenancy = services_.admission.enter({head.contents.shape, patience, !head.contents.has_memory(), returns}, [&] {
    require_lease();
    if (link_->closed()) throw not_found();  // it is being removed
  });
  const SparePool::Restoring restoring(*services_.spares);
  const auto streams = std::exchange(link_matches_head_, false) ? GuestLink::Streams::keep : GuestLink::Streams::reset;
  std::optional<StoredSnapshot> bootable;
  try {
    if (head.contents.has_memory()) {
      machine_ = services_.spares->take(head.contents.shape);
      machine_->network().set_rules(record_.info.options.outbound);
      link_->attach(machine_->connect_agent(), identity(), streams);
      require_lease();  // the VMM exists by now, so the watchdog finds it if the lease ends later
      machine_->restore(head.contents);
    } else {
      bootable = store_snapshot(services_.booter.with_modules(head.contents), services_.store);
      require_lease();
      machine_ = services_.booter.boot(*services_.hypervisor, bootable->contents, *link_, identity());
      machine_->network().set_rules(record_.info.options.outbound);
    }
    if (!services_.options.ephemeral) machine_->outlive_server();
    link_->await_ready(Clock::now() + kAgentLimit);
    tenancy->move_in(machine_->pid());
    tenancy_ = std::move(tenancy);

    SandboxRecord next = timeout ? with_timeout(record_, *timeout) : record_;
    if (next.generation == 0 || next.phase == Phase::paused) next.info.started_at = wall_now();
    next.phase = Phase::running;
    next.machine = machine_->id();
    commit(std::move(next), bootable ? Sync::now : Sync::later, bootable ? &*bootable : &head);
  } catch (...) {
    drop_machine();
    throw;
  }
  checkpointed_at_ = Clock::now();
  set_live(true);
}

void Sandbox::start(const StoredSnapshot& origin) {
  const auto turn = take_turn();
  run(origin, record_.info.timeout, Patience::brief);
}

void Sandbox::wake(std::optional<seconds> timeout, Patience patience) {
  run(services_.catalog.open(record_.head, services_.store), timeout, patience);
}

void Sandbox::drop_machine() {
  set_live(false);
  link_->detach();
  machine_.reset();
  tenancy_.reset();
  held_ = false;
  ending_.reset();
}

// If the snapshot cannot be stored, the guest runs on.
void Sandbox::stop(Phase phase, bool keep_memory) {
  set_live(false);
  try {
    if (!keep_memory && std::exchange(held_, false)) machine_->release();
    if (!keep_memory) link_->sync_disk(Clock::now() + kAgentLimit);
    Snapshot taken = keep_memory ? machine_->capture(Machine::After::hold).snapshot : machine_->capture_disk();
    const StoredSnapshot stored = store_snapshot(std::move(taken), services_.store);
    SandboxRecord next = record_;
    next.phase = phase;
    next.machine.clear();
    commit(std::move(next), Sync::now, &stored);
  } catch (...) {
    set_live(true);
    if (!held_) machine_->release();
    throw;
  }
  drop_machine();
  link_matches_head_ = keep_memory;
}

void Sandbox::erase(std::string epitaph) {
  const std::string& id = record_.info.id;
  services_.catalog.remove_sandbox(id, epitaph.empty() ? "" : "sandbox " + id + epitaph + " was not found");
  {
    const std::scoped_lock lock(state_);
    removed_ = true;
    epitaph_ = std::move(epitaph);
  }
  link_->close();
  drop_machine();
}

Sandbox::Checkpoint Sandbox::save(SourceRecord* source) {
  Checkpoint result;
  if (machine_) {
    Capture capture = machine_->capture(Machine::After::run);
    result = {store_snapshot(std::move(capture.snapshot), services_.store), capture.stall};
  } else {
    result.snapshot = services_.catalog.open(record_.head, services_.store);
  }
  if (source != nullptr) {
    source->snapshot = result.snapshot.id;
    source->requirements = result.snapshot.contents.kind.requirements();
  }
  commit(record_, Sync::now, &result.snapshot, source);
  if (machine_) machine_->rebase(result.snapshot.contents);
  checkpointed_at_ = Clock::now();
  return result;
}

// Going back to what it was created from would pass for a working sandbox that has lost every file, so such a one is
// removed.
void Sandbox::recover() {
  const std::string cause = ending_.value_or("");
  const std::string id = record_.info.id;
  if (record_.never_saved) {
    erase(", which crashed before its first snapshot (" + cause + "),");
    ++services_.crashes;
    spdlog::warn("sandbox {} is gone: {}, and it had no snapshot", id, cause);
    return;
  }
  const Deadline now = Clock::now();
  std::erase_if(recent_crashes_, [&](Deadline at) { return now - at > seconds(60); });
  const bool looping = recent_crashes_.size() + 1 >= kMostCrashesInAMinute;

  SandboxRecord next = record_;
  next.phase = looping ? Phase::paused : Phase::running;
  next.machine.clear();
  ++next.info.crashes;
  commit(std::move(next), Sync::later);
  recent_crashes_.push_back(now);
  ++services_.crashes;
  spdlog::warn("sandbox {} {} its last snapshot: {}", id, looping ? "keeps crashing, and is paused at" : "goes back to",
               cause);
  if (machine_) last_console_ = machine_->console();
  drop_machine();
}

void Sandbox::expire() {
  const OnTimeout action = record_.info.options.on_timeout;
  if (action == OnTimeout::kill)
    erase();
  else
    become_paused(action == OnTimeout::pause);
}

void Sandbox::discount_suspension() {
  if (record_.suspended_at == WallTime()) return;
  SandboxRecord next = record_;
  next.info.ends_at += wall_now() - std::exchange(next.suspended_at, WallTime());
  commit(std::move(next), Sync::later);
}

void Sandbox::inherit() {
  const std::scoped_lock turn(turn_);
  discount_suspension();
  if (!record_.machine.empty()) ending_ = "its member was lost";
}

void Sandbox::leave() {
  {
    const std::scoped_lock lock(state_);
    removed_ = moved_ = true;
  }
  link_->close();
  drop_machine();
}

bool Sandbox::hand_over(Departure when) {
  const auto turn = take_turn();
  settle();
  {
    const std::scoped_lock lock(state_);
    if (live_ && (when == Departure::if_stopped || (when == Departure::if_idle && leases_ > 0))) return false;
    live_ = false;
  }
  if (machine_) stop(Phase::running, true);
  services_.options.fleet->give_up(record_, [this] { leave(); });
  return true;
}

void Sandbox::abandon() {
  link_->close();  // or a frozen guest's resume would hold us up
  const std::scoped_lock turn(turn_);
  leave();
}

bool Sandbox::lacks_room() const {
  std::unique_lock lock(state_);
  const Arrival arrival{.shape = record_.info.shape, .returns = record_.phase == Phase::running};
  if (live_) return false;
  lock.unlock();
  return !services_.admission.has_room(arrival);
}

std::string Sandbox::adopt() {
  const std::scoped_lock turn(turn_);
  discount_suspension();
  if (record_.machine.empty()) return {};
  try {
    machine_ =
        services_.hypervisor->adopt(record_.machine, services_.catalog.open(record_.head, services_.store).contents);
    if (!machine_) ending_ = "its VMM ended while no server ran";
  } catch (const Error& error) {
    if (error.fault() != Fault::corrupt) throw;
    ending_ = error.what();
  }
  if (!machine_) return {};
  tenancy_ = services_.admission.adopt(record_.info.shape, machine_->pid());
  machine_->network().set_rules(record_.info.options.outbound);
  link_->attach(machine_->connect_agent(), identity(), GuestLink::Streams::reset);
  checkpointed_at_ = Clock::now();
  set_live(true);
  return record_.machine;
}

void Sandbox::suspend() {
  const std::scoped_lock turn(turn_);
  if (machine_) require_lease();
  if (machine_ && !has_ended()) stop(Phase::running, true);
  link_->close();
  if (removed() || record_.phase == Phase::paused) return;
  SandboxRecord next = record_;
  next.suspended_at = wall_now();
  commit(std::move(next), Sync::later);
}

void Sandbox::remove() {
  require_lease();
  if (!std::unique_lock(turn_, std::try_to_lock)) link_->close();  // or a hung guest's resume would hold us up
  const auto turn = take_turn();
  erase();
}

void Sandbox::set_timeout(seconds timeout) {
  const auto turn = take_turn();
  commit(with_timeout(record_, timeout), Sync::later);
}

void Sandbox::set_outbound(const OutboundRules& rules) {
  const auto turn = take_turn();
  // The caretaker or the next request gives it a VMM that can enforce them.
  if (machine_ && !has_ended() && !rules.is_on_or_off() && !machine_->network().takes_any_rules())
    stop(Phase::running, true);
  SandboxRecord next = record_;
  next.info.options.outbound = rules;
  commit(std::move(next), Sync::now);
  if (machine_) machine_->network().set_rules(rules);
}

bool Sandbox::has_ended() {
  if (machine_ && !ending_) ending_ = machine_->ending();
  return ending_.has_value();
}

// For what would otherwise pass off the last snapshot as the sandbox's present state.
void Sandbox::refuse_if_crashed() {
  if (!has_ended()) return;
  const std::string cause = ending_.value_or("");
  recover();
  throw Error(removed() ? Fault::not_found : Fault::unavailable,
              "sandbox " + record_.info.id + " has crashed: " + cause);
}

bool Sandbox::pause(bool keep_memory) {
  const auto turn = take_turn();
  if (record_.phase == Phase::paused) return false;
  refuse_if_crashed();
  if (!machine_ && !keep_memory) wake(std::nullopt);  // its disk must be synced
  become_paused(keep_memory);
  return true;
}

void Sandbox::become_paused(bool keep_memory) {
  if (machine_) {
    stop(Phase::paused, keep_memory);
    return;
  }
  SandboxRecord next = record_;
  next.phase = Phase::paused;
  commit(std::move(next), Sync::now);
}

// Leaves a crashed sandbox at its last snapshot, ready to be woken.
void Sandbox::settle() {
  if (has_ended()) recover();
  if (removed()) throw not_found();
}

bool Sandbox::resume(seconds timeout) {
  const auto turn = take_turn();
  settle();
  const bool was_running = record_.phase == Phase::running;
  const bool extends = record_.phase == Phase::paused || wall_now() + timeout > record_.info.ends_at;
  if (!machine_)
    wake(extends ? std::optional(timeout) : std::nullopt);
  else if (extends)
    commit(with_timeout(record_, timeout), Sync::later);
  return !was_running;
}

Sandbox::Checkpoint Sandbox::checkpoint(SourceRecord* source) {
  const auto turn = take_turn();
  refuse_if_crashed();
  return save(source);
}

std::optional<GuestLease> Sandbox::lease_if_live() {
  const std::scoped_lock lock(state_);
  if (!live_) return std::nullopt;
  ++leases_;
  const auto give_back = [self = shared_from_this()](void*) {
    const std::scoped_lock later(self->state_);
    --self->leases_;
    self->used_at_ = Clock::now();
  };
  return GuestLease{record_.info, link_, std::shared_ptr<void>(this, give_back), output_};
}

GuestLease Sandbox::lease() {
  if (auto ready = lease_if_live()) return std::move(*ready);
  const auto turn = take_turn();
  settle();
  if (record_.phase == Phase::paused) {
    // A boot loses every process, which a stray request must not bring about.
    if (!record_.info.options.auto_resume ||
        !services_.catalog.open(record_.head, services_.store).contents.has_memory())
      throw Error(Fault::conflict, "sandbox " + record_.info.id + " is paused");
    wake(std::max(record_.info.timeout, kLeastTimeoutAfterAutoResume), Patience::full);
  } else if (!machine_) {
    wake(std::nullopt, Patience::full);
  }
  return lease_if_live().value();  // NOLINT(bugprone-unchecked-optional-access): we have the turn
}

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

std::string Sandbox::console() {
  const auto turn = take_turn();
  return last_console_ + (machine_ ? machine_->console() : "");
}

Sandbox::Chore Sandbox::next_chore() {
  const Deadline now = Clock::now();
  if (removed() || record_.phase == Phase::paused || now < next_attempt_) return Chore::none;
  if (services_.options.fleet != nullptr && !services_.options.fleet->is_sure()) return Chore::none;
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
