#pragma once

#include <string>
#include <vector>

#include "net/network.h"

namespace tercet::sandbox {

// A packet must pass the host's own firewall as well as our tables.

// Docker sets the policy of iptables' FORWARD chain to DROP. If it has, this adds rules for our links at the chain's
// end, where they replace only that policy, and every rule of the operator's comes first.
void pass_dockers_policy();
void stop_passing_dockers_policy();

// One sentence for each other policy that may block what the options allow.
std::vector<std::string> firewall_warnings(const NetworkOptions& options);

}  // namespace tercet::sandbox
