#include "snapshot/layer_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "common/error.h"
#include "remote/transfers.h"

namespace tercet::sandbox {

LayerStore::LayerStore(const std::filesystem::path& folder, std::shared_ptr<Bucket> bucket, std::uint64_t cache_bytes)
    : sealed_(folder / "layers"), scratch_(folder / "scratch") {
  make_folder(sealed_);
  make_folder(scratch_);
  for (const auto& file : std::filesystem::directory_iterator(scratch_)) std::filesystem::remove_all(file);
  if (bucket) {
    cache_ = std::make_shared<LayerCache>(sealed_, scratch_, std::move(bucket), cache_bytes);
    return;
  }
  for (const auto& file : std::filesystem::directory_iterator(sealed_))
    if (file.is_regular_file()) entries_[file.path().filename()].file_bytes = file.file_size();
}

std::shared_ptr<Layer> LayerStore::open(const std::string& name) {
  if (cache_) return cache_->open(name);
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found != entries_.end())
    if (auto layer = found->second.object.lock()) return layer;
  if (found == entries_.end() || !std::filesystem::exists(sealed_ / name))
    throw Error(Fault::corrupt, "layer " + name + " is missing from " + sealed_.string());

  Entry& entry = found->second;
  Fd file = open_file(sealed_ / name, O_RDONLY);
  const auto modified = std::filesystem::last_write_time(sealed_ / name);
  if (!entry.seal || (modified != entry.modified && !entry.in_use())) {
    entry.seal = read_seal(file.get(), name);
    entry.modified = modified;
  }
  auto layer = std::make_shared<Layer>(std::move(file), entry.seal);
  entry.object = layer;
  return layer;
}

std::vector<std::shared_ptr<Layer>> LayerStore::open_all(const std::set<std::string>& names) {
  const std::vector<std::string> all(names.begin(), names.end());
  std::vector<std::shared_ptr<Layer>> layers(all.size());
  std::vector<std::size_t> remote;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (cache_ && !cache_->knows(all[i]))
      remote.push_back(i);
    else
      layers[i] = open(all[i]);
  }
  transfer_in_parallel(remote.size(), [&](std::size_t i) { layers[remote[i]] = open(all[remote[i]]); });
  return layers;
}

std::shared_ptr<Layer> LayerStore::open_whole(const std::string& name) {
  if (cache_) cache_->upload(name);
  std::shared_ptr<Layer> layer = open(name);
  if (!cache_) layer->verify(0, layer->size());
  return layer;
}

void LayerStore::upload(const std::set<std::string>& names) {
  const std::vector<std::string> all(names.begin(), names.end());
  if (cache_) transfer_in_parallel(all.size(), [&](std::size_t i) { cache_->upload(all[i]); });
}

void LayerStore::trim() {
  if (cache_) cache_->trim();
}

std::filesystem::path LayerStore::scratch_path() const { return scratch_ / to_hex(random_bytes(12)); }

std::shared_ptr<Layer> LayerStore::draft() const { return std::make_shared<Layer>(scratch_path(), 0); }

bool LayerStore::holds_intact(const std::string& name) const {
  if (!std::filesystem::exists(sealed_ / name)) return false;
  try {
    Fd file = open_file(sealed_ / name, O_RDONLY);
    auto seal = read_seal(file.get(), name);
    Layer(std::move(file), seal).verify(0, seal->size);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void LayerStore::seal(const std::shared_ptr<Layer>& layer) {
  if (layer->sealed()) return;
  if (cache_) {
    cache_->add(layer);
    return;
  }
  std::shared_ptr<const Seal> seal = layer->write_seal();
  const std::filesystem::path path = sealed_ / seal->name;
  {
    // From here on the name is in use, so a file that has it already stays.
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_[seal->name];
    if (entry.in_use()) seal = entry.seal;
    entry.seal = seal;
  }
  const bool is_new = !holds_intact(seal->name);
  if (is_new) layer->link_as(path, scratch_);
  layer->become_sealed(seal, scratch_);

  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[seal->name];
  entry.file_bytes = std::filesystem::file_size(path);
  entry.modified = std::filesystem::last_write_time(path);
  if (is_new) entry.object = layer;
}

void LayerStore::sync() const { sync_folder(sealed_); }

std::shared_ptr<Layer> LayerStore::import(const std::filesystem::path& file) {
  const auto layer = std::make_shared<Layer>(file, std::filesystem::file_size(file));
  if (cache_) return cache_->add(layer);
  seal(layer);
  return open(layer->name());
}

bool LayerStore::collect(const std::function<std::set<std::string>()>& referenced) {
  constexpr std::size_t kMostOpen = 256;
  std::vector<Fd> removed;  // the slow part of removing a file is closing it, which happens after the lock
  const std::scoped_lock lock(mutex_);
  // A writer holds its layers until it has committed their names, so use must be read before the names are.
  std::set<std::string> used;
  for (const auto& [name, entry] : entries_)
    if (entry.in_use()) used.insert(name);
  const std::set<std::string> named = referenced();

  bool spared = false;
  std::erase_if(entries_, [&](const auto& entry) {
    if (named.contains(entry.first)) return false;
    if (used.contains(entry.first)) {
      spared = true;
      return false;
    }
    const std::filesystem::path path = sealed_ / entry.first;
    if (removed.size() < kMostOpen) removed.emplace_back(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    unlink(path.c_str());
    return true;
  });
  return spared;
}

LayerStore::Totals LayerStore::totals() const {
  if (cache_) return cache_->totals();
  const std::scoped_lock lock(mutex_);
  Totals totals{.layers = entries_.size()};
  for (const auto& [name, entry] : entries_) totals.bytes += entry.file_bytes;
  return totals;
}

}  // namespace tercet::sandbox
