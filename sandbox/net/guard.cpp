// Preloaded into a VMM under user-mode networking, where libslirp turns the guest's packets into socket calls.
// It confines the guest, not a VMM that has been taken over. It uses only the C library, to load quickly.

#undef _FORTIFY_SOURCE  // its inline wrappers have the names that this file defines

#include <dlfcn.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "net/guard_rules.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint32_t kRefused = 0;
constexpr std::uint32_t kWhilePortIsOpen = ~0U;   // any other permit is an outbound period
constexpr Ipv4 kFarAway = ipv4(198, 51, 100, 1);  // only ever looked up, to find the default route

struct Peer {
  int socket;
  std::uint32_t address;
  std::uint32_t permit;
  std::uint16_t port;

  bool operator==(const Peer&) const = default;
};

const GuardRules* rules = nullptr;                              // without them, everything is refused
std::array<std::atomic<std::uint32_t>, 65536> connected_under;  // each socket's permit
std::array<Peer, 4096> recent_peers;                            // of datagram sockets
std::size_t peer_count = 0;
pthread_mutex_t peers_mutex = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) void map_rules() {
  const char* text = secure_getenv("TERCET_GUARD_FD");
  if (text == nullptr) return;
  const int file = static_cast<int>(std::strtol(text, nullptr, 10));
  struct stat status{};
  if (fstat(file, &status) < 0 || status.st_size != sizeof(GuardRules)) return;
  const void* mapped = mmap(nullptr, sizeof(GuardRules), PROT_READ, MAP_SHARED, file, 0);
  if (mapped != MAP_FAILED && static_cast<const GuardRules*>(mapped)->version == GuardRules::kVersion)
    rules = static_cast<const GuardRules*>(mapped);
}

// The definition that ours hides.
template <auto Ours>
auto hidden(const char* name) {
  static std::atomic<void*> function;
  if (function == nullptr) function = dlsym(RTLD_NEXT, name);
  return reinterpret_cast<decltype(Ours)>(function.load());
}

int fail(int error) {
  errno = error;
  return -1;
}

int socket_option(int socket, int name) {
  int value = -1;
  socklen_t size = sizeof value;
  getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

bool is_internet(int socket) {
  const int domain = socket_option(socket, SO_DOMAIN);
  return domain == AF_INET || domain == AF_INET6;
}

std::uint32_t outbound_period() {
  return rules == nullptr ? kRefused : __atomic_load_n(&rules->outbound_period, __ATOMIC_ACQUIRE);
}

// The link through which the kernel would send to another host; 0 for the host's own addresses, or without a route.
unsigned link_towards(int netlink, Ipv4 address, bool& through_gateway) {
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

bool is_bridge(int socket, unsigned link) {
  ethtool_drvinfo driver{.cmd = ETHTOOL_GDRVINFO};
  ifreq request{};
  request.ifr_ifindex = static_cast<int>(link);
  if (ioctl(socket, SIOCGIFNAME, &request) < 0) return true;
  request.ifr_data = reinterpret_cast<char*>(&driver);
  return ioctl(socket, SIOCETHTOOL, &request) == 0 && std::strcmp(driver.driver, "bridge") == 0;
}

// Asked anew each time, since the host's addresses change. A bridge that does not lead out holds its containers.
bool is_beyond_host(Ipv4 address) {
  const int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
  if (netlink < 0) return false;
  bool through_gateway = false;
  const unsigned link = link_towards(netlink, address, through_gateway);
  const bool beyond = link != 0 && (through_gateway || !is_bridge(netlink, link) ||
                                    link == link_towards(netlink, kFarAway, through_gateway));
  close(netlink);
  return beyond;
}

std::uint32_t permit_for(int socket, const sockaddr* to, socklen_t size) {
  if (rules == nullptr || size < sizeof(sockaddr_in) || to->sa_family != AF_INET) return kRefused;
  const auto* peer = reinterpret_cast<const sockaddr_in*>(to);
  const Ipv4 address = ntohl(peer->sin_addr.s_addr);
  const std::uint16_t port = ntohs(peer->sin_port);
  const int protocol = socket_option(socket, SO_PROTOCOL);
  if (address == kLoopback && protocol == IPPROTO_TCP && rules->is_open(port)) return kWhilePortIsOpen;
  const std::uint32_t period = outbound_period();
  if (period == kRefused) return kRefused;
  if (address == rules->resolver && port == 53 && (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP)) return period;
  return !is_closed(address) && is_beyond_host(address) ? period : kRefused;
}

bool is_tracked(int socket) { return socket >= 0 && static_cast<std::size_t>(socket) < connected_under.size(); }

bool has_ended(int socket) {
  const std::uint32_t permit = is_tracked(socket) ? connected_under[socket].load() : kRefused;
  if (permit == kRefused || permit == outbound_period()) return false;
  sockaddr_in peer{};
  socklen_t size = sizeof peer;
  // The number may belong to another socket by now.
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) < 0 || peer.sin_family != AF_INET) return false;
  return permit != kWhilePortIsOpen || !rules->is_open(ntohs(peer.sin_port));
}

