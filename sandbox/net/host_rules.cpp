#include "net/host_rules.h"

#include <fcntl.h>
#include <net/route.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>

#include <charconv>
#include <sstream>

#include "common/error.h"
#include "net/host_firewall.h"
#include "net/netfilter.h"
#include "net/resolver.h"
#include "net/rulesets.h"
#include "net/slot_namespace.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kServerTablePrefix = "tercet_server_";  // and the group of the server's links
constexpr const char* kLinkTablePrefix = "tercet_link_";      // and the index of a link whose forwarding we turned on
constexpr std::chrono::milliseconds kRefreshInterval{1000};

std::string server_table(std::uint32_t group) { return kServerTablePrefix + std::to_string(group); }
std::string link_table(int index) { return kLinkTablePrefix + std::to_string(index); }
std::string forwarding_setting(const Link& link) { return "ipv4/conf/" + link.name + "/forwarding"; }

std::set<int> numbers_after(std::string_view prefix, const std::set<std::string>& tables) {
  std::set<int> numbers;
  for (const std::string& table : tables) {
    int number = 0;
    const char* end = table.data() + table.size();
    if (table.starts_with(prefix) && std::from_chars(table.data() + prefix.size(), end, number).ptr == end)
      numbers.insert(number);
  }
  return numbers;
}

// Servers take turns, and show that they are alive, through locks on the namespace itself, which leave no file behind.
Fd lock_host() {
  Fd host = current_network_namespace();
  const Deadline deadline = Clock::now() + std::chrono::seconds(60);
  while (flock(host.get(), LOCK_EX | LOCK_NB) < 0) {
    if (Clock::now() > deadline) throw_errno("lock the host's network");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return host;
}

short presence_lock(const Fd& host, int command, short type, std::uint32_t group) {
  struct flock byte{.l_type = type, .l_whence = SEEK_SET, .l_start = group, .l_len = 1};
  checked(fcntl(host.get(), command, &byte), "lock the host's network");
  return byte.l_type;
}

// Links that may lead out of the host. A bridge does if it has a route through a gateway.
std::vector<Link> find_uplinks() {
  std::vector<Link> links = Links().with_addresses();
  if (std::ranges::none_of(links, &Link::bridge)) return links;
  std::set<std::string> with_gateway;
  std::istringstream routes(read_file("/proc/thread-self/net/route"));
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string address;
    unsigned flags = 0;
    std::istringstream(line) >> name >> address >> address >> std::hex >> flags;
    if ((flags & RTF_GATEWAY) != 0) with_gateway.insert(name);
  }
  std::erase_if(links, [&](const Link& link) { return link.bridge && !with_gateway.contains(link.name); });
  return links;
}

void remove_dead_servers(const Fd& host) {
  std::set<int> groups = numbers_after(kServerTablePrefix, Netfilter().tables());
  for (const Link& link : Links().all()) groups.erase(static_cast<int>(link.group));
  for (const int group : groups)
    if (presence_lock(host, F_OFD_GETLK, F_WRLCK, group) == F_UNLCK) load_ruleset(removal_ruleset(server_table(group)));
}

void stop_forwarding(const std::set<int>& opened_links) {
  if (opened_links.empty()) return;
  if (!network_setting("ipv4/ip_forward"))
    for (const Link& link : Links().all())
      if (opened_links.contains(link.index)) set_network_setting(forwarding_setting(link), 0);
  for (const int index : opened_links) load_ruleset(removal_ruleset(link_table(index)));
}

}  // namespace

HostRules::HostRules(NetworkOptions options, std::uint32_t group)
    : options_(std::move(options)),
      group_(group),
      presence_(current_network_namespace()),
      ruleset_events_(watch_ruleset()) {
  presence_lock(presence_, F_OFD_SETLK, F_RDLCK, group_);
  try {
    const Fd lock = lock_host();
    refresh();
    if (options_.outbound) pass_dockers_policy();
    for (const std::string& warning : firewall_warnings(options_)) spdlog::warn("{}", warning);
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  } catch (...) {
    if (!loaded_ruleset_.empty()) undo();
    throw;
  }
}

HostRules::~HostRules() {
  watcher_ = {};
  undo();
}

void HostRules::sweep() { remove_dead_servers(lock_host()); }

