#include "net/host_firewall.h"

#include <linux/netfilter.h>

#include <array>
#include <sstream>

#include "common/tool.h"
#include "net/netfilter.h"

namespace tercet::sandbox {
namespace {

// As `iptables -S` prints them.
constexpr std::array<std::string_view, 2> kForwardRules{
    "FORWARD -i tercet+ -j ACCEPT", "FORWARD -o tercet+ -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"};

Tool iptables(const std::string& action, std::string_view rule) {
  Tool tool{.arguments = {"iptables", "-w", "10", action}, .limit = std::chrono::seconds(30)};
  std::istringstream words{std::string(rule)};
  for (std::string word; words >> word;) tool.arguments.push_back(word);
  return tool;
}

class IptablesChain {
 public:
  explicit IptablesChain(std::string_view name)
      : listing_(find_program("iptables") ? try_tool(iptables("-S", name)).output : "") {}

  bool has(std::string_view text) const { return listing_.find(text) != std::string::npos; }

 private:
  std::string listing_;
};

// Sees iptables' chains whether it works through nftables or not.
std::string dropping_chain(int hook, const std::string& iptables_name) {
  for (const std::string& chain : Netfilter().dropping_chains(hook))
    if (chain != "filter/" + iptables_name) return "nftables' chain " + chain;
  const IptablesChain chain(iptables_name);
  return chain.has("-P " + iptables_name + " DROP") && !chain.has("-i tercet+") ? "iptables' chain " + iptables_name
                                                                                : "";
}

}  // namespace

void pass_dockers_policy() {
  const IptablesChain forward("FORWARD");
  if (!forward.has("-P FORWARD DROP") || !forward.has("-j DOCKER-USER")) return;
  for (const std::string_view rule : kForwardRules)
    if (!forward.has(rule)) run_tool(iptables("-A", rule));
}

void stop_passing_dockers_policy() {
  const IptablesChain forward("FORWARD");
  if (!forward.has("-j DOCKER-USER")) return;  // then any such rules are the operator's
  for (const std::string_view rule : kForwardRules)
    if (forward.has(rule)) run_tool(iptables("-D", rule));
}

std::vector<std::string> firewall_warnings(const NetworkOptions& options) {
  std::vector<std::string> warnings;
  const auto check = [&](int hook, const std::string& iptables_name, const std::string& loss) {
    if (const std::string chain = dropping_chain(hook, iptables_name); !chain.empty())
      warnings.push_back(chain + " drops packets by default: unless it accepts those of the links tercet*, guests " +
                         loss + " (see docs/sandbox-network.md)");
  };
  if (options.outbound) check(NF_INET_FORWARD, "FORWARD", "have no outbound access");
  if (options.outbound || !options.host_ports.empty())
    check(NF_INET_LOCAL_IN, "INPUT", "reach neither the opened ports nor a resolver on the host");
  return warnings;
}

}  // namespace tercet::sandbox
