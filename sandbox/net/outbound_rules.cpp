#include "net/outbound_rules.h"

#include <arpa/inet.h>

#include <algorithm>
#include <optional>

#include "common/encoding.h"
#include "common/error.h"
#include "net/resolver.h"

namespace tercet::sandbox {
namespace {

using AddressRanges = std::vector<AddressRange>;

// Rules written for E2B allow or deny name lookups through the address of its guests' resolver.
constexpr Ipv4 kE2bResolver = ipv4(8, 8, 8, 8);

[[noreturn]] void reject_rule(const char* list, std::string_view entry, const std::string& why) {
  throw Error(Fault::invalid, std::string(list) + " has \"" + std::string(entry.substr(0, 300)) + "\", " + why);
}

// False if the entry is no address or range. An IPv6 one adds nothing, since guests have no IPv6.
bool add_addresses(const char* list, std::string_view entry, AddressRanges& ranges) {
  const std::size_t slash = entry.find('/');
  const std::string text(entry.substr(0, slash));
  if (text.find('\0') != std::string::npos) return false;
  const std::optional<Ipv4> address = parse_ipv4(text);
  if (in6_addr ignored{}; !address && inet_pton(AF_INET6, text.c_str(), &ignored) != 1) return false;
  if (entry == "0.0.0.0") reject_rule(list, entry, "which is no machine's address. All traffic is 0.0.0.0/0");
  const unsigned bits = address ? 32 : 128;
  const auto prefix = slash == std::string_view::npos ? bits : parse_integer<unsigned>(entry.substr(slash + 1));
  if (!prefix || *prefix > bits) reject_rule(list, entry, "whose prefix must be from 0 to " + std::to_string(bits));
  if (!address) return true;
  const auto host_bits = static_cast<Ipv4>((std::uint64_t{1} << (32 - *prefix)) - 1);
  ranges.push_back({*address & ~host_bits, *address | host_bits});
  return true;
}

std::string canonical_name(std::string_view name) {
  if (name.ends_with('.')) name.remove_suffix(1);
  return lower_case(name);
}

// With a number as its last label, it would be an address.
bool is_host_name(std::string_view name) {
  const auto is_label = [](std::string_view label) {
    return !label.empty() && label.size() <= 63 &&
           label.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string_view::npos;
  };
  const std::vector<std::string_view> labels = split_text(name, '.');
  return name.size() <= 253 && std::ranges::all_of(labels, is_label) &&
         labels.back().find_first_not_of("0123456789") != std::string_view::npos;
}

AddressRanges joined_ranges(AddressRanges ranges) {
  std::ranges::sort(ranges, {}, &AddressRange::first);
  AddressRanges joined;
  for (const AddressRange& range : ranges) {
    if (!joined.empty() && range.first <= std::uint64_t{joined.back().last} + 1)
      joined.back().last = std::max(joined.back().last, range.last);
    else
      joined.push_back(range);
  }
  return joined;
}

AddressRanges all_addresses_but(const AddressRanges& ranges) {
  AddressRanges gaps;
  std::uint64_t next = 0;
  for (const AddressRange& range : joined_ranges(ranges)) {
    if (range.first > next) gaps.push_back({static_cast<Ipv4>(next), range.first - 1});
    next = std::uint64_t{range.last} + 1;
  }
  if (next <= kEveryAddress.last) gaps.push_back({static_cast<Ipv4>(next), kEveryAddress.last});
  return gaps;
}

}  // namespace

OutboundPolicy::OutboundPolicy(const OutboundRules& rules) {
  for (const auto& [name, list] : {std::pair{"allowOut", &rules.allow}, {"denyOut", &rules.deny}})
    if (list->size() > kMostOutboundRules)
      throw Error(Fault::invalid, name + (" must have at most " + std::to_string(kMostOutboundRules)) + " entries");

  AddressRanges denied;
  for (const std::string& entry : rules.deny)
    if (!add_addresses("denyOut", trim_space(entry), denied))
      reject_rule("denyOut", entry, "which is no address or CIDR range. Domains can only be allowed");
  AddressRanges allowed = all_addresses_but(denied);
  denies_all_ = allowed.empty();

  for (const std::string& entry : rules.allow) {
    if (add_addresses("allowOut", trim_space(entry), allowed)) continue;
    const std::string& domain = domains_.emplace_back(canonical_name(trim_space(entry)));
    if (domain != "*" && !is_host_name(std::string_view(domain).substr(domain.starts_with("*.") ? 2 : 0)))
      reject_rule("allowOut", entry,
                  "which is no address, CIDR range or domain. Write a domain as example.com or *.example.com, in ASCII "
                  "and with no scheme, port or path");
    if (!denies_all_) reject_rule("allowOut", entry, "a domain, so denyOut must have 0.0.0.0/0 (ALL_TRAFFIC)");
  }
  if (ranges_hold(joined_ranges(allowed), kE2bResolver)) allowed.push_back({kGuestResolver, kGuestResolver});
  refused_ = all_addresses_but(allowed);
  if (refused_.empty()) domains_.clear();
}

bool OutboundPolicy::allows_name(std::string_view name) const {
  const std::string host = canonical_name(name);
  return is_host_name(host) && std::ranges::any_of(domains_, [&](std::string_view domain) {
           return domain.starts_with('*') ? host.ends_with(domain.substr(1)) : host == domain;
         });
}

}  // namespace tercet::sandbox
