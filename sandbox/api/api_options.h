#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace tercet::sandbox {

// The port under which E2B's SDKs look for a sandbox's commands and files.
inline constexpr std::uint16_t kEnvdPort = 49983;

struct ApiOptions {
  std::string key;
  std::string domain;  // a guest's port is at PORT-ID.domain
  // For sandboxes whose metadata does not say. 0: never.
  std::chrono::seconds pause_when_idle{0};
  std::chrono::seconds snapshot_every{0};
};

}  // namespace tercet::sandbox
