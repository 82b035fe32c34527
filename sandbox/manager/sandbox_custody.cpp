// How a sandbox passes from one server to the next, on this host or in a fleet.
#include <csignal>

#include "manager/sandbox.h"
#include "vm/machine_folder.h"

namespace tercet::sandbox {

// Puts right a commit that is in doubt, and gives back to the timeout the time for which nobody could extend it.
void Sandbox::recommit() {
  const bool was_suspended = record_.suspended_at != WallTime();
  if (!in_doubt_ && !was_suspended) return;
  SandboxRecord next = record_;
  if (was_suspended) next.info.ends_at += wall_now() - std::exchange(next.suspended_at, WallTime());
  commit(std::move(next), Sync::later);
}

void Sandbox::inherit() {
  const std::scoped_lock turn(turn_);
  recommit();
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
  // Whoever has the turn may be waiting for the frozen guest, or for its VMM.
  link_->close();
  std::unique_lock lock(state_);
  const std::string machine = record_.machine;
  lock.unlock();
  if (auto occupant = machine.empty() ? std::nullopt : occupant_of(services_.options.state / "machines" / machine)) {
    occupant->process.signal(SIGKILL);
    occupant->process.release();  // its machine waits for the end, which for Firecracker needs more than the signal
  }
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
  recommit();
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
  if (removed()) return;
  recommit();
  if (record_.phase == Phase::paused) return;
  SandboxRecord next = record_;
  next.suspended_at = wall_now();
  commit(std::move(next), Sync::later);
}

}  // namespace tercet::sandbox
