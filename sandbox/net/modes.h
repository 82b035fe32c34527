#pragma once

#include "net/network.h"

namespace tercet::sandbox {

// Throws, and leaves the host as it was, where a slot cannot be made.
std::unique_ptr<Network> open_namespace_network(const NetworkOptions& options, const std::filesystem::path& folder);
std::unique_ptr<Network> open_user_network(const NetworkOptions& options, const std::filesystem::path& folder);

}  // namespace tercet::sandbox
