#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "manager/sandbox_info.h"
#include "remote/bucket.h"

namespace tercet::sandbox {

inline constexpr const char* kUploadsInBucket = "uploads/";
inline constexpr std::uint64_t kMaxUploadBytes = std::uint64_t{32} << 30;

// The archives that COPY steps unpack, under the hashes that their senders chose. With a bucket they are kept
// there, since the member that receives one may not be the one that builds. Thread-safe.
class Uploads {
 public:
  Uploads(std::filesystem::path folder, std::filesystem::path scratch, std::shared_ptr<Bucket> bucket = nullptr);

  bool has(const std::string& hash) const;
  std::optional<std::filesystem::path> find(const std::string& hash) const;  // counts as a use
  // Takes what `read` gives until it gives nothing. An archive that is unfit is refused, and replaces none.
  void add(const std::string& hash, const std::function<std::size_t(std::span<char>)>& read) const;
  // Those older than `age`, and the oldest past `most_bytes`. One used in the last hour stays: a build may wait for it.
  void remove_unused(std::chrono::hours age, std::uint64_t most_bytes) const;

 private:
  std::filesystem::path path_of(const std::string& hash) const;

  std::filesystem::path folder_;
  std::filesystem::path scratch_;
  std::shared_ptr<Bucket> bucket_;
};

}  // namespace tercet::sandbox
