// Slots, and what they do to the host.

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <set>

#include "common/error.h"
#include "common/spawn.h"
#include "common/tool.h"
#include "net/guard_rules.h"
#include "net/host_firewall.h"
#include "net/netfilter.h"
#include "net/netlink.h"
#include "tests/net_world.h"

namespace tercet::sandbox {
namespace {

std::string address_of(const NetworkSlot& slot) {
  return "198.19." + std::to_string(slot.number() / 256) + "." + std::to_string(slot.number() % 256);
}

std::unique_ptr<NetworkSlot> outbound_slot(Network& network) {
  auto slot = network.acquire();
  slot->set_outbound(true);
  return slot;
}

std::string peer_of(const Fd& socket) {
  sockaddr_in peer{};
  socklen_t size = sizeof peer;
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &size);
  std::array<char, INET_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET, &peer.sin_addr, text.data(), text.size());
}

// What outlives a killed server: a process that stands for the VMM, and its slot.
struct Survivor {
  int number;
  int pid;
};

class NetSlots : public NetworkWorld {
 protected:
  // A killed server's links go in their own time, which spoils a reading that has listed them already.
  std::string host_state() const {
    return host_.output_of(
        "look() { nft list ruleset; ls /proc/sys/net/ipv4/conf; grep . /proc/sys/net/ipv4/conf/*/forwarding; }; "
        "state=$(look) || state=$(look) || state=$(look) && echo \"$state\"");
  }

  // Starts a server with one running and one spare slot in a child process, which is then killed.
  std::pair<Survivor, Process> kill_a_server(const NetworkOptions& options, const OutboundRules& rules = {}) const {
    auto [report, report_end] = make_pipe();
    const pid_t server = fork();
    if (server == 0) {
      const auto network = open(options);
      const auto spare = network->acquire();
      const auto slot = network->acquire();
      slot->set_rules(rules);
      const NetworkPlug plug = slot->plug();
      const Process vmm = spawn({.program = require_program("sleep", "coreutils"),
                                 .arguments = {"sleep", "120"},
                                 .descriptors = {plug.tap >= 0 ? plug.tap : plug.guard_rules},
                                 .network_namespace = plug.network_namespace,
                                 .detached = true});
      write_all(report_end.get(), std::string(bytes_of(Survivor{slot->number(), vmm.pid()})) + vmm.identity());
      std::ignore = raise(SIGKILL);
    }
    report_end.reset();
    waitpid(server, nullptr, 0);
    const std::string told = read_file("/proc/self/fd/" + std::to_string(report.get()));
    return {value_from<Survivor>(told), Process::adopt(told.substr(sizeof(Survivor))).value_or(Process())};
  }

  static Fd plug_of(const Process& vmm) {
    return Fd(checked(static_cast<int>(syscall(SYS_pidfd_getfd, vmm.handle(), 0, 0)), "borrow a descriptor"));
  }

  PlayedGuest guest_at(const Fd& plug, const std::string& mode) const {
    if (mode != "user") return PlayedGuest({.tap = plug.get()});
    const auto lender = open({.mode = "user"}, "lender");
    return PlayedGuest({.guard_library = lender->acquire()->plug().guard_library, .guard_rules = plug.get()});
  }
};

TEST_F(NetSlots, GuestsWithOneAddressAreToldApartAndCannotMeet) {
  const Service far(internet_, kFarServer, 80);
  const Service model(host_, "127.0.0.1", 8000);
  const auto first = open({.mode = "namespaces", .host_ports = {8000}});
  const auto second = open({.mode = "namespaces"}, "b");
  const std::array slots{outbound_slot(*first), outbound_slot(*first), outbound_slot(*second)};
  const PlayedGuest target(slots[0]->plug());
  const Service listening(target, "0.0.0.0", 80);
  target.run("ip link set lo up");
  EXPECT_TRUE(listening.answers_tcp(target, "198.18.7.7"));
  for (const int other : {1, 2}) {
    const PlayedGuest guest(slots[other]->plug());
    EXPECT_TRUE(far.answers_tcp(guest, kFarServer) && far.answers_tcp(target, kFarServer));
    EXPECT_FALSE(listening.answers_tcp(guest, address_of(*slots[0])));
    EXPECT_FALSE(listening.answers_udp(guest, address_of(*slots[0])));
    EXPECT_EQ(model.answers_tcp(guest, kGatewayAddress), other == 1);  // a port is open to one server's guests
  }
  const Fd call = target.dial(kGatewayAddress, 8000);
  EXPECT_EQ(peer_of(model.accept()), address_of(*slots[0]));
  host_.run("ip route add 198.18.0.0/16 via " + address_of(*slots[0]));
  for (const WorldHost& outside : {host_, internet_}) {
    EXPECT_FALSE(listening.answers_tcp(outside, address_of(*slots[0])));
    EXPECT_FALSE(listening.answers_tcp(outside, "198.18.7.7"));
  }
}

