#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <vector>

#include "snapshot/seal.h"

namespace tercet::sandbox {

class LayerCache;

// The file of a layer in use, where any block may be missing and is then fetched from the bucket. Thread-safe.
//
// Nothing records which blocks are there. One that agrees with its checksum is, and any other is fetched: so a hole,
// damage and a write that a crash cut short are all the same.
class CachedFile {
 public:
  using Time = std::chrono::system_clock::time_point;
  static constexpr std::uint64_t kChunkBlocks = 16;  // are evicted together

  struct Chunk {
    std::uint64_t index = 0;
    std::uint64_t bytes = 0;
    Time used;
  };

  // `file` stays open while this lives.
  CachedFile(std::shared_ptr<LayerCache> cache, int file, std::shared_ptr<const Seal> seal, Time used);
  CachedFile(const CachedFile&) = delete;
  CachedFile& operator=(const CachedFile&) = delete;
  ~CachedFile();

  void read(std::span<char> into, std::uint64_t offset, const std::stop_token& stop);
  bool lacks(Range bytes) const { return !is_verified(seal_->blocks_of(bytes)); }
  void fetch(const std::vector<Range>& bytes);
  bool is_whole();            // fetches nothing
  void fill_from(int other);  // a whole file of the same layer

  void set_in_bucket(bool known) { in_bucket_ = known; }
  std::vector<Chunk> evictable_chunks() const;
  bool evict(std::uint64_t chunk);

 private:
  using Blocks = std::vector<std::uint64_t>;  // in order
  using Source = std::function<std::string(Range bytes)>;

  bool is_verified(Range blocks) const;
  bool may_evict() const;
  Blocks unverified(std::vector<Range> blocks) const;
  std::uint64_t blocks_to_read_ahead(std::uint64_t first) const;
  void read_in_chunk(std::span<char> into, std::uint64_t offset, const std::stop_token& stop);
  std::uint64_t obtain(const Blocks& needed, std::uint64_t ahead, const std::stop_token& stop);
  bool load(const Blocks& needed, std::uint64_t ahead, const Source& source, const std::stop_token& stop);
  void load_claimed(const Blocks& claimed, const Source& source);
  void load_run(std::span<const std::uint64_t> run, const Source& source);
  bool is_intact_here(std::uint64_t block) const;

  const std::shared_ptr<LayerCache> cache_;
  const int file_;
  const std::shared_ptr<const Seal> seal_;
  std::vector<std::atomic<Time>> chunks_used_;
  std::atomic<bool> in_bucket_ = false;
  std::atomic<std::uint64_t> evictions_ = 0;  // a read during which this changes is repeated

  std::mutex mutex_;  // held while a chunk is evicted; guards this group
  std::condition_variable_any loaded_;
  std::vector<bool> claimed_;  // the blocks that some thread is loading
  std::exception_ptr last_failure_;
};

}  // namespace tercet::sandbox
