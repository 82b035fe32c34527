#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "snapshot/layer_cache.h"

namespace tercet::sandbox {

// The sealed layers in one folder, by name. Thread-safe. A layer is never collected while its object lives.
class LayerStore {
 public:
  // With a bucket, the folder is a cache of it, which is kept to `cache_bytes` (0: any size).
  explicit LayerStore(const std::filesystem::path& folder, std::shared_ptr<Bucket> bucket = nullptr,
                      std::uint64_t cache_bytes = 0);

  // With a bucket, only for a layer that has been uploaded: its blocks may be evicted from then on.
  std::shared_ptr<Layer> open(const std::string& name);
  std::vector<std::shared_ptr<Layer>> open_all(const std::set<std::string>& names);
  // Fault::corrupt unless all of it can be read. With a bucket, that fetches none of it.
  std::shared_ptr<Layer> open_whole(const std::string& name);
  std::shared_ptr<Layer> draft() const;
  // A folder on the store's file system that is emptied at each start, and an unused path in it.
  const std::filesystem::path& scratch() const { return scratch_; }
  std::filesystem::path scratch_path() const;

  // The layer is durable after the next sync(). A draft path outside the store stays until its owner removes it.
  void seal(const std::shared_ptr<Layer>& layer);
  void sync() const;
  // Takes a file at a scratch path. Equal contents share one file.
  std::shared_ptr<Layer> import(const std::filesystem::path& file);

  // With a bucket: returns once each is in it. Fault::corrupt if one is neither there nor whole here.
  void upload(const std::set<std::string>& names);
  // With a bucket: evicts what was used longest ago, until the cache is within its bound.
  void trim();

  // Without a bucket: removes the layers that are neither in use nor named. Returns whether one was spared only for
  // being in use.
  bool collect(const std::function<std::set<std::string>()>& referenced);

  using Totals = LayerTotals;
  Totals totals() const;

 private:
  struct Entry {
    std::uint64_t file_bytes = 0;
    std::filesystem::file_time_type modified{};  // when `seal` was read: a later change makes us verify again
    std::shared_ptr<const Seal> seal{};          // shared with every object of this name
    std::weak_ptr<Layer> object{};

    bool in_use() const { return seal.use_count() > 1; }
  };

  bool holds_intact(const std::string& name) const;

  std::filesystem::path sealed_;
  std::filesystem::path scratch_;
  std::shared_ptr<LayerCache> cache_;  // with a bucket, in place of what follows
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tercet::sandbox
