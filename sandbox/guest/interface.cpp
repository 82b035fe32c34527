#include "guest/interface.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/error.h"
#include "guest/text.h"
#include "net/network.h"

namespace tercet::sandbox::agent {
namespace {

struct Attribute {
  Attribute(std::uint16_t type, std::uint32_t number) : header{sizeof(Attribute), type}, value(number) {}
  rtattr header;
  std::uint32_t value;
};

struct LinkMessage {
  nlmsghdr header;
  ifinfomsg link;
};

struct AddressMessage {
  nlmsghdr header;
  ifaddrmsg address;
  Attribute local;
};

struct RouteMessage {
  nlmsghdr header;
  rtmsg route;
  Attribute destination;
  Attribute device;
  Attribute gateway;
};

}  // namespace

// The kernel has acted by the time `send` returns, and answers only if it failed.
template <class Message>
void Interface::request(std::uint16_t command, Message message, const char* step) {
  message.header = {sizeof message, command, NLM_F_REQUEST, 0, 0};
  if (command == RTM_NEWADDR || command == RTM_NEWROUTE) message.header.nlmsg_flags |= NLM_F_CREATE | NLM_F_REPLACE;
  checked(send(netlink_.get(), &message, sizeof message, 0), step);
  struct {
    nlmsghdr header;
    nlmsgerr failure;
  } answer{};
  if (recv(netlink_.get(), &answer, sizeof answer, MSG_DONTWAIT) <= 0) return;
  errno = -answer.failure.error;
  throw_errno(step);
}

Interface::Interface()
    : netlink_(checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "configure the network")),
      index_(if_nametoindex("eth0")) {
  for (const std::uint32_t index : {if_nametoindex("lo"), index_}) {
    const ifinfomsg link{.ifi_index = static_cast<int>(index), .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
    if (index != 0) request(RTM_SETLINK, LinkMessage{{}, link}, "bring an interface up");
  }
}

// The address is a /32 and the routes do not name it. So a fork swaps it with two messages, and keeps its routes.
void Interface::set_address(std::uint32_t address) {
  if (address == address_ || index_ == 0) return;
  change_address(RTM_NEWADDR, address);
  if (const std::uint32_t old = std::exchange(address_, address); old != 0) {
    change_address(RTM_DELADDR, old);
    return;
  }
  std::string_view prefix = kGuestNetwork;
  const std::string network(take_until(prefix, '/'));
  add_route(inet_addr(network.c_str()), parse_integer<std::uint8_t>(prefix).value_or(32), 0);
  add_route(0, 0, inet_addr(kGatewayAddress));
}

void Interface::change_address(std::uint16_t command, std::uint32_t address) {
  const ifaddrmsg description{AF_INET, 32, 0, RT_SCOPE_UNIVERSE, index_};
  request(command, AddressMessage{{}, description, {IFA_LOCAL, address}}, "change the guest's address");
}

void Interface::add_route(std::uint32_t network, std::uint8_t prefix, std::uint32_t gateway) {
  const std::uint8_t scope = gateway == 0 ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE;
  const rtmsg route{AF_INET, prefix, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, scope, RTN_UNICAST, 0};
  request(RTM_NEWROUTE, RouteMessage{{}, route, {RTA_DST, network}, {RTA_OIF, index_}, {RTA_GATEWAY, gateway}},
          "add a route");
}

}  // namespace tercet::sandbox::agent
