#pragma once

#include <array>
#include <cstdint>

#include "net/addresses.h"

namespace tercet::sandbox {

// The start of the file that the server writes and the guard in a VMM maps. A VMM outlives its server, so the layout
// has a version.
struct GuardRules {
  static constexpr std::uint32_t kVersion = 2;  // version 1 is this struct alone, without GuardFile's tables

  std::uint32_t version = kVersion;
  // 0 while outbound access is off, and a new number each time it comes on. A flow lasts as long as its period.
  std::uint32_t outbound_period = 0;
  std::uint32_t last_period = 0;
  Ipv4 resolver = 0;
  std::array<std::uint8_t, 65536 / 8> host_ports{};

  void open_port(std::uint16_t port) { host_ports[port / 8] |= 1U << port % 8; }
  bool is_open(std::uint16_t port) const { return (host_ports[port / 8] >> port % 8 & 1U) != 0; }
};

struct GuardTable {
  GatePorts gate;  // at kLoopbackGate, for as long as the server holds a write lock on the file
  std::uint32_t refused_count = 0;
  // Each rule adds at most one range, and so does the resolver.
  std::array<AddressRange, 2 * kMostOutboundRules + 1> refused{};
};

struct GuardFile : GuardRules {
  // tables[revision % 2] is in force. The server fills the other one first, so that it may die at any moment.
  std::uint32_t revision = 0;
  std::array<GuardTable, 2> tables;
};

}  // namespace tercet::sandbox
