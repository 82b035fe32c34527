// A sandbox's own outbound rules: what they mean, and that both modes enforce them.

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <future>
#include <map>
#include <random>

#include "common/encoding.h"
#include "common/tests/expect_fault.h"
#include "net/dns_message.h"
#include "net/name_gate.h"
#include "net/netlink.h"
#include "net/requested_name.h"
#include "net/resolver.h"
#include "tests/net_world.h"

namespace tercet::sandbox {
namespace {

using namespace std::string_literals;

constexpr const char* kOtherServer = "203.0.113.77";

OutboundRules only(std::vector<std::string> allowed) { return {std::move(allowed), {kAllTraffic}}; }
std::string http_request_for(const std::string& host) { return "GET / HTTP/1.1\r\nHost: " + host + "\r\n\r\n"; }

std::string tls_hello_for(const std::string& name) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  const std::unique_ptr<SSL, decltype(&SSL_free)> session(SSL_new(context.get()), SSL_free);
  SSL_set_bio(session.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (!name.empty()) SSL_set_tlsext_host_name(session.get(), name.c_str());
  SSL_connect(session.get());
  std::string hello(16384, '\0');
  hello.resize(BIO_read(SSL_get_wbio(session.get()), hello.data(), static_cast<int>(hello.size())));
  return hello;
}

ClientBytes in_pieces(std::string bytes, std::size_t piece) {
  return [rest = std::make_shared<std::string>(std::move(bytes)), piece](std::span<char> into) {
    const std::size_t count = rest->copy(into.data(), std::min(piece, into.size()));
    rest->erase(0, count);
    return count;
  };
}

TEST(OutboundPolicies, AgreeWithReadingTheListsOneByOne) {
  std::mt19937 random(9);  // NOLINT(bugprone-random-generator-seed)
  const auto near_an_end = [&] { return static_cast<Ipv4>(random() % 64) - 32; };
  for (int round = 0; round < 500; ++round) {
    OutboundRules rules;
    std::array<std::vector<std::pair<Ipv4, unsigned>>, 2> lists;
    for (unsigned entries = random() % 8; entries > 0; --entries) {
      const unsigned list = random() % 2;
      const auto& [address, prefix] =
          lists[list].emplace_back(near_an_end(), random() % 9 == 0 ? 0 : 27 + random() % 6);
      (list == 0 ? rules.allow : rules.deny).push_back(dotted(address) + "/" + std::to_string(prefix));
    }
    const OutboundPolicy policy(rules);
    for (Ipv4 address = Ipv4{0} - 40; address != 40; ++address) {
      const auto holds = [&](const auto& entry) {
        return std::uint64_t{entry.first ^ address} >> (32 - entry.second) == 0;
      };
      ASSERT_EQ(policy.refuses(address), std::ranges::none_of(lists[0], holds) && std::ranges::any_of(lists[1], holds));
    }
  }
}

TEST(OutboundPolicies, MatchDomainsByWholeLabelsInAnyCase) {
  const OutboundPolicy policy(only({" Example.TEST. ", "*.wild.test", "2001:db8::/32"}));
  for (const char* name : {"example.test", "EXAMPLE.test.", "a.wild.test", "a.b.wild.test", "_x._tcp.wild.test"})
    EXPECT_TRUE(policy.allows_name(name)) << name;
  for (const char* name : {"", ".", "a.example.test", "example.test.evil", "wild.test", ".wild.test", "notwild.test",
                           "evil\\.wild.test", "evil/.wild.test", "a..wild.test", "example.test.."})
    EXPECT_FALSE(policy.allows_name(name)) << name;
  EXPECT_TRUE(OutboundPolicy(only({"*"})).allows_name("anything"));
  EXPECT_FALSE(OutboundPolicy(only({"*"})).allows_name("192.0.2.9"));
}

TEST(OutboundPolicies, NameWhatCannotBeMeant) {
  for (const std::string& entry :
       {""s, "https://a.test"s, "a.test:443"s, "a.test/x"s, "a.*.test"s, "*a.test"s, "é.test"s, "10.0.0.256"s,
        "10.0.0"s, "10.0.0.0/33"s, "10.0.0.0/"s, "0.0.0.0"s, "1.2.3.4\0x"s})
    expect_fault(Fault::invalid, "allowOut has \"", [&] { OutboundPolicy{only({entry})}; });
  expect_fault(Fault::invalid, "Domains can only be allowed", [] { OutboundPolicy({.deny = {"a.test"}}); });
  expect_fault(Fault::invalid, "must have 0.0.0.0/0", [] { OutboundPolicy({{"a.test"}, {"10.0.0.0/8"}}); });
  expect_fault(Fault::invalid, "at most 1024", [] { OutboundPolicy{only(std::vector(1025, "a.test"s))}; });
}

TEST(RequestedNames, AreReadFromPiecesAndOnlyIfTheyAreClear) {
  const std::string hello = tls_hello_for("a.test");
  std::string in_records;
  for (std::size_t at = 5; at < hello.size(); at += 8) {
    const std::string part = hello.substr(at, 8);
    in_records += hello.substr(0, 3) + '\0' + static_cast<char>(part.size()) + part;
  }
  for (const std::size_t piece : {1, 7, 4096}) {
    EXPECT_EQ(name_in_tls_hello(in_pieces(hello, piece)), "a.test");
    EXPECT_EQ(name_in_tls_hello(in_pieces(in_records, piece)), "a.test");
    EXPECT_EQ(name_in_http_request(in_pieces(http_request_for("a.test:80"), piece)), "a.test");
  }
  for (const std::string& other : {tls_hello_for(""), hello.substr(0, 60), http_request_for("a.test")})
    EXPECT_EQ(name_in_tls_hello(in_pieces(other, 99)), "");
  for (const std::string& other :
       {hello, "GET / HTTP/1.0\r\n\r\n"s, http_request_for("a.test\r\nhost: b.test"),
        http_request_for("a.test:@b.test"), "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n"s,
        "CONNECT b.test:22 HTTP/1.1\r\nHost: a.test\r\n\r\n"s})
    EXPECT_EQ(name_in_http_request(in_pieces(other, 99)), "");
}

TEST(DnsMessages, GarbledOnesNeverPutOtherBytesInAnAllowedQuery) {
  std::mt19937 random(4);  // NOLINT(bugprone-random-generator-seed)
  const OutboundPolicy policy(only({"a.test"}));
  const std::string query = DnsQuestion{7, "a.test"}.query();
  int allowed = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string message = query;
    message[random() % message.size()] = static_cast<char>(random());
    if (round % 8 == 0) message.resize(random() % 40);
    addresses_in_answer(message);
    const auto question = DnsQuestion::from(message);
    if (!question || !policy.allows_name(question->name)) continue;
    ++allowed;
    ASSERT_TRUE(equal_in_any_case(DnsQuestion{7, question->name}.query(), query));
  }
  EXPECT_GT(allowed, 1000);
}

// Answers through a CNAME, over UDP and TCP, and notes what it is asked. The answer for long.test needs TCP.
class NameServer {
 public:
  explicit NameServer(const WorldHost& machine) : service_(machine, kFarServer, kDnsPort) {}

