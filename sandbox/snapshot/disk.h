#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "snapshot/extents.h"

namespace tercet::sandbox {

// A running guest's disk: a snapshot's extents under the writes made since. Thread-safe.
//
// Writes go to a draft layer, so a snapshot copies nothing. A log beside each draft says where its bytes belong, which
// lets the next server take over if this one is killed. Neither is synced: a host that crashes takes the guest with it.
class Disk {
 public:
  // Lays whatever drafts are in `folder` over the base. It does no harm if the base holds some of them already.
  Disk(std::filesystem::path folder, std::uint64_t size, ExtentMap base);

  std::uint64_t size() const { return size_; }
  // With a token, it waits for S3 or for room in the cache for as long as it takes, or until it is told to stop.
  void read(std::span<char> into, std::uint64_t start, const std::stop_token& stop = {}) const;
  // A VMM cannot stop its guest in the middle of a read. This lets those under way end, and throws Fault::unavailable
  // if one has to wait.
  void finish_reads() const;
  bool is_reading() const;
  void write(std::string_view bytes, std::uint64_t start);

  // The disk as it is now. Later writes leave the result as it is.
  ExtentMap freeze();
  // The last freeze() has been committed as `saved`, so its drafts can go.
  void rebase(const ExtentMap& saved);

 private:
  struct Generation {
    std::uint64_t number = 0;
    std::shared_ptr<Layer> layer;
    Fd log;
    std::uint64_t log_bytes = 0;
    ExtentMap written;
  };

  std::filesystem::path path_of(std::uint64_t generation, const char* extension) const;
  void recover(std::uint64_t generation);
  void append(std::string_view bytes, std::uint64_t start);

  const std::filesystem::path folder_;
  const std::uint64_t size_;
  mutable std::mutex mutex_;
  mutable std::condition_variable_any reads_changed_;
  mutable std::map<std::uint64_t, std::string> reads_;  // those under way, by number, each with why it waits
  mutable std::uint64_t next_read_ = 0;
  ExtentMap view_;
  std::vector<Generation> frozen_;
  std::optional<Generation> active_;
  std::uint64_t next_generation_ = 0;
};

}  // namespace tercet::sandbox
