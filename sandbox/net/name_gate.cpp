#include "net/name_gate.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <cerrno>

#include "common/error.h"
#include "net/beyond_host.h"
#include "net/requested_name.h"
#include "net/resolver.h"
#include "net/rulesets.h"
#include "net/slot_namespace.h"
#include "net/socket_relay.h"

namespace tercet::sandbox {
namespace {

// Each visit costs the server a thread. Past this many in all, only gates that have few get more.
constexpr std::size_t kCrowdOfVisits = 4096;
constexpr std::size_t kVisitsInACrowd = 8;
constexpr std::size_t kMostOpeningBytes = std::size_t{128} << 10;
constexpr std::size_t kMostDialledAddresses = 8;
constexpr int kLookupAttempts = 3;
constexpr std::chrono::seconds kLookupAttemptLimit{3};
constexpr std::chrono::seconds kDialLimit{10};
constexpr std::chrono::seconds kOpeningLimit{60};

std::atomic<std::size_t> visits_of_all_gates = 0;

sockaddr_in gate_endpoint(Ipv4 address, std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(address)}};
}

void set_gate_option(const Fd& socket, int level, int name, int value) {
  checked(setsockopt(socket.get(), level, name, &value, sizeof value), "set up a socket for domain rules");
}

// False at the deadline.
bool await_unless_stopped(const Fd& socket, short events, const StopSignal& stop, Deadline deadline) {
  std::array<pollfd, 2> waits{{{socket.get(), events, 0}, {stop.fd(), POLLIN, 0}}};
  while (waits[0].revents == 0) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return false;
    poll(waits.data(), waits.size(), static_cast<int>(left));
    if (waits[1].revents != 0) throw Error(Fault::unavailable, "the sandbox's network is closing");
  }
  return true;
}

std::string with_dns_length(const std::string& message) {
  return std::string(bytes_of(htons(static_cast<std::uint16_t>(message.size())))) + message;
}

// A whole DNS message fits in a socket's buffer, so a peer that lets it fill has stopped reading.
void send_dns_message(const Fd& to, const std::string& bytes) {
  if (send(to.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) throw_errno("send a DNS message");
}

}  // namespace

NameGate::NameGate(int slot_namespace, OutboundPolicy policy)
    : in_slot_(slot_namespace >= 0), policy_(std::move(policy)) {
  const auto start = [this] {
    dns_udp_ = listener(SOCK_DGRAM, kDnsPort);
    dns_tcp_ = listener(SOCK_STREAM, kDnsPort);
    http_ = listener(SOCK_STREAM, kHttpPort);
    tls_ = listener(SOCK_STREAM, kTlsPort);
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });  // it inherits the namespace
  };
  in_slot_ ? in_network_namespace(slot_namespace, start) : start();
}

NameGate::~NameGate() {
  thread_ = {};
  visits_.clear();
  // A process that is being started holds copies of these for a moment, and the slot's next gate needs the ports.
  for (const Fd* each : {&dns_tcp_, &http_, &tls_}) shutdown(each->get(), SHUT_RDWR);
}

GatePorts NameGate::ports() const {
  return {bound_port(dns_udp_), bound_port(dns_tcp_), bound_port(http_), bound_port(tls_)};
}

void NameGate::set_policy(OutboundPolicy policy) {
  const std::scoped_lock lock(mutex_);
  policy_ = std::move(policy);
  for (const Visit& visit : visits_) {
    if (!visit.server || policy_.allows_name(visit.name) || !policy_.refuses(visit.address)) continue;
    reset_connection(visit.client.get());
    reset_connection(visit.server.get());
  }
}

bool NameGate::allows(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return policy_.allows_name(name);
}

