#include "net/links.h"

#include <fcntl.h>
#include <linux/if_link.h>
#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <net/if.h>
#include <sys/socket.h>

#include <cerrno>
#include <set>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

constexpr int kCreate = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;

NetlinkMessage link_message(int type, int flags, int index = 0) {
  return {type, flags, bytes_of(ifinfomsg{.ifi_index = index})};
}

Link parse_link(std::string_view reply) {
  const NetlinkAttributes attributes = attributes_after<ifinfomsg>(reply);
  return {.index = value_from<ifinfomsg>(reply).ifi_index,
          .name = attributes.text(IFLA_IFNAME),
          .group = attributes.number(IFLA_GROUP),
          .mac = value_from<MacAddress>(attributes.bytes(IFLA_ADDRESS)),
          .bridge = attributes.inside(IFLA_LINKINFO).text(IFLA_INFO_KIND) == "bridge",
          .peer_index = static_cast<int>(attributes.number(IFLA_LINK)),
          .received_packets = value_from<rtnl_link_stats64>(attributes.bytes(IFLA_STATS64)).rx_packets};
}

// Nothing if there is no such link.
std::optional<Netlink::Replies> ask_about_link(Netlink& socket, const NetlinkMessage& message, const char* step) {
  auto replies = socket.try_request({message});
  if (!replies && errno != ENODEV) throw_errno(step);
  return replies;
}

}  // namespace

Links::Links() : socket_(NETLINK_ROUTE) {}

std::vector<Link> Links::all() {
  std::vector<Link> links;
  for (const std::string& reply : socket_.request(link_message(RTM_GETLINK, NLM_F_DUMP), "list network links"))
    links.push_back(parse_link(reply));
  return links;
}

std::vector<Link> Links::with_addresses() {
  std::set<int> indexes;
  const NetlinkMessage dump(RTM_GETADDR, NLM_F_DUMP, bytes_of(ifaddrmsg{.ifa_family = AF_INET}));
  for (const std::string& reply : socket_.request(dump, "list network addresses"))
    if (attributes_after<ifaddrmsg>(reply).big_endian(IFA_LOCAL) != kSlotGateway)
      indexes.insert(static_cast<int>(value_from<ifaddrmsg>(reply).ifa_index));
  indexes.erase(1);  // the loopback's, in every namespace
  std::vector<Link> links;
  for (const int index : indexes)
    if (const auto replies = ask_about_link(socket_, link_message(RTM_GETLINK, NLM_F_ACK, index), "read a link"))
      links.push_back(parse_link(replies->at(0)));
  return links;
}

std::optional<Link> Links::find(const std::string& name) {
  const auto replies =
      ask_about_link(socket_, link_message(RTM_GETLINK, NLM_F_ACK).text(IFLA_IFNAME, name), "read a link");
  return replies ? std::optional(parse_link(replies->at(0))) : std::nullopt;
}

Link Links::get(const std::string& name) {
  if (auto link = find(name)) return *link;
  throw Error(Fault::not_found, "the network link " + name + " is gone");
}

bool Links::add(const VethPair& pair) {
  NetlinkMessage message = link_message(RTM_NEWLINK, kCreate);
  // By default each end has a queue for every CPU, which is slow to make.
  const auto describe_end = [&](const std::string& name, const MacAddress& mac) {
    message.text(IFLA_IFNAME, name).put(IFLA_ADDRESS, bytes_of(mac));
    message.number(IFLA_NUM_TX_QUEUES, 1).number(IFLA_NUM_RX_QUEUES, 1);
  };
  describe_end(pair.name, pair.mac);
  message.number(IFLA_GROUP, pair.group).begin(IFLA_LINKINFO).text(IFLA_INFO_KIND, "veth");
  message.begin(IFLA_INFO_DATA).begin(VETH_INFO_PEER).header(bytes_of(ifinfomsg{}));
  describe_end(pair.peer_name, pair.peer_mac);
  message.number(IFLA_NET_NS_FD, pair.peer_namespace).end().end().end();
  if (socket_.try_request({message})) return true;
  if (errno != EEXIST) throw_errno("create a veth link");
  return false;
}

void Links::remove(int index) { ask_about_link(socket_, link_message(RTM_DELLINK, NLM_F_ACK, index), "remove a link"); }

void Links::remove_group(std::uint32_t group) {
  ask_about_link(socket_, link_message(RTM_DELLINK, NLM_F_ACK).number(IFLA_GROUP, group), "remove links");
}

void Links::bring_up(int index) {
  const ifinfomsg up{.ifi_index = index, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
  socket_.request({RTM_SETLINK, NLM_F_ACK, bytes_of(up)}, "bring a link up");
}

void Links::add_address(int index, Ipv4 own, const Subnet& reaching) {
  const ifaddrmsg header{.ifa_family = AF_INET,
                         .ifa_prefixlen = static_cast<std::uint8_t>(reaching.prefix),
                         .ifa_index = static_cast<std::uint32_t>(index)};
  NetlinkMessage message(RTM_NEWADDR, kCreate, bytes_of(header));
  message.big_endian(IFA_LOCAL, own).big_endian(IFA_ADDRESS, reaching.holds(own) ? own : reaching.first);
  socket_.request(message, "give a link its address");
}

void Links::add_neighbour(int index, Ipv4 address, const MacAddress& mac) {
  const ndmsg header{.ndm_family = AF_INET, .ndm_ifindex = index, .ndm_state = NUD_PERMANENT};
  NetlinkMessage message(RTM_NEWNEIGH, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE, bytes_of(header));
  socket_.request(message.big_endian(NDA_DST, address).put(NDA_LLADDR, bytes_of(mac)), "add a neighbour");
}

void Links::add_default_route(Ipv4 gateway) {
  const rtmsg header{
      .rtm_family = AF_INET, .rtm_table = RT_TABLE_MAIN, .rtm_protocol = RTPROT_STATIC, .rtm_type = RTN_UNICAST};
  NetlinkMessage message(RTM_NEWROUTE, kCreate, bytes_of(header));
  socket_.request(message.big_endian(RTA_GATEWAY, gateway), "add a route");
}

bool network_setting(const std::string& name) { return read_file("/proc/sys/net/" + name) != "0\n"; }

void set_network_setting(const std::string& name, int value) {
  write_all(open_file("/proc/sys/net/" + name, O_WRONLY).get(), std::to_string(value));
}

}  // namespace tercet::sandbox
