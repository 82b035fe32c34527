#include "net/dns_relay.h"

#include <arpa/inet.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "common/error.h"
#include "net/resolver.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostExchanges = 512;
constexpr int kMostExchangesOfOneGuest = 64;
constexpr std::chrono::seconds kExchangeLimit{10};
constexpr int kRelaySocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

Fd relay_socket(int type) {
  Fd listener(checked(socket(AF_INET, type | kRelaySocketFlags, 0), "open the DNS relay"));
  const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(DnsRelay::kAddress)}};
  checked(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "open the DNS relay");
  if (type == SOCK_STREAM) checked(listen(listener.get(), SOMAXCONN), "open the DNS relay");
  return listener;
}

// A whole DNS message fits in a socket's buffer, so a peer that lets it fill has stopped reading.
bool pass_on(const Fd& from, const Fd& to, std::string& buffer) {
  const ssize_t count = recv(from.get(), buffer.data(), buffer.size(), 0);
  return count > 0 && send(to.get(), buffer.data(), count, MSG_NOSIGNAL) == count;
}

}  // namespace

DnsRelay::DnsRelay(const std::string& resolver) : udp_(relay_socket(SOCK_DGRAM)), tcp_(relay_socket(SOCK_STREAM)) {
  resolver_ = name_server_address(resolver);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

std::uint16_t DnsRelay::udp_port() const { return bound_port(udp_); }
std::uint16_t DnsRelay::tcp_port() const { return bound_port(tcp_); }

void DnsRelay::serve(const std::stop_token& stop) {
  const auto following = stop_signal_.follow(stop);
  while (!stop.stop_requested()) {
    std::vector<pollfd> waits{{udp_.get(), POLLIN, 0}, {tcp_.get(), POLLIN, 0}, {stop_signal_.fd(), POLLIN, 0}};
    for (const Exchange& exchange : exchanges_) {
      waits.push_back({exchange.connected ? exchange.client.get() : -1, POLLIN, 0});
      waits.push_back({exchange.resolver.get(), static_cast<short>(exchange.connected ? POLLIN : POLLOUT), 0});
    }
    poll(waits.data(), waits.size(), exchanges_.empty() ? -1 : 1000);
    std::size_t wait = 3;
    for (auto exchange = exchanges_.begin(); exchange != exchanges_.end(); wait += 2) {
      const bool goes_on = advance(*exchange, waits[wait].revents != 0, waits[wait + 1].revents != 0);
      exchange = goes_on ? std::next(exchange) : exchanges_.erase(exchange);
    }
    if (waits[0].revents != 0) take_query();
    if (waits[1].revents != 0) take_connection();
  }
}

DnsRelay::Exchange* DnsRelay::begin_exchange(const sockaddr_in& asker, Fd client) {
  const auto same_guest = [&](const Exchange& other) { return other.asker.sin_addr.s_addr == asker.sin_addr.s_addr; };
  if (exchanges_.size() >= kMostExchanges || std::ranges::count_if(exchanges_, same_guest) >= kMostExchangesOfOneGuest)
    return nullptr;
  const bool stream = static_cast<bool>(client);
  Fd resolver(socket(resolver_.ss_family, (stream ? SOCK_STREAM : SOCK_DGRAM) | kRelaySocketFlags, 0));
  if (!resolver) return nullptr;
  if (connect(resolver.get(), reinterpret_cast<const sockaddr*>(&resolver_), sizeof resolver_) < 0 &&
      errno != EINPROGRESS)
    return nullptr;
  exchanges_.push_back({asker, std::move(client), std::move(resolver), Clock::now() + kExchangeLimit, !stream});
  return &exchanges_.back();
}

void DnsRelay::take_query() {
  sockaddr_in asker{};
  socklen_t size = sizeof asker;
  const ssize_t count =
      recvfrom(udp_.get(), buffer_.data(), buffer_.size(), 0, reinterpret_cast<sockaddr*>(&asker), &size);
  if (count <= 0) return;
  if (const Exchange* exchange = begin_exchange(asker, Fd())) send(exchange->resolver.get(), buffer_.data(), count, 0);
}

void DnsRelay::take_connection() {
  sockaddr_in asker{};
  socklen_t size = sizeof asker;
  Fd client(accept4(tcp_.get(), reinterpret_cast<sockaddr*>(&asker), &size, kRelaySocketFlags));
  if (client)
    begin_exchange(asker, std::move(client));
  else if (errno == EMFILE || errno == ENFILE)
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // the listener stays readable
}

bool DnsRelay::advance(Exchange& exchange, bool client_ready, bool resolver_ready) {
  if (Clock::now() > exchange.deadline) return false;
  if (!exchange.connected) {
    exchange.connected = resolver_ready;
    return true;
  }
  if (exchange.client)
    return (!resolver_ready || pass_on(exchange.resolver, exchange.client, buffer_)) &&
           (!client_ready || pass_on(exchange.client, exchange.resolver, buffer_));
  if (!resolver_ready) return true;
  const ssize_t count = recv(exchange.resolver.get(), buffer_.data(), buffer_.size(), 0);
  if (count > 0)
    sendto(udp_.get(), buffer_.data(), count, 0, reinterpret_cast<const sockaddr*>(&exchange.asker),
           sizeof exchange.asker);
  return false;
}

}  // namespace tercet::sandbox