Fd NameGate::open_socket(int type) const {
  Fd made(checked(socket(AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket for domain rules"));
  if (in_slot_) set_gate_option(made, SOL_SOCKET, SO_MARK, kGateMark);
  if (type == SOCK_STREAM) {  // accepted sockets inherit these
    set_gate_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
    set_gate_option(made, SOL_SOCKET, SO_KEEPALIVE, 1);
  }
  return made;
}

Fd NameGate::listener(int type, std::uint16_t port) const {
  Fd made = open_socket(type);
  if (in_slot_) set_gate_option(made, SOL_SOCKET, SO_REUSEADDR, 1);
  const sockaddr_in address = in_slot_ ? gate_endpoint(kGuestResolver, port) : gate_endpoint(kLoopbackGate, 0);
  checked(bind(made.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "listen for domain rules");
  if (type == SOCK_STREAM) checked(listen(made.get(), kMostVisits), "listen for domain rules");
  return made;
}

void NameGate::serve(const std::stop_token& stop) {
  const auto following = stop_signal_.follow(stop);
  const std::array listeners{&dns_udp_, &dns_tcp_, &http_, &tls_};
  while (!stop.stop_requested()) {
    std::array<pollfd, 5> waits{};
    for (std::size_t index = 0; index < listeners.size(); ++index) waits[index] = {listeners[index]->get(), POLLIN, 0};
    waits.back() = {stop_signal_.fd(), POLLIN, 0};
    poll(waits.data(), waits.size(), -1);
    try {
      if (waits[0].revents != 0) take_query();
      for (std::size_t index = 1; index < listeners.size(); ++index)
        if (waits[index].revents != 0) take_connection(*listeners[index]);
    } catch (const std::exception& error) {  // out of descriptors or threads, for now
      spdlog::warn("cannot serve a sandbox's domain rules: {}", error.what());
      wait_for(stop_signal_.fd(), POLLIN, Clock::now() + std::chrono::seconds(1));
    }
  }
}

bool NameGate::has_room() {
  const std::scoped_lock lock(mutex_);
  visits_.remove_if([](const Visit& visit) { return visit.over.load(); });
  return visits_.size() < (visits_of_all_gates < kCrowdOfVisits ? kMostVisits : kVisitsInACrowd);
}

void NameGate::begin_visit(Fd client, const std::function<void(Visit&)>& work) {
  const std::scoped_lock lock(mutex_);
  std::list<Visit> fresh(1);  // it joins the others only if its thread starts
  Visit& visit = fresh.front();
  visit.client = std::move(client);
  visit.thread = std::jthread([this, &visit, work] {
    ++visits_of_all_gates;
    try {
      work(visit);
    } catch (const std::exception& error) {
      spdlog::debug("a connection or lookup under domain rules ends: {}", error.what());
      for (const Fd* each : {&visit.client, &visit.server}) reset_connection(each->get());
    }
    --visits_of_all_gates;
    {
      const std::scoped_lock later(mutex_);
      visit.client.reset();
      visit.server.reset();
    }
    visit.over = true;
  });
  visits_.splice(visits_.end(), fresh);
}

void NameGate::take_query() {
  std::array<char, 4096> message{};
  sockaddr_in asker{};
  socklen_t size = sizeof asker;
  const ssize_t count =
      recvfrom(dns_udp_.get(), message.data(), message.size(), 0, reinterpret_cast<sockaddr*>(&asker), &size);
  const auto question = DnsQuestion::from({message.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0))});
  if (!question) return;
  const auto reply = [this, asker](const std::string& answer) {
    sendto(dns_udp_.get(), answer.data(), answer.size(), 0, reinterpret_cast<const sockaddr*>(&asker), sizeof asker);
  };
  if (!allows(question->name))
    reply(question->no_such_name());
  else if (!has_room())
    reply(question->server_failure());
  else
    begin_visit({}, [this, reply, asked = *question](Visit& /*visit*/) { reply(look_up(asked, SOCK_DGRAM)); });
}

void NameGate::take_connection(const Fd& from) {
  Fd client(accept4(from.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client && (errno == EMFILE || errno == ENFILE)) throw_errno("accept a connection");
  if (!client) return;
  if (!has_room())
    reset_connection(client.get());
  else if (&from == &dns_tcp_)
    begin_visit(std::move(client), [this](Visit& visit) { answer_over_tcp(visit); });
  else
    begin_visit(std::move(client),
                [this, port = &from == &http_ ? kHttpPort : kTlsPort](Visit& visit) { pass_through(visit, port); });
}

std::size_t NameGate::receive(const Fd& from, std::span<char> into, Deadline deadline) const {
  while (await_unless_stopped(from, POLLIN, stop_signal_, deadline)) {
    if (const ssize_t count = recv(from.get(), into.data(), into.size(), 0); count >= 0) return count;
    if (errno != EAGAIN) throw_errno("receive");
  }
  throw Error(Fault::unavailable, "nothing came in time");
}

// Empty if the peer has closed the connection.
std::string NameGate::receive_dns_over_tcp(const Fd& from, Deadline deadline) const {
  const auto take = [&](std::size_t size) {
    std::string bytes(size, '\0');
    for (std::span<char> rest(bytes); !rest.empty();) {
      const std::size_t count = receive(from, rest, deadline);
      if (count == 0) return std::string();
      rest = rest.subspan(count);
    }
    return bytes;
  };
  return take(ntohs(value_from<std::uint16_t>(take(2))));
}

Fd NameGate::connect_to_resolver(int type) const {
  const sockaddr_storage resolver = name_server_address(in_slot_ ? dotted(kSlotResolver) : host_resolver());
  Fd made = in_slot_ ? open_socket(type) : Fd(socket(resolver.ss_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  checked(made.get(), "open a socket for domain rules");
  if (connect(made.get(), reinterpret_cast<const sockaddr*>(&resolver), sizeof resolver) < 0 && errno != EINPROGRESS)
    throw_errno("reach the name server");
  return made;
}

std::string NameGate::look_up(DnsQuestion question, int type) const {
  const std::uint16_t askers_id = question.id;
  for (int attempt = 0; attempt < kLookupAttempts && !wait_for(stop_signal_.fd(), POLLIN, Clock::now()); ++attempt) {
    try {
      question.id = value_from<std::uint16_t>(random_bytes(2));
      const Deadline deadline = Clock::now() + kLookupAttemptLimit;
      const Fd resolver = connect_to_resolver(type);
      await_unless_stopped(resolver, POLLOUT, stop_signal_, deadline);
      send_dns_message(resolver, type == SOCK_STREAM ? with_dns_length(question.query()) : question.query());
      std::string answer(4096, '\0');
      if (type == SOCK_STREAM)
        answer = receive_dns_over_tcp(resolver, deadline);
      else
        answer.resize(receive(resolver, answer, deadline));
      if (question.is_answered_by(answer)) return answer_with_id(std::move(answer), askers_id);
    } catch (const Error& error) {
      spdlog::debug("cannot look up {}: {}", question.name, error.what());
    }
  }
  question.id = askers_id;
  return question.server_failure();
}

void NameGate::answer_over_tcp(Visit& visit) {
  while (const auto question = DnsQuestion::from(receive_dns_over_tcp(visit.client, Clock::now() + kDialLimit)))
    send_dns_message(visit.client, with_dns_length(allows(question->name) ? look_up(*question, SOCK_STREAM)
                                                                          : question->no_such_name()));
}

bool NameGate::dial(Visit& visit, const std::string& name, Ipv4 address, std::uint16_t port) {
  if (is_closed(address) || (!in_slot_ && !is_beyond_host(address))) return false;
  Fd server = open_socket(SOCK_STREAM);
  sockaddr_in peer = gate_endpoint(address, port);
  socklen_t size = sizeof peer;
  if ((connect(server.get(), reinterpret_cast<sockaddr*>(&peer), size) < 0 && errno != EINPROGRESS) ||
      !await_unless_stopped(server, POLLOUT, stop_signal_, Clock::now() + kDialLimit) ||
      getpeername(server.get(), reinterpret_cast<sockaddr*>(&peer), &size) < 0)
    return false;
  const std::scoped_lock lock(mutex_);
  if (!policy_.allows_name(name) && policy_.refuses(address)) throw Error(Fault::conflict, "the rules have changed");
  visit.server = std::move(server);
  visit.name = name;
  visit.address = address;
  return true;
}

void NameGate::pass_through(Visit& visit, std::uint16_t port) {
  std::string opening;
  const ClientBytes read = [&, deadline = Clock::now() + kOpeningLimit](std::span<char> into) {
    if (opening.size() > kMostOpeningBytes) throw Error(Fault::invalid, "it takes too long to name a server");
    const std::size_t count = receive(visit.client, into, deadline);
    opening.append(into.data(), count);
    return count;
  };
  std::string name = port == kHttpPort ? name_in_http_request(read) : name_in_tls_hello(read);
  if (!allows(name)) throw Error(Fault::invalid, "it names no allowed domain");
  if (name.ends_with('.')) name.pop_back();

  std::string answer = look_up({.name = name}, SOCK_DGRAM);
  if (is_truncated_answer(answer)) answer = look_up({.name = name}, SOCK_STREAM);
  std::vector<Ipv4> addresses = addresses_in_answer(answer);
  addresses.resize(std::min(addresses.size(), kMostDialledAddresses));
  if (std::ranges::none_of(addresses, [&](Ipv4 address) { return dial(visit, name, address, port); }))
    throw Error(Fault::unavailable, "no address of " + name + " can be reached");
  if (!relay_sockets(visit.client.get(), visit.server.get(), std::move(opening), stop_signal_.fd()))
    throw Error(Fault::unavailable, "the connection to " + name + " broke");
}

}  // namespace tercet::sandbox
