// Preloaded into a VMM under user-mode networking, where libslirp turns the guest's packets into socket calls.
// It confines the guest, not a VMM that has been taken over. It uses only the C library, to load quickly.

#undef _FORTIFY_SOURCE  // its inline wrappers have the names that this file defines

#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "net/beyond_host.h"
#include "net/guard_rules.h"

namespace tercet::sandbox {
namespace {

// Any permit but these is an outbound period.
constexpr std::uint32_t kRefused = 0;
constexpr std::uint32_t kWhilePortIsOpen = ~0U;
constexpr std::uint32_t kUnguarded = ~1U;

struct Verdict {
  std::uint32_t permit = kRefused;
  Ipv4 judged_as = kLoopback;   // the flow ends if the rules come to refuse this, and they never refuse the loopback
  std::uint16_t gate_port = 0;  // if it goes to the gate instead
};

struct Peer {
  int socket;
  std::uint32_t address;
  std::uint32_t permit;
  std::uint16_t port;

  bool operator==(const Peer&) const = default;
};

int rules_file = -1;
const GuardFile* rules = nullptr;                               // without them, everything is refused
std::array<std::atomic<std::uint32_t>, 65536> connected_under;  // each socket's permit
std::array<std::atomic<Ipv4>, 65536> connected_as;
std::array<Peer, 4096> recent_peers;  // of datagram sockets
std::size_t peer_count = 0;
pthread_mutex_t peers_mutex = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) void map_rules() {
  const char* text = secure_getenv("TERCET_GUARD_FD");
  if (text == nullptr) return;
  rules_file = static_cast<int>(std::strtol(text, nullptr, 10));
  struct stat status{};
  if (fstat(rules_file, &status) < 0 || status.st_size != sizeof(GuardFile)) return;
  const void* mapped = mmap(nullptr, sizeof(GuardFile), PROT_READ, MAP_SHARED, rules_file, 0);
  if (mapped != MAP_FAILED && static_cast<const GuardFile*>(mapped)->version == GuardRules::kVersion)
    rules = static_cast<const GuardFile*>(mapped);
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

// Reads the table of rules that is in force, and again if the server changed it meanwhile.
template <class Read>
auto from_table(Read read) {
  for (;;) {
    const std::uint32_t revision = __atomic_load_n(&rules->revision, __ATOMIC_ACQUIRE);
    const auto value = read(rules->tables[revision % 2]);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (revision == __atomic_load_n(&rules->revision, __ATOMIC_RELAXED)) return value;
  }
}

bool rules_refuse(Ipv4 address) {
  return address != kLoopback && from_table([&](const GuardTable& table) {
           const std::size_t count = std::min<std::size_t>(table.refused_count, table.refused.size());
           return ranges_hold({table.refused.data(), count}, address);
         });
}

// Once the server has died, the gate's ports may be anybody's. Its lock on the rules goes with it.
GatePorts living_gate() {
  struct flock lock{.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (fcntl(rules_file, F_OFD_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) return {};
  return from_table([](const GuardTable& table) { return table.gate; });
}

bool is_resolver(Ipv4 address, std::uint16_t port) { return address == rules->resolver && port == kDnsPort; }

Verdict judge(int socket, const sockaddr* to, socklen_t size) {
  if (rules == nullptr || size < sizeof(sockaddr_in) || to->sa_family != AF_INET) return {};
  const auto* peer = reinterpret_cast<const sockaddr_in*>(to);
  const Ipv4 address = ntohl(peer->sin_addr.s_addr);
  const std::uint16_t port = ntohs(peer->sin_port);
  const int protocol = socket_option(socket, SO_PROTOCOL);
  const bool tcp = protocol == IPPROTO_TCP;
  if (address == kLoopback && tcp && rules->is_open(port)) return {kWhilePortIsOpen};
  const std::uint32_t period = outbound_period();
  if (period == kRefused) return {};
  const bool lookup = is_resolver(address, port) && (tcp || protocol == IPPROTO_UDP);
  if (lookup && !rules_refuse(kGuestResolver)) return {period, kGuestResolver};
  const bool refused = rules_refuse(address);
  if (!refused && !is_closed(address) && is_beyond_host(address)) return {period, address};

  const bool web = refused && !is_closed(address) && tcp && (port == kHttpPort || port == kTlsPort);
  if (!lookup && !web) return {};
  const GatePorts gate = living_gate();
  const std::uint16_t dns_port = tcp ? gate.dns_tcp : gate.dns_udp;
  const std::uint16_t web_port = port == kHttpPort ? gate.http : gate.tls;
  const std::uint16_t gate_port = lookup ? dns_port : web_port;
  return gate_port == 0 ? Verdict() : Verdict{period, kLoopback, gate_port};
}

sockaddr_in internet_address(Ipv4 address, std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(address)}};
}

// Makes `call` with the address that was asked for, or with the gate's.
template <class Call>
auto towards(const Verdict& verdict, const sockaddr* to, socklen_t size, Call call) {
  const sockaddr_in gate = internet_address(kLoopbackGate, verdict.gate_port);
  return verdict.gate_port == 0 ? call(to, size) : call(reinterpret_cast<const sockaddr*>(&gate), sizeof gate);
}

bool is_tracked(int socket) { return socket >= 0 && static_cast<std::size_t>(socket) < connected_under.size(); }

bool has_ended(int socket) {
  const std::uint32_t permit = is_tracked(socket) ? connected_under[socket].load() : kRefused;
  if (permit == kRefused || (permit == outbound_period() && !rules_refuse(connected_as[socket]))) return false;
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

Verdict judge_sending(int socket, const sockaddr* to, socklen_t size) {
  if (to == nullptr) return {has_ended(socket) ? kRefused : kUnguarded};
  if (!is_internet(socket)) return {kUnguarded};
  const Verdict verdict = judge(socket, to, size);
  if (verdict.permit != kRefused) knows_peer(socket, to, verdict.permit, true);
  return verdict;
}

// The gate's answer is made to come from the resolver, which libslirp had asked.
bool may_receive_from(int socket, sockaddr_in& from) {
  if (rules == nullptr) return false;
  const Ipv4 address = ntohl(from.sin_addr.s_addr);
  const std::uint16_t port = ntohs(from.sin_port);
  if (address == kLoopbackGate && port == living_gate().dns_udp)
    from = internet_address(rules->resolver, kDnsPort);
  else if (rules_refuse(address) && (!is_resolver(address, port) || rules_refuse(kGuestResolver)))
    return false;
  return knows_peer(socket, reinterpret_cast<const sockaddr*>(&from), outbound_period(), false);
}

}  // namespace
}  // namespace tercet::sandbox

using namespace tercet::sandbox;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved ones
extern "C" {

int connect(int socket, const sockaddr* to, socklen_t size) {
  Verdict verdict;
  if (is_internet(socket)) {
    verdict = judge(socket, to, size);
    // libslirp finds the socket unconnected when it polls, and resets the guest's. Given ECONNREFUSED here, it would
    // free that reset even if it were still queued for an ARP answer, as it is after a restore, and crash.
    if (verdict.permit == kRefused || !is_tracked(socket)) return fail(EINPROGRESS);
    connected_under[socket] = verdict.permit;
    connected_as[socket] = verdict.judged_as;
  }
  return towards(verdict, to, size, [&](const sockaddr* peer, socklen_t length) {
    return hidden<connect>("connect")(socket, peer, length);
  });
}

ssize_t sendto(int socket, const void* bytes, size_t count, int flags, const sockaddr* to, socklen_t size) {
  const Verdict verdict = judge_sending(socket, to, size);
  if (verdict.permit == kRefused) return fail(ECONNRESET);
  return towards(verdict, to, size, [&](const sockaddr* peer, socklen_t length) {
    return hidden<sendto>("sendto")(socket, bytes, count, flags, peer, length);
  });
}

ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  return sendto(socket, bytes, count, flags, nullptr, 0);
}

ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  const Verdict verdict = judge_sending(socket, static_cast<const sockaddr*>(message->msg_name), message->msg_namelen);
  if (verdict.permit == kRefused || verdict.gate_port != 0) return fail(ECONNRESET);  // libslirp looks up by sendto
  return hidden<sendmsg>("sendmsg")(socket, message, flags);
}

// libslirp would hand the guest a datagram from anyone who finds its socket's port.
ssize_t recvfrom(int socket, void* into, size_t room, int flags, sockaddr* from, socklen_t* size) {
  if (has_ended(socket)) return fail(ECONNRESET);
  const ssize_t count = hidden<recvfrom>("recvfrom")(socket, into, room, flags, from, size);
  if (count < 0 || from == nullptr || *size != sizeof(sockaddr_in) || from->sa_family != AF_INET) return count;
  return may_receive_from(socket, *reinterpret_cast<sockaddr_in*>(from)) ? count : fail(EAGAIN);
}

ssize_t recv(int socket, void* into, size_t room, int flags) {
  return recvfrom(socket, into, room, flags, nullptr, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
