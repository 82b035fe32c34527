#include "manager/sandbox.h"

#include <spdlog/spdlog.h>

namespace tercet::sandbox {
namespace {

using std::chrono::seconds;

constexpr seconds kAgentLimit{60};
constexpr seconds kLeastTimeoutAfterAutoResume{300};
constexpr std::size_t kMostCrashesInAMinute = 3;

SandboxRecord with_timeout(SandboxRecord record, seconds timeout) {
  record.info.timeout = timeout;
  record.info.ends_at = std::chrono::system_clock::now() + timeout;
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

bool Sandbox::paused() const {
  const std::scoped_lock lock(state_);
  return record_.phase != Phase::running;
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
  in_doubt_ = services_.options.fleet != nullptr;
  services_.catalog.put(next, sync, head, source);
  in_doubt_ = false;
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
void Sandbox::run(const StoredSnapshot& head, std::optional<seconds> timeout, Patience patience,
                  const StillWanted& wanted) {
  const bool returns = record_.generation > 0 && record_.phase == Phase::running;
  auto tenancy = services_.admission.enter({head.contents.shape, patience, !head.contents.has_memory(), returns}, [&] {
    require_lease();
    if (link_->closed()) throw not_found();  // it is being removed
    if (wanted && !wanted()) throw Error(Fault::busy, "the request ended while its guest queued to start");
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

void Sandbox::start(const StoredSnapshot& origin, const StillWanted& wanted) {
  const auto turn = take_turn();
  run(origin, record_.info.timeout, Patience::brief, wanted);
}

void Sandbox::wake(std::optional<seconds> timeout, Patience patience, const StillWanted& wanted) {
  run(services_.catalog.open(record_.head, services_.store), timeout, patience, wanted);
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

void Sandbox::remove() {
  require_lease();
  if (!std::unique_lock(turn_, std::try_to_lock)) link_->close();  // or a hung guest's resume would hold us up
  try {
    const auto turn = take_turn();
    erase();
  } catch (const Error&) {
    doomed_ = link_->closed();
    throw;
  }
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
  recommit();
  if (record_.phase == Phase::paused) return false;
  refuse_if_crashed();
  if (!machine_ && !keep_memory) wake(std::nullopt, Patience::brief);  // its disk must be synced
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

bool Sandbox::resume(seconds timeout, const StillWanted& wanted) {
  const auto turn = take_turn();
  settle();
  const bool was_running = record_.phase == Phase::running;
  const bool extends = record_.phase == Phase::paused || wall_now() + timeout > record_.info.ends_at;
  if (!machine_)
    wake(extends ? std::optional(timeout) : std::nullopt, Patience::brief, wanted);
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

GuestLease Sandbox::lease(const StillWanted& wanted) {
  if (auto ready = lease_if_live()) return std::move(*ready);
  const auto turn = take_turn();
  settle();
  if (record_.phase == Phase::paused) {
    // A boot loses every process, which a stray request must not bring about.
    if (!record_.info.options.auto_resume ||
        !services_.catalog.open(record_.head, services_.store).contents.has_memory())
      throw Error(Fault::conflict, "sandbox " + record_.info.id + " is paused");
    wake(std::max(record_.info.timeout, kLeastTimeoutAfterAutoResume), Patience::full, wanted);
  } else if (!machine_) {
    wake(std::nullopt, Patience::full, wanted);
  }
  return lease_if_live().value();  // NOLINT(bugprone-unchecked-optional-access): we have the turn
}

std::string Sandbox::console() {
  const auto turn = take_turn();
  return last_console_ + (machine_ ? machine_->console() : "");
}

}  // namespace tercet::sandbox