TEST_F(NetSlots, AGuestCannotSendAsAnother) {
  const Service far(internet_, kFarServer, 80);
  const auto network = open({.mode = "namespaces"});
  const auto slot = outbound_slot(*network);
  const PlayedGuest guest(slot->plug());
  const auto heard_from = [&](const std::string& address) {
    guest.run("ip address replace " + address + " dev eth0");
    const Service sender(guest, address, 5000);
    guest.send_datagram(sender.udp, kFarServer, 80);
    return internet_.receives_datagram(far.udp);
  };
  EXPECT_TRUE(heard_from("198.18.200.1"));
  EXPECT_FALSE(heard_from("192.0.2.50"));
  EXPECT_FALSE(heard_from("198.19.9.9"));
  const Fd call = guest.dial(kFarServer, 80);
  EXPECT_EQ(peer_of(far.accept()), kHost);
  for (int last = 2; last <= 7; ++last) EXPECT_TRUE(heard_from("198.18.200." + std::to_string(last)));
  EXPECT_FALSE(heard_from("198.18.200.8")) << "a ninth address";
}

TEST_F(NetSlots, AGuestCannotFillTheHostsTableOfFlows) {
  const Service far(internet_, kFarServer, 80);
  const auto network = open({.mode = "namespaces"});
  const std::array slots{outbound_slot(*network), outbound_slot(*network)};
  const PlayedGuest guest(slots[0]->plug());
  const Fd datagrams = guest.socket(SOCK_DGRAM);
  int port = 1000;
  for (; port < 9000 && far.answers_tcp(guest, kFarServer); port += 256)
    for (int each = 0; each < 256; ++each) guest.send_datagram(datagrams, kFarServer, port + each);
  EXPECT_EQ(port - 1000, 4096);
  EXPECT_TRUE(far.answers_tcp(PlayedGuest(slots[1]->plug()), kFarServer));
}

TEST_F(NetSlots, AnIpv6ResolverIsRelayed) {
  const Fd resolver(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_port = htons(53), .sin6_addr = in6addr_loopback};
  auto* any_address = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(resolver.get(), any_address, size) < 0) GTEST_SKIP() << "this kernel has no IPv6";
  use_resolver("::1");
  const auto network = open({.mode = "namespaces"});
  const auto slot = outbound_slot(*network);
  const PlayedGuest guest(slot->plug());
  const Fd query = guest.socket(SOCK_DGRAM);
  ASSERT_TRUE(guest.send_datagram(query, kResolverAddress, 53) && arrives(resolver));
  recvfrom(resolver.get(), nullptr, 0, 0, any_address, &size);
  sendto(resolver.get(), "!", 1, 0, any_address, size);
  EXPECT_TRUE(guest.receives_datagram(query));
}

TEST_F(NetSlots, TheVmmReachesNothingAndHasNoIpv6) {
  const Service far(internet_, kFarServer, 80);
  const Service model(host_, "127.0.0.1", 8000);
  const auto network = open({.mode = "namespaces", .host_ports = {8000}});
  const auto slot = outbound_slot(*network);
  const WorldHost vmm{slot->plug().network_namespace};
  EXPECT_FALSE(far.answers_tcp(vmm, kFarServer));
  EXPECT_FALSE(far.answers_udp(vmm, kFarServer));
  EXPECT_FALSE(model.answers_tcp(vmm, "198.19.0.1"));
  EXPECT_EQ(vmm.output_of("ip -6 address"), "");
  EXPECT_EQ(host_.output_of("ip -6 address show dev tercet" + std::to_string(slot->number())), "");
  EXPECT_TRUE(far.answers_tcp(PlayedGuest(slot->plug()), kFarServer));
}

