#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "net/dns_relay.h"
#include "net/links.h"
#include "net/network.h"
#include "net/stop_signal.h"

namespace tercet::sandbox {

// What one server changes in the host's own network namespace. It follows the host's links and resolver, and puts its
// tables back if a firewall's reload removes them. All of it but the DNS relay stays in force if the server is killed.
class HostRules {
 public:
  HostRules(NetworkOptions options, std::uint32_t group);
  ~HostRules();  // removes the group's links too

  // Removes the tables of servers that are dead and have no guest left.
  static void sweep();

 private:
  void watch(const std::stop_token& stop);
  void refresh();
  std::string wanted_ruleset(const std::vector<Link>& uplinks);
  void forward_replies(const std::vector<Link>& uplinks, const std::set<std::string>& tables);
  void undo() noexcept;

  NetworkOptions options_;
  std::uint32_t group_;
  Fd presence_;
  std::string loaded_ruleset_;
  std::string relayed_resolver_;
  std::unique_ptr<DnsRelay> relay_;
  std::set<int> opened_links_;  // whose forwarding was off until one of our servers came
  Fd ruleset_events_;
  StopSignal stop_signal_;
  std::jthread watcher_;
};

}  // namespace tercet::sandbox
