#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "net/addresses.h"
#include "net/netlink.h"

namespace tercet::sandbox {

using MacAddress = std::array<std::uint8_t, 6>;

struct Link {
  int index = 0;
  std::string name;
  std::uint32_t group = 0;
  MacAddress mac{};
  bool bridge = false;
  int peer_index = 0;  // of a veth's other end, in its own namespace
  std::uint64_t received_packets = 0;
};

struct VethPair {
  std::string name;
  std::uint32_t group;
  MacAddress mac;
  std::string peer_name;
  MacAddress peer_mac;
  int peer_namespace;
};

// The links, addresses and routes of the network namespace that it was made in. Not thread-safe.
class Links {
 public:
  Links();

  std::vector<Link> all();
  std::vector<Link> with_addresses();  // IPv4 ones, other than the loopback's and a slot's gateway
  std::optional<Link> find(const std::string& name);
  Link get(const std::string& name);

  bool add(const VethPair& pair);  // false if its name is taken
  void remove(int index);
  void remove_group(std::uint32_t group);
  void bring_up(int index);
  void add_address(int index, Ipv4 own, const Subnet& reaching);
  void add_neighbour(int index, Ipv4 address, const MacAddress& mac);
  void add_default_route(Ipv4 gateway);

 private:
  Netlink socket_;
};

// These are below /proc/sys/net, and belong to the calling thread's network namespace.
bool network_setting(const std::string& name);
void set_network_setting(const std::string& name, int value);

}  // namespace tercet::sandbox