  void point(const std::string& name, const std::vector<std::string>& addresses) {
    const std::scoped_lock lock(mutex_);
    addresses_[name] = addresses;
  }
  bool was_asked(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    return asked_.contains(name);
  }

 private:
  std::string answer(std::string_view query, bool over_tcp) {
    const DnsQuestion question = DnsQuestion::from(query).value_or(DnsQuestion());
    const std::scoped_lock lock(mutex_);
    asked_.insert(question.name);
    std::string reply = question.no_such_name();
    reply[3] = '\x80';
    if (question.name == "long.test" && !over_tcp) return reply.replace(2, 1, "\x83");
    reply += "\xc0\x0c\0\5\0\1\0\0\0\0\0\5\3cdn\0"s;
    for (const std::string& address : addresses_[question.name])
      reply.append("\3cdn\0\0\1\0\1\0\0\0\0\0\4"s).append(bytes_of(htonl(parse_ipv4(address).value_or(0))));
    reply[7] = static_cast<char>(1 + addresses_[question.name].size());
    return reply;
  }

  void serve(const std::stop_token& stop) {
    std::array<char, 512> query{};
    while (!stop.stop_requested()) {
      std::array<pollfd, 2> waits{{{service_.udp.get(), POLLIN, 0}, {service_.tcp.get(), POLLIN, 0}}};
      poll(waits.data(), waits.size(), 20);
      sockaddr asker{};
      socklen_t size = sizeof asker;
      if (const ssize_t count = recvfrom(service_.udp.get(), query.data(), query.size(), 0, &asker, &size); count > 0) {
        const std::string reply = answer(std::string_view(query.data(), count), false);
        sendto(service_.udp.get(), reply.data(), reply.size(), 0, &asker, size);
      }
      if (waits[1].revents == 0) continue;
      const Fd client = service_.accept();
      const ssize_t count = read(client.get(), query.data(), query.size());
      if (count <= 2) continue;
      const std::string reply = answer(std::string_view(query.data(), count).substr(2), true);
      send_all(client.get(), "\0"s + static_cast<char>(reply.size()) + reply, kNoDeadline);
    }
  }