void HostRules::watch(const std::stop_token& stop) {
  const auto following = stop_signal_.follow(stop);
  std::string last_failure;
  bool firewall_changed = false;
  Deadline next_firewall_check = Clock::now() + kRefreshInterval;
  for (;;) {
    std::array<pollfd, 2> waits{{{ruleset_events_.get(), POLLIN, 0}, {stop_signal_.fd(), POLLIN, 0}}};
    poll(waits.data(), waits.size(), kRefreshInterval.count());
    if (stop.stop_requested()) return;
    while (recv(ruleset_events_.get(), nullptr, 0, MSG_TRUNC) >= 0 || errno == ENOBUFS) firewall_changed = true;
    try {
      const Fd lock = lock_host();
      refresh();
      if (options_.outbound && firewall_changed && Clock::now() >= next_firewall_check) {
        firewall_changed = false;
        next_firewall_check = Clock::now() + kRefreshInterval;
        pass_dockers_policy();
      }
      last_failure.clear();
    } catch (const std::exception& error) {
      if (std::exchange(last_failure, error.what()) != error.what())
        spdlog::error("cannot keep the host's network rules up to date: {}", last_failure);
    }
    wait_for(stop_signal_.fd(), POLLIN, Clock::now() + std::chrono::milliseconds(20));  // changes come in bursts
  }
}

void HostRules::refresh() {
  const std::set<std::string> tables = Netfilter().tables();
  const std::vector<Link> uplinks = find_uplinks();
  const std::string ruleset = wanted_ruleset(uplinks);
  const bool lost = !loaded_ruleset_.empty() && !tables.contains(server_table(group_));
  if (lost || ruleset != loaded_ruleset_) load_ruleset(ruleset);
  loaded_ruleset_ = ruleset;
  if (options_.outbound) forward_replies(uplinks, tables);
  if (lost) spdlog::warn("something removed the nftables table {}, which is now back", server_table(group_));
}

std::string HostRules::wanted_ruleset(const std::vector<Link>& uplinks) {
  HostPolicy policy{.group = group_, .outbound = options_.outbound, .host_ports = options_.host_ports};
  if (!options_.outbound) return host_ruleset(server_table(group_), policy);
  for (const Link& link : uplinks)
    if (link.bridge) policy.uplink_bridges.push_back(link.index);
  const std::string resolver = host_resolver();
  policy.resolver = parse_ipv4(resolver).value_or(kLoopback);
  if (kLoopbackSubnet.holds(policy.resolver)) {
    if (resolver != relayed_resolver_) relay_ = std::make_unique<DnsRelay>(resolver);
    relayed_resolver_ = resolver;
    policy.resolver = DnsRelay::kAddress;
    policy.resolver_udp_port = relay_->udp_port();
    policy.resolver_tcp_port = relay_->tcp_port();
  }
  return host_ruleset(server_table(group_), policy);
}

// Replies reach a guest only if the link that they arrive on forwards. Where it does not, we turn that on, behind a
// table that lets it forward to our links alone. The table is also the record of that, for whichever server stops last.
void HostRules::forward_replies(const std::vector<Link>& uplinks, const std::set<std::string>& tables) {
  const std::set<int> guarded = numbers_after(kLinkTablePrefix, tables);
  if (network_setting("ipv4/ip_forward")) {  // the operator, or Docker, has made the host a router
    stop_forwarding(guarded);
    opened_links_.clear();
    return;
  }
  opened_links_.insert(guarded.begin(), guarded.end());
  for (const Link& link : uplinks) {
    const bool forwards = network_setting(forwarding_setting(link));
    if (!forwards) opened_links_.insert(link.index);
    if (opened_links_.contains(link.index) && !guarded.contains(link.index))
      load_ruleset(no_routing_ruleset(link_table(link.index), link));
    if (!forwards) set_network_setting(forwarding_setting(link), 1);
  }
}

void HostRules::undo() noexcept {
  try {
    Links().remove_group(group_);
    const Fd lock = lock_host();
    presence_.reset();
    remove_dead_servers(lock);
    const std::set<std::string> tables = Netfilter().tables();
    if (!numbers_after(kServerTablePrefix, tables).empty()) return;
    opened_links_.merge(numbers_after(kLinkTablePrefix, tables));
    stop_forwarding(opened_links_);
    stop_passing_dockers_policy();
  } catch (const std::exception& error) {
    spdlog::error("cannot remove the network rules from the host: {}", error.what());
  }
}

}  // namespace tercet::sandbox