// Whether the socket has sent to this peer under the permit. With `note`, it now has.
bool knows_peer(int socket, const sockaddr* address, std::uint32_t permit, bool note) {
  const auto* internet = reinterpret_cast<const sockaddr_in*>(address);
  const Peer peer{socket, internet->sin_addr.s_addr, permit, internet->sin_port};
  pthread_mutex_lock(&peers_mutex);
  const auto* end = recent_peers.cbegin() + std::min(peer_count, recent_peers.size());
  const bool known = std::find(recent_peers.cbegin(), end, peer) != end;
  if (!known && note) recent_peers[peer_count++ % recent_peers.size()] = peer;
  pthread_mutex_unlock(&peers_mutex);
  return known;
}

bool may_send(int socket, const sockaddr* to, socklen_t size) {
  if (to == nullptr) return !has_ended(socket);
  if (!is_internet(socket)) return true;
  const std::uint32_t permit = permit_for(socket, to, size);
  if (permit != kRefused) knows_peer(socket, to, permit, true);
  return permit != kRefused;
}

}  // namespace
}  // namespace tercet::sandbox

using namespace tercet::sandbox;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved ones
extern "C" {

int connect(int socket, const sockaddr* to, socklen_t size) {
  if (is_internet(socket)) {
    const std::uint32_t permit = permit_for(socket, to, size);
    // libslirp finds the socket unconnected when it polls, and resets the guest's. Given ECONNREFUSED here, it would
    // free that reset even if it were still queued for an ARP answer, as it is after a restore, and crash.
    if (permit == kRefused || !is_tracked(socket)) return fail(EINPROGRESS);
    connected_under[socket] = permit;
  }
  return hidden<connect>("connect")(socket, to, size);
}

ssize_t sendto(int socket, const void* bytes, size_t count, int flags, const sockaddr* to, socklen_t size) {
  if (!may_send(socket, to, size)) return fail(ECONNRESET);
  return hidden<sendto>("sendto")(socket, bytes, count, flags, to, size);
}

ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  return sendto(socket, bytes, count, flags, nullptr, 0);
}

ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  if (!may_send(socket, static_cast<const sockaddr*>(message->msg_name), message->msg_namelen)) return fail(ECONNRESET);
  return hidden<sendmsg>("sendmsg")(socket, message, flags);
}

// libslirp would hand the guest a datagram from anyone who finds its socket's port.
ssize_t recvfrom(int socket, void* into, size_t room, int flags, sockaddr* from, socklen_t* size) {
  if (has_ended(socket)) return fail(ECONNRESET);
  const ssize_t count = hidden<recvfrom>("recvfrom")(socket, into, room, flags, from, size);
  if (count < 0 || from == nullptr || *size != sizeof(sockaddr_in) || from->sa_family != AF_INET) return count;
  return knows_peer(socket, from, outbound_period(), false) ? count : fail(EAGAIN);
}

ssize_t recv(int socket, void* into, size_t room, int flags) {
  return recvfrom(socket, into, room, flags, nullptr, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
