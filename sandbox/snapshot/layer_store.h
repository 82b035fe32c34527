#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "snapshot/layer.h"

namespace tercet::sandbox {

// The sealed layers in one folder, by name. Thread-safe. A layer is never collected while its object lives.
class LayerStore {
 public:
  explicit LayerStore(const std::filesystem::path& folder);

  std::shared_ptr<Layer> open(const std::string& name);
  std::shared_ptr<Layer> draft() const;
  // A folder on the store's file system that is emptied at each start, and an unused path in it.
  const std::filesystem::path& scratch() const { return scratch_; }
  std::filesystem::path scratch_path() const;

  // The layer is durable after the next sync(). A draft path outside the store stays until its owner removes it.
  void seal(const std::shared_ptr<Layer>& layer);
  void sync() const;
  // Takes a file at a scratch path. Equal contents share one file.
  std::shared_ptr<Layer> import(const std::filesystem::path& file);

  // Removes the layers that are neither in use nor named. Returns whether one was spared only for being in use.
  bool collect(const std::function<std::set<std::string>()>& referenced);

  struct Totals {
    std::size_t layers = 0;
    std::uint64_t bytes = 0;
  };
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
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tercet::sandbox
