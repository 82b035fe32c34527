#include "cluster/fleet.h"

#include <csignal>

#include <spdlog/spdlog.h>

#include <algorithm>

#include "cluster/identity.h"
#include "cluster/steward.h"
#include "cluster/warmth.h"
#include "common/encoding.h"
#include "manager/services.h"
#include "os/cores.h"
#include "os/tcp_socket.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostRememberedOwners = 200'000;
constexpr std::chrono::hours kLifeOfRememberedPlacements{1};
constexpr std::chrono::seconds kLifeOfRememberedOwners{60};

std::string words_only_in(std::string_view text, std::string_view other) {
  const auto theirs = split_text(other, ' ');
  std::string words;
  for (const std::string_view word : split_text(text, ' '))
    if (std::ranges::find(theirs, word) == theirs.end()) words.append(words.empty() ? "" : " ").append(word);
  return words;
}

// Two that differ would each rebuild the templates that the other has built.
void check_fellows(const Member& self, const Member& other) {
  const std::string who = "the member at " + other.url();
  if (other.requirements != self.requirements)
    throw Error(Fault::invalid, who + " has " + words_only_in(other.requirements, self.requirements) +
                                    " where this one has " + words_only_in(self.requirements, other.requirements) +
                                    ". Guests could not move between them. It runs " + other.requirements);
  if (other.shape != self.shape)
    throw Error(Fault::invalid, who + " has --cpus " + std::to_string(other.shape.cpus) + " --memory " +
                                    std::to_string(other.shape.memory_mib) + " --disk " +
                                    std::to_string(other.shape.disk_mib) + ", and all members must have the same");
  if (other.name != self.name && (is_loopback(other.address) || is_loopback(self.address)))
    throw Error(Fault::invalid, who + " is on " + other.name + " and this one at " + self.url() +
                                    ", so one cannot reach the other. Give each --listen 0.0.0.0:PORT");
}

}  // namespace

Member describe_server(const Manager& manager) {
  const ManagerStatus status = manager.status();
  return {.id = manager.options().member,
          .name = host_name(),
          .requirements = status.requirements,
          .shape = manager.options().shape,
          .state = MemberState::up,
          .cpus = static_cast<int>(usable_cores()),
          .running = status.running,
          .paused = status.paused,
          .memory_mib = status.memory_bytes / kMiB,
          .free_memory_mib = status.free_memory_bytes / kMiB,
          .has_room = manager.has_room(manager.options().shape),
          .builds = status.builds};
}

class Fleet::Parts {
 public:
  Parts(FleetOptions given, const std::filesystem::path& state)
      : options(std::move(given)),
        etcd(options.etcd, "/tercet/"),
        bucket(std::make_shared<Bucket>(options.s3)),
        address(advertised_address(options, etcd.first_host())),
        folder_lock(lock_state_folder(state, true)),
        charter(open_charter(etcd, *bucket, options.api_key_if_first)),
        id(member_id_of(state)),
        draining(was_draining()),
        membership(etcd, charter, state, options.lease, placed({.id = id, .name = host_name()})),
        catalog(etcd, bucket, membership),
        warmth(etcd, membership) {
    const std::int64_t term = membership.term();
    std::set<std::string> machines;
    for (const SandboxRecord& record : catalog.sandboxes()) machines.insert(record.machine);
    for_each_vmm(state, [&](const std::string& machine, Process& vmm) {
      if (machines.contains(machine)) return;
      // A Firecracker's end can wait for a file that nobody serves yet, but its guest runs no more.
      vmm.signal(SIGKILL);
      vmm.wait(Clock::now() + std::chrono::milliseconds(100));
    });
    membership.confirm(term);
  }

  Member placed(Member self) const {
    self.address = address;
    self.fingerprint = options.fingerprint ? options.fingerprint() : "";
    if (draining) self.state = MemberState::draining;
    if (bucket->is_failing()) self.trouble = "its requests to S3 fail";
    self.has_room &= self.trouble.empty();
    return self;
  }

  bool turns_work_away() const { return draining || bucket->is_failing(); }

  std::optional<Member> remembered_owner(const std::string& sandbox) {
    std::unique_lock lock(mutex_);
    const auto found = owners_.find(sandbox);
    if (found == owners_.end() || Clock::now() > found->second.second) return std::nullopt;
    const std::string member = found->second.first;
    lock.unlock();
    return membership.find(member);
  }

  void remember_owner(const std::string& sandbox, const std::string& member, std::chrono::seconds life) {
    const std::scoped_lock lock(mutex_);
    if (owners_.size() >= kMostRememberedOwners) owners_.clear();
    owners_[sandbox] = {member, Clock::now() + life};
  }

  const FleetOptions options;
  Etcd etcd;
  const std::shared_ptr<Bucket> bucket;
  const std::string address;
  const Fd folder_lock;
  const Charter charter;
  const std::string id;
  std::atomic<bool> draining;
  Membership membership;
  FleetCatalog catalog;
  Warmth warmth;
  Manager* manager = nullptr;
  std::unique_ptr<Custody> custody;
  std::unique_ptr<Steward> steward;

 private:
  // A drain that a crash has cut short goes on.
  bool was_draining() {
    const std::optional<Etcd::Entry> last = etcd.read(Membership::description_key(id));
    return last && decode_member(last->value).state == MemberState::draining;
  }

  std::mutex mutex_;
  std::map<std::string, std::pair<std::string, Deadline>> owners_;
};

