#include "net/rulesets.h"

#include <map>

#include "common/fd.h"
#include "net/resolver.h"

namespace tercet::sandbox {
namespace {

// A refusal is answered, so that a program in the guest fails at once.
constexpr const char* kRefuseChain = R"(chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
  })";

// The host has one table of neighbours for all namespaces, so a guest may use only a few addresses. A sandbox's own
// rules are the sets `outbound`, `refused` and `gated`; the last has protocols while a NameGate takes new flows.
constexpr const char* kSlotTables = R"(
table arp slot {
  set senders { type ipv4_addr; size 8; flags dynamic; }
  chain input {
    type filter hook input priority filter; policy drop;
    arp saddr ip <guests> add @senders { arp saddr ip } accept
  }
}
table ip slot {
  set senders { type ipv4_addr; size 8; flags dynamic; }
  set outbound { type inet_proto; }
  set refused { type ipv4_addr; flags interval; }
  set gated { type inet_proto; }
  <refuse>
  chain admit {
    type filter hook prerouting priority raw; policy drop;
    iifname "<uplink>" accept
    ip hdrlength 5 ip saddr <guests> add @senders { ip saddr } accept
  }
  chain redirect_to_gate {
    ip daddr != { <closed> } tcp dport { 80, 443 } dnat to <guest_resolver>
  }
  chain redirect_to_host {
    type nat hook prerouting priority dstnat;
    iifname "<tap>" ip daddr <guest_gateway> meta l4proto tcp dnat to <slot_gateway>
    ip daddr @refused meta l4proto @gated iifname "<tap>" goto redirect_to_gate
    iifname "<tap>" ip daddr <guest_resolver> meta l4proto { tcp, udp } th dport 53 dnat to <slot_resolver>
  }
  chain input {
    type filter hook input priority filter; policy drop;
    iifname "<tap>" icmp type echo-request accept
    ct state established,related accept
    ct state != new goto refuse
    iifname != "<tap>" goto refuse
    meta l4proto != @gated goto refuse
    ct count over 4096 goto refuse
    ct status dnat accept
    ip daddr <guest_resolver> th dport 53 accept
    goto refuse
  }
  chain forward {
    type filter hook forward priority filter; policy drop;
    iifname "<uplink>" ct state != { established, related } drop
    ct state invalid goto refuse
    ct state new ct count over 4096 goto refuse
    ct status dnat ct original ip daddr <guest_gateway> accept
    meta l4proto != @outbound goto refuse
    ct original ip daddr @refused goto refuse
    ct state established,related accept
    ct mark set <mark>
    ct status dnat accept
    ip daddr { <closed> } goto refuse
    accept
  }
  chain output {
    type filter hook output priority filter; policy drop;
    meta mark <gate_mark> ct state new,established accept
    tcp flags & rst == rst accept
    icmp type { echo-reply, destination-unreachable, time-exceeded } accept
  }
  chain hide {
    type nat hook postrouting priority srcnat;
    oifname "<uplink>" masquerade fully-random
  }
}
)";

// Ours is the first translation, so a flow that anyone else has translated was bound for a service of the host.
constexpr const char* kHostTable = R"(
table ip <table> {
  set host_ports { type inet_service; <host_ports> }
  <refuse>
  chain redirect_to_host {
    type nat hook prerouting priority dstnat - 20;
    iifgroup != <group> return
    ip daddr <slot_gateway> tcp dport @host_ports dnat to 127.0.0.1
    ip daddr <slot_resolver> udp dport 53 dnat to <resolver>:<udp_port>
    ip daddr <slot_resolver> tcp dport 53 dnat to <resolver>:<tcp_port>
  }
  chain input {
    type filter hook input priority filter - 20;
    iifgroup != <group> return
    ct status dnat ct original ip daddr <slot_gateway> ip daddr 127.0.0.1 tcp dport @host_ports accept
    ct status dnat ct original ip daddr <slot_resolver> <outbound>
    goto refuse
  }
  chain forward {
    type filter hook forward priority filter - 20;
    oifgroup <group> ct state != { established, related } drop
    iifgroup != <group> return
    ct state invalid drop
    ct status dnat ct original ip daddr <slot_resolver> <outbound>
    ct status dnat goto refuse
    ip daddr { <closed> } goto refuse
    meta oifkind "bridge" <not_an_uplink> goto refuse
    <outbound>
  }
  chain hide {
    type nat hook postrouting priority srcnat - 20;
    iifgroup <group> masquerade
  }
}
)";

