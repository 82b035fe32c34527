#include "cluster/custody.h"

#include <spdlog/spdlog.h>

#include "os/parallel.h"

namespace tercet::sandbox {

bool Custody::take_seen(const std::string& id, const Etcd::Entry& seen) {
  SandboxRecord record = SandboxEntry::record_in(seen);
  const std::shared_lock acquiring(catalog_.acquiring());
  if (!catalog_.take(id, seen)) return false;
  try {
    manager_.take_up(std::move(record));
  } catch (...) {
    catalog_.forget(id);  // so that it shows as a disagreement
    throw;
  }
  return true;
}

bool Custody::take(const std::string& id) {
  const std::scoped_lock turn(turn_for(id));
  if (manager_.holds(id)) return true;
  const Etcd::Entry seen = catalog_.look_up(id);
  const bool would_go_back = !SandboxEntry::record_in(seen).machine.empty();
  return (would_go_back ? membership_.is_settled() : membership_.is_sure()) && take_seen(id, seen);
}

bool Custody::settle(const std::string& id) {
  const std::scoped_lock turn(turn_for(id));
  const std::optional<Etcd::Entry> seen = etcd_.read(sandbox_key(id));
  try {
    if (seen && SandboxEntry::decode(*seen).member == membership_.id())
      return manager_.holds(id) || take_seen(id, *seen);
  } catch (const std::exception& error) {
    spdlog::error("cannot take up sandbox {}: {}", id, error.what());
    const auto* known = dynamic_cast<const Error*>(&error);
    return known == nullptr || known->fault() != Fault::unavailable;  // a damaged record stays so
  }
  if (manager_.holds(id)) spdlog::warn("sandbox {} is no longer this member's, so its machine here ends", id);
  manager_.abandon(id);
  catalog_.forget(id);
  return true;
}

bool Custody::reconcile() {
  const std::int64_t term = membership_.term();
  const bool is_new_term = !membership_.is_confirmed();
  if (is_new_term) std::ignore = std::unique_lock(catalog_.acquiring());  // waits for what the last term began
  const std::set<std::string> disputed = catalog_.disagreements();
  const std::vector ids(disputed.begin(), disputed.end());
  std::atomic<std::size_t> settled = 0;
  for_each_in_parallel(ids.size(), [&](std::size_t i) { settled += settle(ids[i]) ? 1 : 0; });
  if (is_new_term) membership_.confirm(term);
  return settled == ids.size();
}

void Custody::take_orphans(const std::stop_token& stop) {
  const std::vector<Member> members = membership_.members();
  std::vector<std::string> absent{kNobody};
  for (const Member& member : members)
    if (member.state == MemberState::gone && member.id != membership_.id()) absent.push_back(member.id);

  for (const std::string& former : absent) {
    const std::vector<std::string> ids = etcd_.names_under(wards_of(former));
    if (ids.empty() && former != kNobody && membership_.is_settled())
      etcd_.transact({Etcd::absent(Membership::lease_key(former)), Etcd::absent(wards_of(former))},
                     {Etcd::erase(Membership::description_key(former))});
    for_each_in_parallel(ids.size(), [&](std::size_t i) {
      const Member* heir = member_for(members, ids[i], true);
      if (stop.stop_requested() || heir == nullptr || heir->id != membership_.id() || !membership_.is_sure()) return;
      try {
        take(ids[i]);
      } catch (const std::exception& error) {
        spdlog::warn("cannot take sandbox {}: {}", ids[i], error.what());
      }
    });
  }
}

void Custody::drain(Departure when, const std::stop_token& stop) {
  const std::vector<SandboxInfo> own = manager_.list_own();
  for_each_in_parallel(own.size(), [&](std::size_t i) {
    if (stop.stop_requested() || !membership_.is_sure()) return;
    if (!own[i].paused && !catalog_.has_room_elsewhere()) return;  // it is better off running here
    try {
      manager_.hand_over(own[i].id, when);
    } catch (const std::exception& error) {
      spdlog::warn("cannot move sandbox {}: {}", own[i].id, error.what());
    }
  });
}

}  // namespace tercet::sandbox