  Service service_;
  std::mutex mutex_;
  std::map<std::string, std::vector<std::string>> addresses_;
  std::set<std::string> asked_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to give a fixture a parameter
class NetRules : public NetworkWorld, public testing::WithParamInterface<const char*> {
 protected:
  struct Flow {
    Fd near;
    Fd far;
  };

  void start(const OutboundRules& rules, NetworkOptions options = {}) {
    names_ = std::make_unique<NameServer>(internet_);
    for (const char* name : {"a.test", "b.test", "long.test"}) names_->point(name, {kFarServer});
    options.mode = GetParam();
    network_ = open(options);
    slot_ = network_->acquire();
    slot_->set_rules(rules);
    guest_ = std::make_unique<PlayedGuest>(slot_->plug());
  }

  // Empty at a reset. Nothing here is dropped without an answer, so the limit only keeps a failure from hanging.
  std::string guest_reads(const Fd& socket) const {
    std::string bytes(65536, '\0');
    wait_for(socket.get(), POLLIN, Clock::now() + std::chrono::seconds(20));
    bytes.resize(std::max<ssize_t>(guest_->recv(socket.get(), bytes.data(), bytes.size(), 0), 0));
    return bytes;
  }

  // Its far end is set if the service got the opening as it was sent.
  Flow call(const Service& service, const std::string& address, const std::string& opening) const {
    Flow flow{guest_->dial(address, service.port)};
    if (!flow.near) return flow;
    guest_->send(flow.near.get(), opening.data(), opening.size(), MSG_NOSIGNAL);
    std::array<pollfd, 2> waits{{{service.tcp.get(), POLLIN, 0}, {flow.near.get(), POLLIN, 0}}};
    poll(waits.data(), waits.size(), 20000);
    if (waits[0].revents == 0) return flow;
    flow.far = service.accept();
    std::string heard(opening.size(), '\0');
    receive_all(flow.far.get(), heard, Clock::now() + std::chrono::seconds(20));
    EXPECT_EQ(heard, opening);
    return flow;
  }

  bool works(const Flow& flow) const {
    if (!flow.far) return false;
    char byte = 0;
    guest_->send(flow.near.get(), "?", 1, MSG_NOSIGNAL);
    send(flow.far.get(), "!", 1, MSG_NOSIGNAL);
    const bool back = guest_reads(flow.near) == "!";
    const bool out = (back ? arrives(flow.far) : true) && recv(flow.far.get(), &byte, 1, MSG_DONTWAIT) == 1;
    EXPECT_EQ(out, back) << "bytes passed in one direction alone";
    return out && back;
  }

  // The addresses in the answer, or nothing if there was none.
  std::optional<std::size_t> looks_up(const std::string& name, bool over_tcp = false) const {
    const std::string query = DnsQuestion{5, name}.query();
    std::string answer(512, '\0');
    if (over_tcp) {
      const Fd socket = guest_->dial(kResolverAddress, kDnsPort);
      if (!socket) return std::nullopt;
      const std::string framed = "\0"s + static_cast<char>(query.size()) + query;
      guest_->send(socket.get(), framed.data(), framed.size(), MSG_NOSIGNAL);
      answer = guest_reads(socket).substr(2);
    } else {
      const Fd socket = guest_->socket(SOCK_DGRAM);
      sockaddr_in from{};
      socklen_t size = sizeof from;
      const int on = 1;
      setsockopt(socket.get(), SOL_IP, IP_RECVERR, &on, sizeof on);  // so that a refusal ends the wait
      if (!guest_->send_datagram(socket, kResolverAddress, kDnsPort, query)) return std::nullopt;
      wait_for(socket.get(), POLLIN, Clock::now() + std::chrono::seconds(20));
      const ssize_t count =
          guest_->recvfrom(socket.get(), answer.data(), answer.size(), 0, reinterpret_cast<sockaddr*>(&from), &size);
      if (count < 0) return std::nullopt;
      EXPECT_EQ(ntohs(from.sin_port), kDnsPort);
      answer.resize(count);
    }
    EXPECT_TRUE((DnsQuestion{5, name}.is_answered_by(answer)));
    return addresses_in_answer(answer).size();
  }

