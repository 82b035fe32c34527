#pragma once

#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "remote/bucket.h"
#include "snapshot/cached_file.h"
#include "snapshot/layer.h"

namespace tercet::sandbox {

struct LayerTotals {
  std::size_t layers = 0;
  std::uint64_t bytes = 0;  // on this disk
  // The rest is counted only with a bucket. Hits and misses are blocks that were read or mapped.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t evictions = 0;  // of a whole layer, or of a chunk of one in use
  std::uint64_t evicted_bytes = 0;
};

// A LayerStore's folder when a bucket is behind it: some parts of some of the objects `layers/NAME`. Thread-safe.
class LayerCache : public std::enable_shared_from_this<LayerCache> {
 public:
  LayerCache(std::filesystem::path folder, std::filesystem::path scratch, std::shared_ptr<Bucket> bucket,
             std::uint64_t bound);

  // The name must come from something committed, which says that the bucket has the layer.
  std::shared_ptr<Layer> open(const std::string& name);
  bool knows(const std::string& name) const;  // so that open() will not have to ask the bucket
  // Seals a draft. Returns the layer of that name, which is another object if one was in use already.
  std::shared_ptr<Layer> add(const std::shared_ptr<Layer>& draft);
  void upload(const std::string& name);
  void trim();
  LayerTotals totals() const;

 private:
  friend class CachedFile;
  class Turn;

  struct Entry {
    std::uint64_t bytes = 0;
    ino_t inode = 0;
    CachedFile::Time modified{};  // by us: a later change makes us verify again
    CachedFile::Time used{};
    std::shared_ptr<const Seal> seal{};
    std::weak_ptr<Layer> object{};  // there is one at most
    bool surely_new = false;        // so it is uploaded without asking
  };
  struct Victim;

  std::shared_ptr<Layer> in_use(const std::string& name) const;
  std::shared_ptr<Layer> open_here(const std::string& name);
  std::shared_ptr<Layer> open_from_bucket(const std::string& name);
  void take_in(const std::shared_ptr<Layer>& layer, const std::shared_ptr<const Seal>& seal, CachedFile::Time used);
  void forget(const std::string& name);
  std::vector<Victim> least_recently_used() const;
  bool evict_idle(const std::string& name);
  void evict_beyond(std::uint64_t limit);
  std::uint64_t spared_bytes() const;

  // For its files.
  std::string fetch_range(const std::string& name, Range range, const std::stop_token& stop);
  std::uint64_t most_bytes_ahead() const;
  void note_change(const std::string& name, int file);
  void note_release(const std::string& name, int file);
  void count(std::uint64_t blocks, std::uint64_t missed);
  void make_room();

  struct {
    std::atomic<std::uint64_t> hits = 0;
    std::atomic<std::uint64_t> misses = 0;
    std::atomic<std::uint64_t> evictions = 0;
    std::atomic<std::uint64_t> evicted_bytes = 0;
  } counts_;

  const std::filesystem::path folder_;
  const std::filesystem::path scratch_;
  const std::shared_ptr<Bucket> bucket_;
  const std::uint64_t bound_;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> bytes_after_trim_ = 0;

  std::mutex trimming_;
  Deadline next_warning_;

  mutable std::mutex mutex_;  // guards this group. No layer may be released under it
  std::condition_variable turn_ended_;
  std::set<std::string> busy_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tercet::sandbox