TEST_F(NetSlots, AReusedSlotCarriesNothingOver) {
  const Service far(internet_, kFarServer, 80);
  const auto network = open({.mode = "namespaces"});
  auto slot = outbound_slot(*network);
  const int number = slot->number();
  const WorldHost inside{slot->plug().network_namespace};
  const auto traces = [&] {
    return std::array{inside.output_of("ip neighbour show dev guest"),
                      inside.output_of("grep -vx 0 /proc/sys/net/netfilter/nf_conntrack_count || true"),
                      inside.output_of("nft list ruleset | grep elements || true"),
                      host_.output_of("grep -vx 0 /proc/sys/net/netfilter/nf_conntrack_count || true")};
  };
  sockaddr sender{};
  socklen_t size = sizeof sender;
  {
    const PlayedGuest guest(slot->plug());
    guest.send_datagram(guest.socket(SOCK_DGRAM), kFarServer, 80);
    ASSERT_TRUE(arrives(far.udp));
    recvfrom(far.udp.get(), nullptr, 0, 0, &sender, &size);
  }
  sendto(far.udp.get(), "secret", 6, 0, &sender, size);
  ASSERT_TRUE(arrives(Fd(dup(slot->plug().tap))));
  for (const std::string& trace : traces()) EXPECT_NE(trace, "");

  slot.reset();
  slot = network->acquire();
  ASSERT_EQ(slot->number(), number);
  EXPECT_TRUE(eventually([&] { return traces() == std::array<std::string, 4>{}; }));
  sendto(far.udp.get(), "secret", 6, 0, &sender, size);
  EXPECT_FALSE(arrives(Fd(dup(slot->plug().tap))));
  const PlayedGuest next(slot->plug());
  EXPECT_FALSE(far.answers_tcp(next, kFarServer));
  slot->set_outbound(true);
  EXPECT_TRUE(far.answers_tcp(next, kFarServer));
}

TEST_F(NetSlots, ServersTakeDifferentNumbersAtOnceAndLeaveTheHostAsItWas) {
  const std::string before = host_state();
  {
    const std::array networks{open({.mode = "namespaces"}), open({.mode = "namespaces"}, "b")};
    std::vector<std::future<std::unique_ptr<NetworkSlot>>> starts;
    starts.reserve(12);
    for (int each = 0; each < 12; ++each)
      starts.push_back(std::async(std::launch::async, [&, each] { return networks[each % 2]->acquire(); }));
    networks[0]->sweep();
    std::vector<std::unique_ptr<NetworkSlot>> slots;
    std::set<int> numbers;
    for (auto& start : starts) numbers.insert(slots.emplace_back(start.get())->number());
    EXPECT_EQ(numbers.size(), 12);
    EXPECT_EQ(host_.output_of("ip -br link | grep -c ^tercet"), "12\n");
  }
  EXPECT_EQ(host_state(), before);
}

TEST_F(NetSlots, TheHostDoesNotBecomeARouter) {
  const Service far(internet_, kFarServer, 80);
  const WorldHost neighbour = attach("lan", "10.1.1");
  const Service near(neighbour, "10.1.1.2", 80);
  auto first = open({.mode = "namespaces"});
  const auto second = open({.mode = "namespaces"}, "b");
  first.reset();
  const auto slot = outbound_slot(*second);
  const PlayedGuest guest(slot->plug());
  EXPECT_TRUE(far.answers_tcp(guest, kFarServer) && near.answers_tcp(guest, "10.1.1.2"));
  EXPECT_FALSE(far.answers_udp(neighbour, kFarServer));
  EXPECT_FALSE(near.answers_udp(internet_, "10.1.1.2"));
  host_.run("echo 1 > /proc/sys/net/ipv4/ip_forward");  // unless its operator says so
  EXPECT_TRUE(eventually([&] { return far.answers_tcp(neighbour, kFarServer); }));
}

TEST_F(NetSlots, TheRulesFollowTheHost) {
  const Service service(host_, "0.0.0.0", 22);
  const auto network = open({.mode = "namespaces"});
  const auto slot = outbound_slot(*network);
  const PlayedGuest guest(slot->plug());
  const Service resolver(attach("vpn", "10.8.0"), "10.8.0.2", 53);
  use_resolver("10.8.0.2");
  EXPECT_TRUE(eventually([&] { return resolver.answers_tcp(guest, kResolverAddress); }));
  const std::set<std::string> tables = Netfilter().tables();
  host_.run("nft flush ruleset");  // as a reload of Debian's nftables.service does
  EXPECT_TRUE(eventually([&] { return Netfilter().tables() == tables; }));
  EXPECT_FALSE(service.answers_tcp(guest, kHost));
  EXPECT_TRUE(resolver.answers_tcp(guest, kResolverAddress));
}