  std::unique_ptr<NameServer> names_;
  std::unique_ptr<Network> network_;
  std::unique_ptr<NetworkSlot> slot_;
  std::unique_ptr<PlayedGuest> guest_;
};

TEST_P(NetRules, WhatIsAllowedWinsAndWhatIsNotNamedIsAllowed) {
  const Service far(internet_, kFarServer, 22);
  const Service other(internet_, kOtherServer, 22);
  start({});
  OutboundRules longest;
  for (Ipv4 index = 1; index < kMostOutboundRules; ++index) {
    longest.allow.push_back(dotted(ipv4(10, 0, 0, 0) + 2 * index));
    longest.deny.push_back(dotted(ipv4(11, 0, 0, 0) + 2 * index));
  }
  longest.allow.emplace_back(kOtherServer);
  longest.deny.emplace_back("10.0.0.0/8");
  longest.deny.front() = "203.0.113.0/24";
  const std::vector<std::tuple<OutboundRules, bool, bool>> cases{{{.deny = {kFarServer}}, false, true},
                                                                 {{.allow = {kFarServer}}, true, true},
                                                                 {only({"203.0.113.0/28"}), true, false},
                                                                 {{{"203.0.113.0/24"}, {kFarServer}}, true, true},
                                                                 {longest, false, true},
                                                                 {only({}), false, false},
                                                                 {{}, true, true}};
  for (const auto& [rules, reaches_far, reaches_other] : cases) {
    SCOPED_TRACE(testing::PrintToString(rules.deny).substr(0, 80));
    slot_->set_rules(rules);
    EXPECT_EQ(far.answers_tcp(*guest_, kFarServer), reaches_far);
    EXPECT_EQ(far.answers_udp(*guest_, kFarServer), reaches_far);
    EXPECT_EQ(other.answers_tcp(*guest_, kOtherServer), reaches_other);
  }
}

TEST_P(NetRules, OnlyAllowedNamesAreLookedUpUnlessTheResolverIsAllowed) {
  start(only({"a.test"}));
  for (const bool over_tcp : {false, true}) {
    EXPECT_EQ(looks_up("a.test", over_tcp), 1);
    EXPECT_EQ(looks_up("b.test", over_tcp), 0);
    EXPECT_EQ(looks_up("secret.a.test", over_tcp), 0);
  }
  slot_->set_rules(only({kOtherServer}));
  EXPECT_EQ(looks_up("b.test"), std::nullopt);
  EXPECT_EQ(looks_up("b.test", true), std::nullopt);
  EXPECT_FALSE(names_->was_asked("b.test") || names_->was_asked("secret.a.test"));
  for (const OutboundRules& rules :
       {only({"8.8.8.8"}), only({kResolverAddress, "a.test"}), OutboundRules{.deny = {"198.18.0.0/15", kFarServer}}}) {
    slot_->set_rules(rules);
    EXPECT_EQ(looks_up("b.test"), 1);
  }
}

TEST_P(NetRules, AConnectionIsJudgedByItsNameAndGoesWhereThatNameLeadsNow) {
  const Service http(internet_, kFarServer, 80);
  const Service tls(internet_, kFarServer, 443);
  const Service ssh(internet_, kFarServer, 22);
  const Service other(internet_, kOtherServer, 80);
  start(only({"a.test", "long.test"}));
  EXPECT_TRUE(works(call(http, kFarServer, http_request_for("a.test"))));  // though the guest has looked nothing up
  EXPECT_TRUE(works(call(tls, kFarServer, tls_hello_for("a.test"))));
  EXPECT_TRUE(works(call(tls, kFarServer, tls_hello_for("long.test"))));
  EXPECT_FALSE(works(call(http, kFarServer, http_request_for("b.test"))));  // though it shares the address
  EXPECT_FALSE(works(call(tls, kFarServer, tls_hello_for("b.test"))));
  EXPECT_FALSE(works(call(tls, kFarServer, tls_hello_for(""))));
  EXPECT_FALSE(ssh.answers_tcp(*guest_, kFarServer) || tls.answers_udp(*guest_, kFarServer));
  EXPECT_FALSE(names_->was_asked("b.test"));

  EXPECT_TRUE(works(call(http, kOtherServer, http_request_for("a.test"))));
  names_->point("a.test", {"203.0.113.200", kOtherServer});  // nothing listens at the first
  EXPECT_TRUE(works(call(other, kFarServer, http_request_for("a.test"))));
}

TEST_P(NetRules, NoRuleOpensWhatIsAlwaysRefused) {
  internet_.run("ip address add 169.254.169.254 dev lo");
  start(only({"a.test"}), {.host_ports = {80}});
  const Service metadata(internet_, "169.254.169.254", 80);
  const Service host(host_, "0.0.0.0", 80);
  const Service container(start_container(), "0.0.0.0", 80);
  for (const auto& [service, address] : {std::pair(&metadata, "169.254.169.254"),
                                         {&host, kHost},
                                         {&host, "127.0.0.1"},
                                         {&host, "198.19.0.1"},
                                         {&container, "172.17.0.2"}}) {
    SCOPED_TRACE(address);
    names_->point("a.test", {address});
    slot_->set_rules(only({"a.test"}));
    EXPECT_FALSE(works(call(*service, kOtherServer, http_request_for("a.test"))));
    if (address == "127.0.0.1"s) continue;  // what libslirp makes of the gateway
    EXPECT_TRUE(address == "198.19.0.1"s || service->answers_tcp(host_, address));
    slot_->set_rules(only({address}));
    EXPECT_FALSE(service->answers_tcp(*guest_, address));
  }
  EXPECT_TRUE(host.answers_tcp(*guest_, kGatewayAddress));
}

TEST_P(NetRules, TheOperatorsSwitchWins) {
  const Service http(internet_, kFarServer, 80);
  start(only({"a.test", kFarServer}), {.outbound = false});
  EXPECT_FALSE(guest_->dial(kFarServer, 80) || guest_->dial(kOtherServer, 80) || looks_up("a.test"));
}

TEST_P(NetRules, AChangeEndsJustTheFlowsThatItNoLongerAllows) {
  const Service http(internet_, kFarServer, 80);
  const Service ssh(internet_, "0.0.0.0", 22);
  start(only({"a.test", "b.test", kOtherServer, "203.0.113.78"}));
  const std::array flows{call(http, kFarServer, http_request_for("a.test")),
                         call(http, kFarServer, http_request_for("b.test")), call(ssh, kOtherServer, "x"),
                         call(ssh, "203.0.113.78", "x")};
  for (const Flow& flow : flows) ASSERT_TRUE(works(flow));
  slot_->set_rules(only({"a.test", kOtherServer}));
  for (std::size_t index = 0; index < flows.size(); ++index) EXPECT_EQ(works(flows[index]), index % 2 == 0) << index;
  slot_->set_rules({});
  EXPECT_TRUE(works(flows[0]) && works(flows[2]));
  slot_->set_rules({.deny = {kFarServer}});
  EXPECT_FALSE(works(flows[0]));
  EXPECT_TRUE(works(flows[2]));
}

TEST_P(NetRules, ALongAnswerArrivesWholeAfterTheGuestHasFinishedSending) {
  const Service http(internet_, kFarServer, 80);
  start(only({"a.test"}));
  Flow flow = call(http, kFarServer, http_request_for("a.test"));
  shutdown(flow.near.get(), SHUT_WR);
  char byte = 0;
  ASSERT_EQ(read(flow.far.get(), &byte, 1), 0);
  const std::string sent = random_bytes(3 << 20);
  auto sending = std::async(std::launch::async, [&] {
    send_all(flow.far.get(), sent, Clock::now() + std::chrono::seconds(60));
    flow.far.reset();
  });
  std::string received;
  for (std::string piece; !(piece = guest_reads(flow.near)).empty();) received += piece;
  sending.get();
  EXPECT_TRUE(received == sent);
}

TEST_P(NetRules, IdleConnectionsAreLimitedAndGoWithTheSlot) {
  const Service http(internet_, kFarServer, 80);
  start(only({"a.test"}));
  std::vector<Fd> idle;
  while (idle.size() < NameGate::kMostVisits) ASSERT_TRUE(idle.emplace_back(guest_->dial(kFarServer, 80)));
  EXPECT_FALSE(works(call(http, kFarServer, http_request_for("a.test"))));
  idle.resize(10);
  EXPECT_TRUE(eventually([&] { return works(call(http, kFarServer, http_request_for("a.test"))); }));

  guest_.reset();
  slot_.reset();
  slot_ = network_->acquire();
  guest_ = std::make_unique<PlayedGuest>(slot_->plug());
  EXPECT_FALSE(guest_->dial(kFarServer, 80));
  slot_->set_outbound(true);
  EXPECT_TRUE(http.answers_tcp(*guest_, kFarServer));
  slot_->set_rules(only({"b.test"}));
  EXPECT_TRUE(works(call(http, kFarServer, http_request_for("b.test"))));
}

INSTANTIATE_TEST_SUITE_P(Modes, NetRules, testing::Values("namespaces", "user"),
                         [](const auto& mode) { return std::string(mode.param); });

}  // namespace
}  // namespace tercet::sandbox
