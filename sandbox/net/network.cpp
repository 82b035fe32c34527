#include "net/network.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "common/error.h"
#include "net/modes.h"

namespace tercet::sandbox {

std::unique_ptr<Network> Network::open(const NetworkOptions& options, const std::filesystem::path& folder) {
  if (options.mode != "auto" && options.mode != "namespaces" && options.mode != "user")
    throw Error(Fault::invalid, "the network mode must be auto, namespaces or user, not \"" + options.mode + "\"");
  if (std::ranges::count(options.host_ports, 0) > 0) throw Error(Fault::invalid, "a host port must be from 1 to 65535");
  std::filesystem::create_directories(folder);
  if (options.mode == "user") return open_user_network(options, folder);

  std::string obstacle = "the server does not run as root";
  try {
    if (geteuid() == 0) return open_namespace_network(options, folder);
  } catch (const Error& error) {
    obstacle = error.what();
  }
  if (options.mode == "namespaces")
    throw Error(Fault::unavailable, "cannot give sandboxes network namespaces: " + obstacle);
  spdlog::warn("using user-mode networking, which is slower: {}", obstacle);
  return open_user_network(options, folder);
}

}  // namespace tercet::sandbox