Fleet::Fleet(const FleetOptions& options, ManagerOptions& manager)
    : parts_(std::make_unique<Parts>(options, manager.state)) {
  manager.fleet = &parts_->catalog;
  manager.member = parts_->id;
}

Fleet::~Fleet() = default;

const std::string& Fleet::api_key() const { return parts_->charter.api_key; }
const std::string& Fleet::id() const { return parts_->id; }
std::chrono::seconds Fleet::lease() const { return parts_->options.lease; }
Etcd::Totals Fleet::etcd_totals() const { return parts_->etcd.totals(); }
BucketTotals Fleet::bucket_totals() const { return parts_->bucket->totals(); }

Fleet::Service Fleet::serve(Manager& manager) {
  Parts& parts = *parts_;
  const auto describe = [&parts, &manager] { return parts.placed(describe_server(manager)); };
  // Told first, so that of two that start at once and differ, one at least sees it.
  Member self = describe();
  if (self.state == MemberState::up) self.state = MemberState::starting;
  parts.membership.publish(self);
  for (const Member& other : parts.membership.refresh())
    if (other.id != self.id && other.state != MemberState::gone && !other.requirements.empty())
      check_fellows(self, other);

  warn_unless_reachable(parts.address);

  parts.manager = &manager;
  parts.custody = std::make_unique<Custody>(parts.etcd, parts.membership, parts.catalog, manager);
  parts.steward = std::make_unique<Steward>(parts.membership, parts.catalog, *parts.custody,
                                            Collector(parts.etcd, *parts.bucket, parts.charter, parts.id),
                                            parts.options.collect_every, describe);
  return Service(this);
}

void Fleet::Withdraw::operator()(Fleet* fleet) const {
  Parts& parts = *fleet->parts_;
  parts.steward.reset();
  try {
    Member self = parts.placed(describe_server(*parts.manager));
    self.state = MemberState::stopping;
    parts.membership.publish(self);
  } catch (const std::exception& error) {
    spdlog::warn("cannot tell the fleet that this member stops: {}", error.what());
  }
}

Whereabouts Fleet::locate(const std::string& sandbox, bool trust_memory, bool is_heir) {
  using Kind = Whereabouts::Kind;
  Parts& parts = *parts_;
  parts.catalog.require_lease();
  if (parts.manager->holds(sandbox)) return {};
  if (trust_memory)
    if (std::optional<Member> owner = parts.remembered_owner(sandbox)) return {Kind::owner, std::move(*owner)};

  if (const std::string member = SandboxEntry::decode(parts.catalog.look_up(sandbox)).member; member != id()) {
    // The owner may be new, or gone already in the view of whoever has chosen this heir.
    if (member != kNobody && (is_heir || !parts.membership.find(member))) parts.membership.refresh();
    if (std::optional<Member> owner = parts.membership.find(member)) {
      parts.remember_owner(sandbox, member, kLifeOfRememberedOwners);
      return {Kind::owner, std::move(*owner)};
    }
    std::vector<Member> others = members();
    std::erase_if(others, [&](const Member& each) {
      return each.id == id() && (parts.turns_work_away() || !parts.manager->has_room(each.shape));
    });
    const Member* heir = member_for(others, sandbox, true);
    if (heir != nullptr && heir->id != id() && !is_heir) return {Kind::heir, *heir};
  }
  return {parts.custody->take(sandbox) ? Kind::here : Kind::unsettled};
}

bool Fleet::remove_if_damaged(const std::string& sandbox) { return parts_->catalog.remove_if_damaged(sandbox); }

bool Fleet::make_way(const std::string& sandbox) {
  Manager& manager = *parts_->manager;
  return (parts_->turns_work_away() || manager.lacks_room_for(sandbox)) && parts_->catalog.has_room_elsewhere() &&
         manager.hand_over(sandbox, Departure::if_stopped);
}

std::vector<Member> Fleet::candidates(const std::string& origin, const std::string& idempotency_key) {
  parts_->catalog.require_lease();
  // That one may have made it, and then has the answer.
  if (std::optional<Member> tried = parts_->remembered_owner("key " + idempotency_key)) return {std::move(*tried)};
  std::vector<Member> all = members();
  for (Member& member : all)
    if (member.id == id()) member.has_room = !parts_->turns_work_away() && parts_->manager->has_room(member.shape);
  return rank_members(std::move(all), parts_->warmth.members_with(origin), host_uptime().count());
}

void Fleet::note_placed(const std::string& member, const std::string& idempotency_key) {
  parts_->membership.count_placed(member);
  if (!idempotency_key.empty()) parts_->remember_owner("key " + idempotency_key, member, kLifeOfRememberedPlacements);
}

void Fleet::note_refused(const std::string& idempotency_key) {
  parts_->remember_owner("key " + idempotency_key, kNobody, {});
}

void Fleet::note_warm(const std::string& origin) { parts_->warmth.note(origin); }

std::vector<Member> Fleet::members(bool fresh) {
  try {
    if (fresh) parts_->steward->report();
  } catch (const Error&) {
    return parts_->membership.refresh();  // an etcd that is full can still be read
  }
  return parts_->membership.members();
}

void Fleet::require_readiness() const {
  parts_->catalog.require_lease();
  if (parts_->draining) throw Error(Fault::unavailable, "this member is draining");
}

bool Fleet::has_address_of(const Member& other) const { return other.address == parts_->address; }

bool Fleet::is_lost(const std::string& member) const { return !parts_->membership.find(member); }

void Fleet::set_draining(bool draining) {
  parts_->draining = draining;
  parts_->steward->report();
}

}  // namespace tercet::sandbox
