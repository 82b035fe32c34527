#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cluster/member.h"
#include "manager/manager.h"
#include "remote/bucket.h"
#include "remote/etcd.h"

namespace tercet::sandbox {

struct FleetOptions {
  std::string etcd;
  std::string s3;
  std::string advertise;  // HOST or HOST:PORT; empty: found from where it listens
  std::chrono::seconds lease{15};
  std::chrono::seconds collect_every{300};

  std::string listening_host;
  std::uint16_t listening_port = 0;
  std::function<std::string()> fingerprint;  // unset without TLS
  std::string api_key_if_first;
};

struct Whereabouts {
  enum class Kind : std::uint8_t { here, owner, heir, unsettled };  // an heir is to take it; unsettled: ask again soon
  Kind kind = Kind::here;
  Member member{};
};

// This server as one member of a fleet. Thread-safe while it serves.
class Fleet {
 public:
  // Locks the state folder, joins, and ends the guests that others have taken meanwhile. Completes `manager` for a
  // Manager that ends before this does.
  Fleet(const FleetOptions& options, ManagerOptions& manager);
  ~Fleet();

  const std::string& api_key() const;
  const std::string& id() const;
  std::chrono::seconds lease() const;

  struct Withdraw {
    void operator()(Fleet* fleet) const;
  };
  using Service = std::unique_ptr<Fleet, Withdraw>;  // which must end before the manager stops
  Service serve(Manager& manager);                   // Fault::invalid if its guests could not move to the other members

  // Fault::not_found if no member has it. `trust_memory` spares etcd, at the risk of naming a former owner.
  Whereabouts locate(const std::string& sandbox, bool trust_memory, bool is_heir);
  bool remove_if_damaged(const std::string& sandbox);
  // Leaves a sandbox without a machine to the others, if they have room for it and this member has none.
  bool make_way(const std::string& sandbox);
  // For a new sandbox, the best first. A repeat goes where the request with its key went, unless that was refused.
  std::vector<Member> candidates(const std::string& origin, const std::string& idempotency_key);
  void note_placed(const std::string& member, const std::string& idempotency_key);
  void note_refused(const std::string& idempotency_key);
  void note_warm(const std::string& origin);

  std::vector<Member> members(bool fresh = false);
  void require_readiness() const;  // Fault::unavailable if clients had better ask another
  bool has_address_of(const Member& other) const;
  bool is_lost(const std::string& member) const;
  void set_draining(bool draining);

  Etcd::Totals etcd_totals() const;
  BucketTotals bucket_totals() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

Member describe_server(const Manager& manager);  // all but where it is

}  // namespace tercet::sandbox
