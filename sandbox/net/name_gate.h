#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "common/fd.h"
#include "net/dns_message.h"
#include "net/outbound_rules.h"
#include "net/stop_signal.h"

namespace tercet::sandbox {

// Enforces one sandbox's domain rules. Its slot sends here the lookups, HTTP and TLS that the address rules refuse.
//
// A connection is judged by the name that its first bytes ask for, and goes to an address that the gate itself looks up
// for that name. The address that the guest dialled plays no part, so nothing is remembered that could go stale.
class NameGate {
 public:
  static constexpr std::size_t kMostVisits = 256;  // connections and lookups at once

  // In a slot's namespace it listens at kGuestResolver, and its own connections pass the host's rules as the guest's
  // do. With -1 it listens on free ports of the loopback, and keeps to those rules by itself.
  NameGate(int slot_namespace, OutboundPolicy policy);
  ~NameGate();  // resets its connections

  GatePorts ports() const;
  // Connections that it does not allow have been reset when this returns.
  void set_policy(OutboundPolicy policy);

 private:
  struct Visit {
    Fd client;  // none for a lookup over UDP
    Fd server;
    std::string name;
    Ipv4 address = 0;
    std::atomic<bool> over = false;
    std::jthread thread;
  };

  Fd open_socket(int type) const;
  Fd listener(int type, std::uint16_t port) const;
  void serve(const std::stop_token& stop);
  bool has_room();
  void begin_visit(Fd client, const std::function<void(Visit&)>& work);
  void take_query();
  void take_connection(const Fd& from);
  bool allows(const std::string& name);

  std::size_t receive(const Fd& from, std::span<char> into, Deadline deadline) const;
  std::string receive_dns_over_tcp(const Fd& from, Deadline deadline) const;
  Fd connect_to_resolver(int type) const;
  std::string look_up(DnsQuestion question, int type) const;
  void answer_over_tcp(Visit& visit);
  bool dial(Visit& visit, const std::string& name, Ipv4 address, std::uint16_t port);
  void pass_through(Visit& visit, std::uint16_t port);

  const bool in_slot_;
  Fd dns_udp_;
  Fd dns_tcp_;
  Fd http_;
  Fd tls_;
  StopSignal stop_signal_;
  std::mutex mutex_;  // guards the policy, the list, and changes to a visit's sockets, name and address
  OutboundPolicy policy_;
  std::list<Visit> visits_;
  std::jthread thread_;
};

}  // namespace tercet::sandbox
