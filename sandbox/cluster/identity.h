#pragma once

#include <filesystem>
#include <string>

#include "cluster/fleet.h"

namespace tercet::sandbox {

// The same for as long as VMMs can survive: until the host restarts. A copy of the folder is another member.
std::string member_id_of(const std::filesystem::path& state);
std::string host_name();
// HOST:PORT, for the other members. Of a host's addresses it takes the one that faces etcd.
std::string advertised_address(const FleetOptions& options, const std::string& etcd_host);
void warn_unless_reachable(const std::string& address);

}  // namespace tercet::sandbox
