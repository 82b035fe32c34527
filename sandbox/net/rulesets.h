#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "net/addresses.h"
#include "net/links.h"

namespace tercet::sandbox {

// The text of every nftables table that we load.

inline constexpr const char* kTapName = "guest";          // in a slot
inline constexpr const char* kUplinkName = "host";        // in a slot
inline constexpr const char* kHostLinkPrefix = "tercet";  // on the host, followed by the slot's number
inline constexpr std::uint32_t kOutboundMark = 1;         // in a slot, on flows that need outbound access

inline constexpr int kGateMark = 2;  // in a slot, on its NameGate's packets, which only root can set

// The same in every slot, so that a restarted server's options apply to the slots that it adopts.
std::string slot_ruleset();
// For a slot that an earlier release made. Its sets keep their elements.
std::string slot_upgrade_ruleset();

struct HostPolicy {
  std::uint32_t group = 0;  // of this server's links
  bool outbound = false;
  std::vector<std::uint16_t> host_ports;
  Ipv4 resolver = 0;
  std::uint16_t resolver_udp_port = 53;
  std::uint16_t resolver_tcp_port = 53;
  std::vector<int> uplink_bridges;  // other bridges lead to the host's own containers and VMs
};

// Each of these replaces its table.
std::string host_ruleset(const std::string& table, const HostPolicy& policy);
std::string no_routing_ruleset(const std::string& table, const Link& link);
std::string removal_ruleset(const std::string& table);

}  // namespace tercet::sandbox
