#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/addresses.h"

namespace tercet::sandbox {

inline constexpr std::size_t kMaxOutboundRules = 1000;  // in each list

// A sandbox's rules as its client wrote them. What is allowed wins over what is denied, and the rest is allowed.
struct OutboundRules {
  std::vector<std::string> allow;  // addresses, ranges, NAME, *.NAME and *
  std::vector<std::string> deny;   // addresses and ranges

  bool empty() const { return allow.empty() && deny.empty(); }
};

// What the rules come to.
struct OutboundPolicy {
  std::vector<AddressRange> denied;  // in order, and apart from one another
  std::vector<std::string> domains;  // in lower case; these are reached by name even at a denied address

  static OutboundPolicy everything() { return {}; }
  static OutboundPolicy nothing() { return {.denied = {kEveryAddress}}; }
  // Fault::invalid, naming the entry, if the rules make no sense.
  static OutboundPolicy from(const OutboundRules& rules);
  // Of a sandbox: its rules if it has any, and otherwise its switch.
  static OutboundPolicy from(const OutboundRules& rules, std::optional<bool> outbound);

  bool allows(Ipv4 address) const { return !is_in_ranges(denied, address); }
  bool allows_name(std::string_view name) const;  // by a domain rule
  bool operator==(const OutboundPolicy&) const = default;
};

// In lower case and without a final dot, if it is a host's name and not an address.
std::optional<std::string> normal_host_name(std::string_view text);

}  // namespace tercet::sandbox
