#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>

#include <array>
#include <cstring>

#include "net/addresses.h"

// How user mode tells other machines from the host and its containers. The guard uses it, so it needs only the C
// library.
namespace tercet::sandbox {

// The link through which the kernel would send to another host; 0 for the host's own addresses, or without a route.
inline unsigned link_towards(int netlink, Ipv4 address, bool& through_gateway) {
  struct {
    nlmsghdr header;
    rtmsg route;
    rtattr attribute;
    std::uint32_t destination;
  } request{{sizeof request, RTM_GETROUTE, NLM_F_REQUEST}, {AF_INET, 32}, {RTA_LENGTH(4), RTA_DST}, htonl(address)};
  struct {
    nlmsghdr header;
    rtmsg route;
    std::array<char, 1024> attributes;
  } reply{};
  if (write(netlink, &request, sizeof request) < 0 || read(netlink, &reply, sizeof reply) < 0 ||
      reply.header.nlmsg_type != RTM_NEWROUTE || reply.route.rtm_type != RTN_UNICAST)
    return 0;
  unsigned link = 0;
  int left = static_cast<int>(RTM_PAYLOAD(&reply.header));
  for (auto* field = reinterpret_cast<rtattr*>(reply.attributes.data()); RTA_OK(field, left);
       field = RTA_NEXT(field, left)) {
    if (field->rta_type == RTA_OIF) std::memcpy(&link, RTA_DATA(field), sizeof link);
    if (field->rta_type == RTA_GATEWAY) through_gateway = true;
  }
  return link;
}

inline bool is_bridge(int socket, unsigned link) {
  ethtool_drvinfo driver{.cmd = ETHTOOL_GDRVINFO};
  ifreq request{};
  request.ifr_ifindex = static_cast<int>(link);
  if (ioctl(socket, SIOCGIFNAME, &request) < 0) return true;
  request.ifr_data = reinterpret_cast<char*>(&driver);
  return ioctl(socket, SIOCETHTOOL, &request) == 0 && std::strcmp(driver.driver, "bridge") == 0;
}

// Asked anew each time, since the host's addresses change. A bridge that does not lead out holds its containers.
inline bool is_beyond_host(Ipv4 address) {
  constexpr Ipv4 kFarAway = ipv4(198, 51, 100, 1);  // only ever looked up, to find the default route
  const int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
  if (netlink < 0) return false;
  bool through_gateway = false;
  const unsigned link = link_towards(netlink, address, through_gateway);
  const bool beyond = link != 0 && (through_gateway || !is_bridge(netlink, link) ||
                                    link == link_towards(netlink, kFarAway, through_gateway));
  close(netlink);
  return beyond;
}

}  // namespace tercet::sandbox
