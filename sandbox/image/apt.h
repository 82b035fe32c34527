#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/tool.h"

namespace tercet::sandbox {

// The host's apt, with its mirrors, proxies and keys. It needs no root, and writes only in `folder`.
class Apt {
 public:
  explicit Apt(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // From now on uses fresh package lists of its own, for a host whose lists are stale or absent.
  void refresh();
  // Empty for a package that the lists do not have.
  std::vector<std::string> dependencies(const std::string& package) const;
  void unpack(const std::vector<std::string>& packages, const std::filesystem::path& into) const;

  // Where the host gets Debian's own archive with this label, such as "Debian-Security". It may hold a password.
  std::optional<std::string> debian_mirror(const std::string& label) const;
  // How the host reaches its mirrors, in apt.conf's syntax.
  std::string network_settings() const;

 private:
  Tool command(std::vector<std::string> arguments) const;

  std::filesystem::path folder_;
  std::vector<std::string> options_;
};

}  // namespace tercet::sandbox
