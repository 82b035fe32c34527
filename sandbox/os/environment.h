#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "common/error.h"

namespace tercet::sandbox {

// Empty if it is not set.
inline std::string environment_value(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

inline std::filesystem::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"TERCET_CACHE", ""}, {"XDG_CACHE_HOME", "/tercet"}, {"HOME", "/.cache/tercet"}}) {
    if (const std::string root = environment_value(variable); !root.empty())
      return std::filesystem::absolute(root + below);
  }
  throw Error(Fault::invalid, "there is no folder for the cache: set TERCET_CACHE or HOME");
}

}  // namespace tercet::sandbox
