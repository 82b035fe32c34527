#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "manager/sandbox_info.h"

namespace tercet::sandbox {

inline constexpr std::uint64_t kMaxUploadBytes = std::uint64_t{32} << 30;

// The archives that COPY steps unpack, under the hashes that their senders chose. Thread-safe.
class Uploads {
 public:
  Uploads(std::filesystem::path folder, std::filesystem::path scratch);

  std::optional<std::filesystem::path> find(const std::string& hash) const;  // counts as a use
  // Takes what `read` gives until it gives nothing. An archive that is unfit is refused, and replaces none.
  void add(const std::string& hash, const std::function<std::size_t(std::span<char>)>& read) const;
  void remove_unused(std::chrono::hours age) const;

 private:
  std::filesystem::path path_of(const std::string& hash) const;

  std::filesystem::path folder_;
  std::filesystem::path scratch_;
};

}  // namespace tercet::sandbox
