#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "cluster/charter.h"
#include "cluster/member.h"
#include "cluster/watchdog.h"

namespace tercet::sandbox {

// This member's lease, and its view of the others. Thread-safe.
//
// From the moment that a renewal is sent, the lease has its whole length:
//
//   0 ....... 60%: starts and saves no more guests ....... 80%: they are frozen ....... 100%: others may take them
//
// A term lasts from one joining to the lapse of its lease. Guests stay frozen in a new term until it is confirmed.
class Membership {
 public:
  Membership(Etcd& etcd, const Charter& charter, const std::filesystem::path& state, std::chrono::seconds lease,
             Member self);
  ~Membership();  // gives the lease up, unless a VMM still runs

  const std::string& id() const { return id_; }
  static std::string lease_key(const std::string& member) { return "members/" + member + "/lease"; }
  static std::string description_key(const std::string& member) { return "members/" + member + "/description"; }

  std::int64_t lease_id() const { return lease_id_; }
  std::int64_t term() const { return term_; }
  Etcd::Condition is_same_term() const { return Etcd::unchanged(lease_key(id_), term_); }
  bool is_confirmed() const { return confirmed_term_ == term_; }
  void confirm(std::int64_t term);  // every guest that others took before this term began has been ended

  bool is_sure() const { return is_confirmed() && host_uptime() < sure_until_.load(); }
  // After an outage of etcd every lease may have lapsed. By now the others have had the time to join again.
  bool is_settled() const { return is_sure() && host_uptime() > sure_since_.load() + lease_ / 2; }
  std::chrono::seconds lease() const { return lease_; }

  std::chrono::milliseconds report_interval() const;
  void publish(const Member& self);  // if it has changed
  std::vector<Member> refresh();     // those that are gone too, until their sandboxes have been taken
  std::vector<Member> members() const;
  std::optional<Member> find(const std::string& member) const;  // unless it is gone
  void count_placed(const std::string& member);                 // until its own report can be expected to show it

 private:
  bool join();
  void renew();
  void extend();
  void keep_renewing(const std::stop_token& stop);
  void keep_watchdog(const std::stop_token& stop);

  Etcd& etcd_;
  const Charter& charter_;
  const std::filesystem::path state_;
  const std::chrono::seconds lease_;
  const std::string id_;
  std::atomic<std::int64_t> lease_id_ = 0;
  std::atomic<std::int64_t> term_ = 0;
  std::atomic<std::int64_t> confirmed_term_ = -1;
  std::atomic<std::int64_t> broken_term_ = -1;  // in which the key of the lease was seen to have changed
  std::atomic<Uptime> sure_until_{};
  std::atomic<Uptime> sure_since_{};

  std::mutex fence_;  // guards this group
  Watchdog watchdog_;
  Uptime renewed_at_{};

  mutable std::mutex view_;  // guards this group
  std::string description_;
  std::vector<Member> members_;
  std::deque<std::pair<Deadline, std::string>> placed_;  // the oldest first

  std::jthread renewer_;
  std::jthread keeper_;  // apart, since a renewal can hang
};

}  // namespace tercet::sandbox
