#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tercet::sandbox {

using Ipv4 = std::uint32_t;  // in host byte order

constexpr Ipv4 ipv4(Ipv4 a, Ipv4 b, Ipv4 c, Ipv4 d) { return a << 24 | b << 16 | c << 8 | d; }

struct Subnet {
  Ipv4 first;
  int prefix;

  constexpr bool holds(Ipv4 address) const { return (address ^ first) >> (32 - prefix) == 0; }
};

struct AddressRange {
  Ipv4 first;
  Ipv4 last;

  bool operator==(const AddressRange&) const = default;
};

inline constexpr AddressRange kEveryAddress{0, ipv4(255, 255, 255, 255)};
inline constexpr std::size_t kMostOutboundRules = 1024;  // in each of a sandbox's two lists

// The ranges are ascending and apart.
constexpr bool ranges_hold(std::span<const AddressRange> ranges, Ipv4 address) {
  const auto found = std::ranges::lower_bound(ranges, address, {}, &AddressRange::last);
  return found != ranges.end() && found->first <= address;
}

inline constexpr Ipv4 kLoopback = ipv4(127, 0, 0, 1);
inline constexpr Subnet kLoopbackSubnet{ipv4(127, 0, 0, 0), 8};

// What domain rules apply to, and where a NameGate takes each.
inline constexpr std::uint16_t kDnsPort = 53;
inline constexpr std::uint16_t kHttpPort = 80;
inline constexpr std::uint16_t kTlsPort = 443;
inline constexpr Ipv4 kLoopbackGate = ipv4(127, 198, 18, 2);  // in user mode

struct GatePorts {
  std::uint16_t dns_udp = 0;
  std::uint16_t dns_tcp = 0;
  std::uint16_t http = 0;
  std::uint16_t tls = 0;
};

// Between a guest and its slot.
inline constexpr Subnet kGuestSubnet{ipv4(198, 18, 0, 0), 16};
inline constexpr Ipv4 kGuestGateway = ipv4(198, 18, 0, 1);
inline constexpr Ipv4 kGuestResolver = ipv4(198, 18, 0, 2);

// Between a slot and the host.
inline constexpr Subnet kSlotSubnet{ipv4(198, 19, 0, 0), 16};
inline constexpr Ipv4 kSlotGateway = ipv4(198, 19, 0, 1);
inline constexpr Ipv4 kSlotResolver = ipv4(198, 19, 0, 2);
inline constexpr int kFirstSlot = 256;
inline constexpr int kSlotCount = 65024;

constexpr Ipv4 slot_address(int number) { return kSlotSubnet.first + number; }

// No guest reaches these, in either mode, except through the gateway's and the resolver's own rules.
inline constexpr std::array<Subnet, 9> kClosedSubnets{{
    {ipv4(0, 0, 0, 0), 8},
    {ipv4(100, 100, 100, 200), 32},  // Alibaba Cloud's metadata
    kLoopbackSubnet,
    {ipv4(168, 63, 129, 16), 32},  // Azure's host agent
    {ipv4(169, 254, 0, 0), 16},    // link-local, where most clouds keep their metadata
    {ipv4(192, 0, 0, 192), 32},    // Oracle Cloud's older metadata
    kGuestSubnet,
    kSlotSubnet,
    {ipv4(224, 0, 0, 0), 3},  // multicast, reserved and broadcast
}};

constexpr bool is_closed(Ipv4 address) {
  return std::ranges::any_of(kClosedSubnets, [&](const Subnet& subnet) { return subnet.holds(address); });
}

}  // namespace tercet::sandbox
