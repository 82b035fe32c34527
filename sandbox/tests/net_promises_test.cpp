// What holds for a guest in both modes. Each refusal has a control, which shows that the stand-in does answer.

#include <netinet/in.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "common/error.h"
#include "net/resolver.h"
#include "tests/net_world.h"

namespace tercet::sandbox {
namespace {

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to give a fixture a parameter
class NetPromises : public NetworkWorld, public testing::WithParamInterface<const char*> {
 protected:
  void start(NetworkOptions options = {}) {
    guest_.reset();
    slot_.reset();
    network_.reset();
    options.mode = GetParam();
    network_ = open(options);
    slot_ = network_->acquire();
    slot_->set_outbound(true);
    guest_ = std::make_unique<PlayedGuest>(slot_->plug());
  }

  bool reaches(const Service& service, const std::string& address) const {
    const bool tcp = service.answers_tcp(*guest_, address);
    EXPECT_EQ(service.answers_udp(*guest_, address), tcp) << "TCP and UDP differ for " << address;
    return tcp;
  }

  std::unique_ptr<Network> network_;
  std::unique_ptr<NetworkSlot> slot_;
  std::unique_ptr<PlayedGuest> guest_;
};

TEST_P(NetPromises, OutboundStartsOffAndFollowsTheSwitch) {
  const Service far(internet_, kFarServer, 80);
  start();
  EXPECT_EQ(network_->mode(), GetParam());
  auto other = network_->acquire();
  EXPECT_NE(other->number(), slot_->number());
  EXPECT_FALSE(far.answers_tcp(PlayedGuest(other->plug()), kFarServer));
  other.reset();
  for (const bool allowed : {true, false, false, true, true}) {
    slot_->set_outbound(allowed);
    EXPECT_EQ(reaches(far, kFarServer), allowed);
  }
  start({.outbound = false});
  EXPECT_FALSE(reaches(far, kFarServer));
}

TEST_P(NetPromises, SwitchingOffEndsOutboundFlowsAlone) {
  const Service far(internet_, kFarServer, 80);
  const Service model(host_, "127.0.0.1", 8000);
  start({.host_ports = {8000}});
  const Fd outbound = guest_->dial(kFarServer, 80);
  const Fd outbound_end = far.accept();
  const Fd kept = guest_->dial(kGatewayAddress, 8000);
  const Fd kept_end = model.accept();
  ASSERT_TRUE(outbound_end && kept_end);
  slot_->set_outbound(false);
  slot_->set_outbound(true);

  char byte = 0;
  guest_->send(outbound.get(), "x", 1, MSG_NOSIGNAL);
  EXPECT_FALSE(arrives(outbound_end));
  send(outbound_end.get(), "x", 1, MSG_NOSIGNAL);
  arrives(outbound);
  EXPECT_EQ(guest_->recv(outbound.get(), &byte, 1, 0), -1);
  EXPECT_EQ(errno, ECONNRESET);
  guest_->send(kept.get(), "x", 1, MSG_NOSIGNAL);
  EXPECT_TRUE(arrives(kept_end) && read(kept_end.get(), &byte, 1) == 1);
}

TEST_P(NetPromises, TheHostIsClosedOnEveryAddress) {
  const Service service(host_, "0.0.0.0", 22);
  start({.host_ports = {8000}});
  host_.run("ip address add 10.9.9.9/32 dev lo; ip address add 192.0.2.77/24 dev uplink");
  for (const char* address : {kHost, "10.9.9.9", "192.0.2.77"}) {
    EXPECT_TRUE(service.answers_tcp(internet_, address)) << address;
    EXPECT_FALSE(reaches(service, address)) << address;
  }
  for (const char* address : {kGatewayAddress, kResolverAddress, "198.19.0.1", "127.0.0.1", "127.0.0.2", "0.0.0.0"})
    EXPECT_FALSE(service.answers_tcp(*guest_, address)) << address;
  const Fd datagrams = guest_->socket(SOCK_DGRAM);
  const int on = 1;
  setsockopt(datagrams.get(), SOL_SOCKET, SO_BROADCAST, &on, sizeof on);
  for (const char* address : {kGatewayAddress, "198.19.0.1", "192.0.2.255", "255.255.255.255", "224.0.0.1"})
    guest_->send_datagram(datagrams, address, 22);
  EXPECT_FALSE(arrives(service.udp));
}

TEST_P(NetPromises, NamedPortsAreOpenAtTheGatewayAloneEvenWithOutboundOff) {
  const Service loopback(host_, "127.0.0.1", 8000);
  const Service everywhere(host_, "0.0.0.0", 8001);
  const Service unnamed(host_, "127.0.0.1", 8002);
  for (const bool outbound : {true, false}) {
    start({.outbound = outbound, .host_ports = {8000, 8001, 8000}});
    EXPECT_TRUE(loopback.answers_tcp(*guest_, kGatewayAddress));
    EXPECT_TRUE(everywhere.answers_tcp(*guest_, kGatewayAddress));
    EXPECT_FALSE(everywhere.answers_tcp(*guest_, kHost));
    EXPECT_FALSE(loopback.answers_udp(*guest_, kGatewayAddress));
    EXPECT_FALSE(unnamed.answers_tcp(*guest_, kGatewayAddress));
    EXPECT_FALSE(loopback.answers_tcp(internet_, "198.19.0.1"));
  }
  EXPECT_TRUE(unnamed.answers_tcp(host_, "127.0.0.1"));
}

TEST_P(NetPromises, TheHostsContainersAreClosed) {
  const Service far(internet_, kFarServer, 80);
  start();
  const Service inside(start_container(), "0.0.0.0", 80);
  EXPECT_TRUE(eventually([&] { return internet_.dial(kHost, 8080) && inside.accept(); }));
  for (const char* address : {kHost, "172.17.0.1", kGatewayAddress})
    EXPECT_FALSE(guest_->dial(address, 8080)) << address;
  EXPECT_FALSE(reaches(inside, "172.17.0.2"));
  EXPECT_TRUE(reaches(far, kFarServer));
}

TEST_P(NetPromises, AnUplinkMayBeABridge) {
  host_.run(R"(ip address flush dev uplink; ip link add br0 up type bridge; ip link set uplink master br0
               ip address add 192.0.2.1/24 dev br0; ip route add default via 192.0.2.2)");
  const Service far(internet_, kFarServer, 80);
  const Service neighbour(internet_, "192.0.2.2", 80);
  start();
  EXPECT_TRUE(reaches(far, kFarServer));
  EXPECT_TRUE(reaches(neighbour, "192.0.2.2"));
}

TEST_P(NetPromises, MetadataAddressesAreClosed) {
  start();
  for (const std::string address :
       {"169.254.169.254", "169.254.0.1", "100.100.100.200", "168.63.129.16", "192.0.0.192"}) {
    internet_.run("ip address add " + address + " dev lo");
    const Service stand_in(internet_, address, 80);
    EXPECT_TRUE(stand_in.answers_tcp(host_, address)) << address;
    EXPECT_FALSE(reaches(stand_in, address)) << address;
  }
}

TEST_P(NetPromises, TheResolverAnswersWhereverItIsOnItsOwnPortAlone) {
  internet_.run("ip address add 169.254.169.254 dev lo");
  for (const auto& [machine, address] : {std::pair(internet_, kFarServer), std::pair(internet_, "169.254.169.254"),
                                         std::pair(host_, "127.0.0.53"), std::pair(host_, kHost)}) {
    SCOPED_TRACE(address);
    const Service resolver(machine, address, 53);
    const Service beside(machine, address, 80);
    if (std::string_view(address) == "127.0.0.53")  // as systemd-resolved does
      for (const Fd* each : {&resolver.tcp, &resolver.udp})
        setsockopt(each->get(), SOL_SOCKET, SO_BINDTODEVICE, "lo", 2);
    use_resolver(address);
    start();
    EXPECT_TRUE(reaches(resolver, kResolverAddress));
    EXPECT_FALSE(reaches(beside, kResolverAddress));
    EXPECT_EQ(beside.answers_tcp(*guest_, address), std::string_view(address) == kFarServer);
    slot_->set_outbound(false);
    EXPECT_FALSE(reaches(resolver, kResolverAddress));
  }
}

TEST_P(NetPromises, PingFollowsTheSameRules) {
  start();
  guest_->run("echo 0 0 > /proc/sys/net/ipv4/ping_group_range");
  const auto answers = [&](const std::string& address) {
    const Fd ping = guest_->socket(SOCK_DGRAM, IPPROTO_ICMP);
    const sockaddr_in to{.sin_family = AF_INET, .sin_addr = {htonl(parse_ipv4(address).value_or(0))}};
    std::array<char, 8> echo{8};
    guest_->sendto(ping.get(), echo.data(), echo.size(), 0, reinterpret_cast<const sockaddr*>(&to), sizeof to);
    return arrives(ping) && guest_->recv(ping.get(), echo.data(), echo.size(), 0) > 0;
  };
  EXPECT_TRUE(answers(kFarServer));
  EXPECT_FALSE(answers(kHost));
  slot_->set_outbound(false);
  EXPECT_FALSE(answers(kFarServer));
}

TEST_P(NetPromises, OnlyThePeerMayAnswerADatagram) {
  const Service far(internet_, kFarServer, 80);
  const Service stranger(internet_, "203.0.113.66", 80);
  start();
  const Fd near = guest_->socket(SOCK_DGRAM);
  ASSERT_TRUE(guest_->send_datagram(near, kFarServer, 80) && arrives(far.udp));
  sockaddr sender{};
  socklen_t size = sizeof sender;
  recvfrom(far.udp.get(), nullptr, 0, 0, &sender, &size);
  sendto(stranger.udp.get(), "!", 1, 0, &sender, size);
  EXPECT_FALSE(guest_->receives_datagram(near));
  sendto(far.udp.get(), "!", 1, 0, &sender, size);
  EXPECT_TRUE(guest_->receives_datagram(near));
  slot_->set_outbound(false);
  sendto(far.udp.get(), "!", 1, 0, &sender, size);
  EXPECT_FALSE(guest_->receives_datagram(near));
}

INSTANTIATE_TEST_SUITE_P(Modes, NetPromises, testing::Values("namespaces", "user"),
                         [](const auto& mode) { return std::string(mode.param); });

using NetUserMode = NetworkWorld;

TEST_F(NetUserMode, TheGuardLeavesUnixSocketsAloneAndRefusesIpv6) {
  const auto network = open({.mode = "user"});
  const auto slot = network->acquire();
  slot->set_outbound(true);
  const PlayedGuest guest(slot->plug());
  const Service far(internet_, kFarServer, 80);
  ASSERT_TRUE(far.answers_tcp(guest, kFarServer));  // the numbers of its sockets are used again below
  slot->set_outbound(false);

  const sockaddr_un path{AF_UNIX, "\0stand-in"};
  const Fd client(socket(AF_UNIX, SOCK_DGRAM, 0));
  const Fd server(socket(AF_UNIX, SOCK_DGRAM, 0));
  ASSERT_EQ(bind(server.get(), reinterpret_cast<const sockaddr*>(&path), sizeof path), 0);
  EXPECT_EQ(guest.connect(client.get(), reinterpret_cast<const sockaddr*>(&path), sizeof path), 0);
  EXPECT_EQ(guest.send(client.get(), "x", 1, 0), 1);
  EXPECT_TRUE(guest.receives_datagram(server));

  slot->set_outbound(true);
  const Fd six(socket(AF_INET6, SOCK_DGRAM, 0));
  const sockaddr_in6 loopback{.sin6_family = AF_INET6, .sin6_port = htons(80), .sin6_addr = in6addr_loopback};
  EXPECT_EQ(guest.connect(six.get(), reinterpret_cast<const sockaddr*>(&loopback), sizeof loopback), -1);
}

TEST_F(NetUserMode, TheGuardRefusesEverythingWithoutItsRules) {
  const auto network = open({.mode = "user"});
  const auto slot = network->acquire();
  slot->set_outbound(true);
  const Service far(internet_, kFarServer, 80);
  EXPECT_FALSE(far.answers_tcp(PlayedGuest({.guard_library = slot->plug().guard_library}), kFarServer));
  EXPECT_TRUE(far.answers_tcp(PlayedGuest(slot->plug()), kFarServer));
}

TEST_F(NetUserMode, TheFirstReleasesRulesAreAdoptedAndCloseAtWhatTheyCannotHold) {
  const auto network = open({.mode = "user"});
  const std::filesystem::path file = folder_ / "a" / "7.rules";
  constexpr std::size_t kFirstReleasesSize = 16 + 8192;
  replace_file(file, std::string("\1\0\0\0\3\0\0\0\3", 9).append(kFirstReleasesSize - 9, '\0'));
  const auto slot = network->adopt(7, 0);
  const auto period = [&] { return read_file(file).at(4); };
  EXPECT_FALSE(slot->takes_any_rules());
  slot->set_outbound(true);
  EXPECT_EQ(period(), 3);
  slot->set_rules({.deny = {kFarServer}});
  EXPECT_EQ(period(), 0);
  EXPECT_EQ(std::filesystem::file_size(file), kFirstReleasesSize);
}

TEST_F(NetUserMode, AutoFallsBackWhereNoTapCanBeMade) {
  EXPECT_EQ(open({})->mode(), "namespaces");
  host_.run("mount -t tmpfs none /dev/net");  // in the test's own mount namespace
  EXPECT_EQ(open({})->mode(), "user");
  EXPECT_THROW(open({.mode = "namespaces"}), Error);
  host_.run("umount /dev/net");
  EXPECT_EQ(host_.output_of("nft list tables"), "");
  EXPECT_THROW(open({.mode = "bridge"}), Error);
  EXPECT_THROW(open({.host_ports = {0}}), Error);
}

TEST(NetResolver, ReadsResolvConfAsPeopleSaveIt) {
  EXPECT_EQ(choose_resolver("search a\n# nameserver 10.0.0.9\nnameserver 10.0.0.1\nnameserver 10.0.0.2\n"), "10.0.0.1");
  EXPECT_EQ(choose_resolver("\xEF\xBB\xBFnameserver\t10.0.0.1 # ours\r\n\r\n"), "10.0.0.1");
  EXPECT_EQ(choose_resolver("nameserver ::1\nnameserver 10.0.0.1; x"), "10.0.0.1");
  EXPECT_EQ(choose_resolver("nameserver nonsense\nnameserver fe80::1%eth0\n"), "fe80::1%eth0");
  EXPECT_EQ(choose_resolver(""), "127.0.0.1");
}

}  // namespace
}  // namespace tercet::sandbox
