#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "net/outbound_rules.h"

namespace tercet::sandbox {

// Every guest sees this network. Its own address is any other in it, and is hidden behind its slot's.
inline constexpr const char* kGuestNetwork = "198.18.0.0/16";
inline constexpr const char* kGatewayAddress = "198.18.0.1";  // also the host, on the ports that the operator opens
inline constexpr const char* kResolverAddress = "198.18.0.2";

struct NetworkOptions {
  std::string mode = "auto";              // "auto", "namespaces" or "user"
  bool outbound = true;                   // false overrides what a sandbox asks for
  std::vector<std::uint16_t> host_ports;  // TCP ports on the host's loopback that guests may reach
};

// What a VMM needs in order to join the network.
struct NetworkPlug {
  int network_namespace = -1;  // to run in; -1 for user-mode networking
  int tap = -1;                // an open tap device with IFF_VNET_HDR; -1 for user-mode networking
  int guard_library = -1;      // user mode: a memory file with a library to preload, which enforces the rules
  int guard_rules = -1;        // user mode: the VMM inherits this, and finds its number in TERCET_GUARD_FD
};

// One VMM's place on the network. Destroy it only after its VMM has ended; the slot is then used again.
class NetworkSlot {
 public:
  virtual ~NetworkSlot() = default;
  virtual int number() const = 0;  // unique on this host among slots in use, in namespace mode; below 65,536
  virtual NetworkPlug plug() const = 0;
  // For a VMM that opens the namespace's tap by its name, which only one can hold. plug() then has no tap.
  virtual void lend_tap(unsigned /*account*/) {}
  // A slot starts with outbound access off. This is on the path of every resume, so it must be quick. Flows that the
  // rules do not allow have ended when it returns.
  virtual void set_rules(const OutboundRules& rules) = 0;
  void set_outbound(bool allowed) { set_rules(allowed ? OutboundRules() : OutboundRules::off()); }
  // False if its VMM, started by an earlier release, knows only on and off. Other rules then switch access off.
  virtual bool takes_any_rules() const { return true; }
};

// Thread-safe. Outlives its slots. Destroying it undoes what it did to the host.
class Network {
 public:
  // `folder` is the network's own, and lasts across restarts.
  static std::unique_ptr<Network> open(const NetworkOptions& options, const std::filesystem::path& folder);
  virtual ~Network() = default;

  virtual std::string mode() const = 0;  // "namespaces" or "user"
  virtual std::unique_ptr<NetworkSlot> acquire() = 0;
  // After a restart: the slot of a VMM that still runs. Its plug() is not used again.
  virtual std::unique_ptr<NetworkSlot> adopt(int number, int vmm_pid) = 0;
  // After every adoption: removes what a killed server left of other slots.
  virtual void sweep() = 0;
};

}  // namespace tercet::sandbox
