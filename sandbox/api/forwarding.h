#pragma once

#include <functional>
#include <optional>
#include <string>

#include "api/reply_cache.h"
#include "cluster/fleet.h"
#include "protocol/guest_link.h"

namespace tercet::sandbox {

// Members add headers that start with this, and a guest never sees them.
inline constexpr std::string_view kFleetHeaders = "tercet-fleet-";
inline constexpr const char* kDomainHeader = "Tercet-Fleet-Domain";  // of the member that the client asked

// Takes one request to the member that should answer it.
class Forwarding {
 public:
  // `body` is that of a control request, which has been read. Any other is passed on as it comes.
  Forwarding(Fleet& fleet, HttpExchange& exchange, std::string domain, const std::string* body = nullptr);

  // Each of these answers the request, through `here` if it is this member's, and returns the status.
  using Here = std::function<int()>;
  // Waits out a move, or the lease of an owner that has died. A request that `wakes` the sandbox may move it.
  int to_owner(const std::string& sandbox, bool wakes, const Here& here);
  int to_member(const std::string& member, const Here& here);  // `here` too if there is no such member
  int to_keeper_of(const std::string& idempotency_key, const Here& here);

  // Makes something new where there is room, and preferably where the layers of `origin` are.
  Reply place(const std::string& origin, const std::function<Reply()>& here);
  Reply ask(const Member& member, const std::string& target);  // the same request for another target
  int hops() const { return hops_; }

 private:
  std::unique_ptr<GuestStream> dial(const Member& member);  // null if it cannot be reached
  HttpHeaders marks(bool is_chosen) const;
  int relay(const Member& member, GuestStream& stream, bool is_chosen);
  Reply call(const Member& member, GuestStream& stream, const std::string& target);

  Fleet& fleet_;
  HttpExchange& exchange_;
  const std::string domain_;
  const std::string* body_;
  const int hops_;
  const bool is_chosen_;  // by another member, to make the sandbox or to take it
  std::string obstacle_;
};

}  // namespace tercet::sandbox
