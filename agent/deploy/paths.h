#pragma once

#include <filesystem>
#include <optional>

namespace tercet::agent {

// `path` as seen from `folder`, if it is written as that folder or as something in it.
inline std::optional<std::filesystem::path> path_inside(const std::filesystem::path& folder,
                                                        const std::filesystem::path& path) {
  const std::filesystem::path relative = std::filesystem::absolute(path).lexically_normal().lexically_relative(
      std::filesystem::absolute(folder).lexically_normal());
  return relative.empty() || *relative.begin() == ".." ? std::nullopt : std::optional(relative);
}

}  // namespace tercet::agent