TEST_F(NetSlots, DockersPolicyIsPassedAndAnOperatorsIsReported) {
  if (!find_program("iptables")) GTEST_SKIP() << "iptables is not installed";
  const Service far(internet_, kFarServer, 80);
  host_.run("echo 1 > /proc/sys/net/ipv4/ip_forward; iptables -P FORWARD DROP");
  const auto reaches_far = [&] {
    const auto network = open({.mode = "namespaces"});
    const auto slot = outbound_slot(*network);
    return std::pair(far.answers_tcp(PlayedGuest(slot->plug()), kFarServer), firewall_warnings({}).size());
  };
  EXPECT_EQ(reaches_far(), std::pair(false, 1UL));
  host_.run("iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER");
  const std::string before = host_.output_of("iptables -S");
  EXPECT_EQ(reaches_far(), std::pair(true, 0UL));
  EXPECT_EQ(host_.output_of("iptables -S"), before);
  host_.run("iptables -A DOCKER-USER -d 203.0.113.0/24 -j REJECT");
  EXPECT_FALSE(reaches_far().first);
}

TEST_F(NetSlots, WhileItsServerIsDeadAGuestKeepsItsAddressRulesAndLosesItsDomains) {
  const Service far(internet_, "0.0.0.0", 80);
  const OutboundRules rules{{"a.test", "203.0.113.77"}, {kAllTraffic}};
  for (const std::string mode : {"namespaces", "user"}) {
    SCOPED_TRACE(mode);
    auto [survivor, vmm] = kill_a_server({.mode = mode}, rules);
    const Fd plug = plug_of(vmm);
    const PlayedGuest guest = guest_at(plug, mode);
    std::optional<Service> newcomer;  // on the port that the dead server's gate had
    if (mode == "user") {
      const auto file = value_from<GuardFile>(read_file("/proc/self/fd/" + std::to_string(plug.get())));
      newcomer.emplace(host_, "0.0.0.0", file.tables[file.revision % 2].gate.http);
      ASSERT_NE(newcomer->port, 0);
    }
    EXPECT_TRUE(far.answers_tcp(guest, "203.0.113.77"));
    EXPECT_FALSE(guest.dial(kFarServer, 80) || guest.dial(kResolverAddress, 53));

    const auto network = open({.mode = mode});
    const auto slot = network->adopt(survivor.number, survivor.pid);
    slot->set_rules(rules);
    EXPECT_TRUE(guest.dial(kResolverAddress, 53));
    slot->set_rules({});
    EXPECT_TRUE(far.answers_tcp(guest, kFarServer));
  }
}

TEST_F(NetSlots, AGuestKeepsItsNetworkWhileItsServerIsDeadAndIsAdopted) {
  const Service far(internet_, kFarServer, 80);
  const Service model(host_, "0.0.0.0", 8000);
  const std::string before = host_state();
  for (const std::string mode : {"namespaces", "user"}) {
    SCOPED_TRACE(mode);
    auto [survivor, vmm] = kill_a_server({.mode = mode});
    const Fd plug = plug_of(vmm);
    const PlayedGuest guest = guest_at(plug, mode);
    const Fd flow = guest.dial(kFarServer, 80);
    const Fd flow_end = far.accept();
    EXPECT_FALSE(model.answers_tcp(guest, kGatewayAddress) || model.answers_tcp(guest, kHost));
    open({.mode = mode}, "b")->sweep();  // another server leaves it alone
    EXPECT_TRUE(far.answers_tcp(guest, kFarServer));

    const auto network = open({.mode = mode, .host_ports = {8000}});
    EXPECT_THROW(network->adopt(survivor.number + 7, survivor.pid), Error);
    const auto slot = network->adopt(survivor.number, survivor.pid);
    network->sweep();
    slot->set_outbound(true);
    guest.send(flow.get(), "x", 1, MSG_NOSIGNAL);
    EXPECT_TRUE(arrives(flow_end));
    EXPECT_TRUE(model.answers_tcp(guest, kGatewayAddress));
    slot->set_outbound(false);
    EXPECT_FALSE(far.answers_tcp(guest, kFarServer));
  }
  EXPECT_EQ(host_state(), before);
  EXPECT_TRUE(std::filesystem::is_empty(folder_ / "a"));
}

TEST_F(NetSlots, ASweepRemovesWhatWasNotAdopted) {
  const std::string before = host_state();
  auto [survivor, vmm] = kill_a_server({.mode = "namespaces"});
  const std::string link = "/proc/sys/net/ipv4/conf/tercet" + std::to_string(survivor.number);
  {
    const auto network = open({.mode = "namespaces"});
    EXPECT_TRUE(std::filesystem::exists(link));
    network->sweep();
    EXPECT_FALSE(std::filesystem::exists(link));
  }
  kill_a_server({.mode = "namespaces"});  // this one never comes back
  EXPECT_TRUE(eventually([&] { return host_state().find("conf/tercet") == std::string::npos; }));
  EXPECT_NE(host_state(), before);
  open({.mode = "namespaces"}, "b")->sweep();
  EXPECT_EQ(host_state(), before);
}

}  // namespace
}  // namespace tercet::sandbox
