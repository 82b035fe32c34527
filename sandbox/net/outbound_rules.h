#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "net/addresses.h"

namespace tercet::sandbox {

inline constexpr const char* kAllTraffic = "0.0.0.0/0";

// E2B's allowOut and denyOut, as the user wrote them. What is allowed wins, and what neither list names is allowed.
struct OutboundRules {
  std::vector<std::string> allow;  // addresses, ranges and domains
  std::vector<std::string> deny;   // addresses and ranges

  static OutboundRules off() { return {.deny = {kAllTraffic}}; }
  bool is_on_or_off() const { return *this == OutboundRules() || *this == off(); }
  bool operator==(const OutboundRules&) const = default;
};

// What a sandbox's rules come to. It only ever takes away from what a guest with outbound access may reach.
class OutboundPolicy {
 public:
  OutboundPolicy() = default;  // refuses nothing
  // Fault::invalid begins with the name of the list, and quotes the entry.
  explicit OutboundPolicy(const OutboundRules& rules);

  // Ascending and apart. They hold kGuestResolver if the guest may not look up whatever it likes.
  const std::vector<AddressRange>& refused() const { return refused_; }
  bool refuses(Ipv4 address) const { return ranges_hold(refused_, address); }
  bool has_domains() const { return !domains_.empty(); }
  bool allows_name(std::string_view name) const;  // in any case, and with or without a final dot

  bool is_open() const { return refused_.empty(); }
  bool is_shut() const { return refused_ == std::vector{kEveryAddress} && domains_.empty(); }
  bool denies_by_default() const { return denies_all_ && !is_open(); }

 private:
  std::vector<AddressRange> refused_;
  std::vector<std::string> domains_;
  bool denies_all_ = false;
};

}  // namespace tercet::sandbox
