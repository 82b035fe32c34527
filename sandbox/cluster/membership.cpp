#include "cluster/membership.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "common/error.h"
#include "os/nap.h"

namespace tercet::sandbox {
namespace {

void count_one_more(std::vector<Member>& members, const std::string& id) {
  if (const auto found = std::ranges::find(members, id, &Member::id); found != members.end()) ++found->running;
}

}  // namespace

Membership::Membership(Etcd& etcd, const Charter& charter, const std::filesystem::path& state,
                       std::chrono::seconds lease, Member self)
    : etcd_(etcd), charter_(charter), state_(state), lease_(lease), id_(self.id), watchdog_(state) {
  description_ = encode_member(self);
  members_.push_back(std::move(self));
  while (!join()) continue;
  renewer_ = std::jthread([this](const std::stop_token& stop) { keep_renewing(stop); });
  keeper_ = std::jthread([this](const std::stop_token& stop) { keep_watchdog(stop); });
}

Membership::~Membership() {
  renewer_ = {};
  try {
    if (for_each_vmm(state_, [](const std::string&, const Process&) {}) == 0) etcd_.revoke(lease_id_);
  } catch (const std::exception& error) {
    spdlog::warn("the others take this member's sandboxes only when its lease ends: {}", error.what());
  }
}

bool Membership::join() {
  // Or an earlier attempt that arrives late would hang the key on a lease that nobody renews.
  const Etcd::Condition is_next =
      Etcd::unchanged(lease_key(id_), etcd_.read(lease_key(id_)).value_or(Etcd::Entry()).revision);
  const Uptime asked_at = host_uptime();
  const std::int64_t lease = etcd_.grant(lease_);
  std::unique_lock view(view_);
  const std::vector joining{Etcd::put(lease_key(id_), "", lease), Etcd::put(description_key(id_), description_)};
  view.unlock();
  const Etcd::Outcome outcome = etcd_.transact({charter_.stands, is_next}, joining);
  if (!outcome.held && !etcd_.transact({charter_.stands}, {}).held)
    throw Error(Fault::corrupt, "etcd has lost the fleet's data. Restore it from a backup");
  if (!outcome.held) return false;
  lease_id_ = lease;
  const std::scoped_lock lock(fence_);
  term_ = outcome.revision;
  renewed_at_ = asked_at;
  return true;
}

void Membership::renew() {
  const Uptime asked_at = host_uptime();
  if (broken_term_ == term_ || etcd_.renew(lease_id_, std::chrono::milliseconds(lease_) / 5) < lease_) {
    broken_term_ = term_.load();
    while (!join()) continue;
    spdlog::warn("this member's lease had lapsed, and it has joined the fleet again");
    return;
  }
  const std::scoped_lock lock(fence_);
  renewed_at_ = asked_at;
  extend();
}

void Membership::confirm(std::int64_t term) {
  const std::scoped_lock lock(fence_);
  if (term != term_) return;
  sure_until_ = Uptime();
  confirmed_term_ = term;
  extend();
}

void Membership::extend() {
  if (!is_confirmed()) return;
  watchdog_.allow_until(renewed_at_ + Uptime(lease_) * 4 / 5);
  if (!is_sure()) sure_since_ = host_uptime();
  sure_until_ = renewed_at_ + Uptime(lease_) * 3 / 5;
}

void Membership::keep_renewing(const std::stop_token& stop) {
  for (bool failing = false; nap(stop, std::chrono::milliseconds(lease_) / (failing ? 30 : 6));) {
    try {
      renew();
      if (std::exchange(failing, false)) spdlog::info("this member has a lease again");
    } catch (const std::exception& error) {
      if (!std::exchange(failing, true))
        spdlog::error("cannot renew this member's lease, so its guests are frozen before it ends: {}", error.what());
    }
  }
}

void Membership::keep_watchdog(const std::stop_token& stop) {
  while (nap(stop, std::chrono::milliseconds(100))) {
    try {
      const std::scoped_lock lock(fence_);
      if (confirmed_term_ >= 0) watchdog_.replace_if_dead();
    } catch (const std::exception& error) {
      spdlog::error("nothing would freeze this member's guests: {}", error.what());
      nap(stop, std::chrono::seconds(1));
    }
  }
}

// Each member reads what every other has written, so a large fleet does it less often.
std::chrono::milliseconds Membership::report_interval() const {
  const std::scoped_lock lock(view_);
  return std::max<std::size_t>(members_.size(), 20) * std::chrono::milliseconds(50);
}

void Membership::publish(const Member& self) {
  std::string description = encode_member(self);
  std::unique_lock lock(view_);
  if (description == description_) return;
  lock.unlock();
  if (!etcd_.transact({is_same_term()}, {Etcd::put(description_key(id_), description)}).held) return;
  lock.lock();
  description_ = std::move(description);
}

std::vector<Member> Membership::refresh() {
  std::vector<Member> members;
  std::map<std::string, std::int64_t> leases;
  const std::int64_t term = term_;
  etcd_.scan("members/", [&](const Etcd::Entry& entry) {
    if (entry.key.ends_with("/description"))
      members.push_back(decode_member(entry.value));
    else
      leases[entry.key] = entry.revision;
  });
  for (Member& member : members)
    if (!leases.contains(lease_key(member.id))) member.state = MemberState::gone;
  if (leases[lease_key(id_)] != term) broken_term_ = term;
  const Deadline reported = Clock::now() - 2 * report_interval();
  const std::scoped_lock lock(view_);
  while (!placed_.empty() && placed_.front().first < reported) placed_.pop_front();
  for (const auto& [time, member] : placed_) count_one_more(members, member);
  return members_ = std::move(members);
}

std::vector<Member> Membership::members() const {
  const std::scoped_lock lock(view_);
  return members_;
}

std::optional<Member> Membership::find(const std::string& member) const {
  const std::scoped_lock lock(view_);
  const auto found = std::ranges::find(members_, member, &Member::id);
  return found != members_.end() && found->state != MemberState::gone ? std::optional(*found) : std::nullopt;
}

void Membership::count_placed(const std::string& member) {
  const std::scoped_lock lock(view_);
  placed_.emplace_back(Clock::now(), member);
  count_one_more(members_, member);
}

}  // namespace tercet::sandbox