constexpr const char* kNoRoutingTable = R"(
table ip <table> {
  chain forward {
    type filter hook forward priority filter - 20;
    <bridged>
    iif <index> oifname != "<prefix>*" drop
  }
}
)";

std::string nft_text(const Subnet& subnet) { return dotted(subnet.first) + "/" + std::to_string(subnet.prefix); }
std::string nft_text(int number) { return std::to_string(number); }

template <class Values>
std::string comma_separated(const Values& values) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : ", ") + nft_text(value);
  return text;
}

// Replaces each <name>.
std::string filled(std::string text, std::map<std::string, std::string> values) {
  values.insert({{"refuse", kRefuseChain},
                 {"closed", comma_separated(kClosedSubnets)},
                 {"slot_gateway", dotted(kSlotGateway)},
                 {"slot_resolver", dotted(kSlotResolver)}});
  for (std::size_t start = 0; (start = text.find('<', start)) != std::string::npos;) {
    const std::size_t length = text.find('>', start) - start - 1;
    text.replace(start, length + 2, values.at(text.substr(start + 1, length)));
  }
  return text;
}

}  // namespace

std::string slot_ruleset() {
  return filled(kSlotTables, {{"tap", kTapName},
                              {"uplink", kUplinkName},
                              {"mark", std::to_string(kOutboundMark)},
                              {"gate_mark", std::to_string(kGateMark)},
                              {"guests", nft_text(kGuestSubnet)},
                              {"guest_gateway", dotted(kGuestGateway)},
                              {"guest_resolver", dotted(kGuestResolver)}});
}

std::string slot_upgrade_ruleset() { return "flush table arp slot\nflush table ip slot\n" + slot_ruleset(); }

std::string host_ruleset(const std::string& table, const HostPolicy& policy) {
  const std::string ports = comma_separated(policy.host_ports);
  const std::string uplinks = comma_separated(policy.uplink_bridges);
  return removal_ruleset(table) +
         filled(kHostTable, {{"table", table},
                             {"group", std::to_string(policy.group)},
                             {"outbound", policy.outbound ? "accept" : "goto refuse"},
                             {"host_ports", ports.empty() ? "" : "elements = { " + ports + " };"},
                             {"not_an_uplink", uplinks.empty() ? "" : "oif != { " + uplinks + " }"},
                             {"resolver", dotted(policy.resolver)},
                             {"udp_port", std::to_string(policy.resolver_udp_port)},
                             {"tcp_port", std::to_string(policy.resolver_tcp_port)}});
}

std::string no_routing_ruleset(const std::string& table, const Link& link) {
  const std::string index = std::to_string(link.index);
  std::string bridged;
  if (link.bridge) {  // with br_netfilter, frames that only cross the bridge pass this hook too
    bridged = "iif " + index + " oif " + index + " ether daddr != ";
    for (const std::uint8_t byte : link.mac) bridged += to_hex(bytes_of(byte)) + ":";
    bridged.replace(bridged.size() - 1, 1, " accept");
  }
  return removal_ruleset(table) +
         filled(kNoRoutingTable,
                {{"table", table}, {"index", index}, {"bridged", bridged}, {"prefix", kHostLinkPrefix}});
}

// Declaring the table first makes this work whether it exists or not.
std::string removal_ruleset(const std::string& table) {
  return "table ip " + table + "\ndelete table ip " + table + "\n";
}

}  // namespace tercet::sandbox
