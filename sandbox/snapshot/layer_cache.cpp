#include "snapshot/layer_cache.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/sha256.h"
#include "snapshot/file_holds.h"
#include "vm/shape.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kFirstFetchBytes = 128 << 10;  // a small layer whole, or the trailer of one of 255 MiB
constexpr std::uint64_t kMostBytesAhead = 8 * kMiB;
constexpr std::uint64_t kLeastSparedBytes = 4 * kMiB;
constexpr std::uint64_t kMostBytesSentUnasked = 16 * kMiB;  // beside more, a question costs nothing
constexpr std::uint64_t kTrimSteps = 16;  // a trim frees this part of the bound, so that few are needed

std::string layer_key(const std::string& name) { return "layers/" + name; }

CachedFile::Time time_of(timespec time) {
  return std::chrono::system_clock::from_time_t(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::uint64_t bytes_on_disk(const struct stat& status) { return status.st_blocks * std::uint64_t{512}; }

Error lost_layer(const std::string& name) { return {Fault::corrupt, "layer " + name + " is missing from S3"}; }

}  // namespace

// The sole right to change which file and object have a name.
class LayerCache::Turn {
 public:
  Turn(LayerCache& cache, std::string name) : cache_(cache), name_(std::move(name)) {
    std::unique_lock lock(cache_.mutex_);
    cache_.turn_ended_.wait(lock, [&] { return cache_.busy_.insert(name_).second; });
  }
  Turn(LayerCache& cache, std::string name, std::adopt_lock_t /*taken*/) : cache_(cache), name_(std::move(name)) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::scoped_lock lock(cache_.mutex_);
    cache_.busy_.erase(name_);
    cache_.turn_ended_.notify_all();
  }

 private:
  LayerCache& cache_;
  std::string name_;
};

// A whole layer that is idle, or a chunk of one in use.
struct LayerCache::Victim {
  CachedFile::Chunk chunk;
  std::string idle{};
  std::shared_ptr<Layer> in_use{};
};

LayerCache::LayerCache(std::filesystem::path folder, std::filesystem::path scratch, std::shared_ptr<Bucket> bucket,
                       std::uint64_t bound)
    : folder_(std::move(folder)),
      scratch_(std::move(scratch)),
      bucket_(std::move(bucket)),
      bound_(bound == 0 ? UINT64_MAX / 2 : bound) {
  for (const auto& file : std::filesystem::directory_iterator(folder_)) {
    struct stat status{};
    if (stat(file.path().c_str(), &status) < 0 || !S_ISREG(status.st_mode)) continue;
    entries_[file.path().filename()] = {.bytes = bytes_on_disk(status), .used = time_of(status.st_atim)};
    bytes_ += bytes_on_disk(status);
  }
}

std::shared_ptr<Layer> LayerCache::in_use(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second.object.lock();
}

bool LayerCache::knows(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(name);
}

void LayerCache::take_in(const std::shared_ptr<Layer>& layer, const std::shared_ptr<const Seal>& seal,
                         CachedFile::Time used) {
  struct stat status{};
  checked(fstat(layer->fd(), &status), "examine a layer");
  layer->read_through(std::make_unique<CachedFile>(shared_from_this(), layer->fd(), seal, used));
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[seal->name];
  bytes_ += bytes_on_disk(status) - entry.bytes;
  entry = {bytes_on_disk(status), status.st_ino, time_of(status.st_mtim), used, seal, layer};
}

void LayerCache::forget(const std::string& name) {
  unlink((folder_ / name).c_str());
  const std::scoped_lock lock(mutex_);
  if (const auto gone = entries_.extract(name)) bytes_ -= gone.mapped().bytes;
}

// Null if there is no usable file. The caller has the turn.
std::shared_ptr<Layer> LayerCache::open_here(const std::string& name) {
  if (std::shared_ptr<Layer> layer = in_use(name)) return layer;
  std::unique_lock lock(mutex_);
  if (!entries_.contains(name)) return nullptr;
  Entry known = entries_.at(name);
  lock.unlock();
  try {
    struct stat status{};
    if (stat((folder_ / name).c_str(), &status) < 0 && errno == ENOENT) throw damaged_layer(name, "its file has gone");
    Fd file = open_file(folder_ / name, O_RDONLY);
    if (!known.seal || status.st_ino != known.inode || time_of(status.st_mtim) != known.modified)
      known.seal = read_seal(file.get(), name);
    auto layer = std::make_shared<Layer>(std::move(file), known.seal);
    take_in(layer, known.seal, known.used);
    return layer;
  } catch (const Error& error) {
    if (error.fault() != Fault::corrupt) throw;
    spdlog::warn("dropping from the cache: {}", error.what());
    forget(name);
    return nullptr;
  }
}

// Fetches the trailer, and leaves a hole before it. The caller has the turn.
std::shared_ptr<Layer> LayerCache::open_from_bucket(const std::string& name) {
  std::optional<std::string> ending = bucket_->get_end(layer_key(name), kFirstFetchBytes);
  if (!ending) throw lost_layer(name);
  const Range trailer = locate_trailer(*ending, name);
  if (ending->size() != std::min(kFirstFetchBytes, trailer.end())) throw damaged_layer(name, "it has the wrong length");
  if (ending->size() < trailer.length)
    ending->insert(0, fetch_range(name, {trailer.start, trailer.length - ending->size()}, {}));
  if (sha256_hex(std::string_view(*ending).substr(ending->size() - trailer.length)) != name)
    throw damaged_layer(name, "its checksums do not match its name");

  Layer sparse(scratch_ / to_hex(random_bytes(12)), 0);
  sparse.write(*ending, trailer.end() - ending->size());
  const std::shared_ptr<const Seal> seal = read_seal(sparse.fd(), name);
  sparse.link_as(folder_ / name, scratch_);
  auto layer = std::make_shared<Layer>(open_file(folder_ / name, O_RDONLY), seal);
  take_in(layer, seal, std::chrono::system_clock::now());
  return layer;
}

std::shared_ptr<Layer> LayerCache::open(const std::string& name) {
  if (name.size() != 2 * kDigestBytes || name.find_first_not_of("0123456789abcdef") != std::string::npos)
    throw Error(Fault::corrupt, '"' + name + "\" is not the name of a layer");
  std::shared_ptr<Layer> layer = in_use(name);
  if (!layer) {
    const Turn turn(*this, name);
    layer = open_here(name);
    if (!layer) layer = open_from_bucket(name);
  }
  layer->cached()->set_in_bucket(true);
  return layer;
}

std::shared_ptr<Layer> LayerCache::add(const std::shared_ptr<Layer>& draft) {
  const std::shared_ptr<const Seal> seal = draft->write_seal();
  const Turn turn(*this, seal->name);
  if (std::shared_ptr<Layer> twin = in_use(seal->name)) {
    // The bucket may have dropped it since, so it must be whole until it has been uploaded.
    twin->cached()->set_in_bucket(false);
    twin->cached()->fill_from(draft->fd());
    draft->hold();  // it is read unchecked, and after a restart the two may be one file
    draft->twin_ = twin;
    draft->become_sealed(seal, scratch_);
    return twin;
  }
  const bool surely_new = !knows(seal->name) && seal->size <= kMostBytesSentUnasked;
  draft->link_as(folder_ / seal->name, scratch_);
  draft->become_sealed(seal, scratch_);
  take_in(draft, seal, std::chrono::system_clock::now());
  const std::scoped_lock lock(mutex_);
  entries_.at(seal->name).surely_new = surely_new;
  return draft;
}

void LayerCache::upload(const std::string& name) {
  std::unique_lock lock(mutex_);
  const bool surely_new = entries_.contains(name) && std::exchange(entries_.at(name).surely_new, false);
  lock.unlock();
  std::shared_ptr<Layer> layer = in_use(name);
  if (surely_new || !bucket_->has(layer_key(name))) {
    if (!layer) {
      const Turn turn(*this, name);
      layer = open_here(name);
    }
    if (!layer) throw lost_layer(name);
    layer->cached()->set_in_bucket(false);
    const Fd file = reopen_file(layer->fd(), O_RDONLY);
    hold_file(file.get());  // a hole must never be uploaded
    if (!layer->cached()->is_whole()) throw lost_layer(name);
    bucket_->put_file(layer_key(name), file.get());
  }
  if (layer) layer->cached()->set_in_bucket(true);
}

std::string LayerCache::fetch_range(const std::string& name, Range range, const std::stop_token& stop) {
  std::optional<std::string> bytes =
      bucket_->get_range(layer_key(name), range.start, range.length, [&] { return stop.stop_requested(); });
  if (!bytes) throw lost_layer(name);
  if (bytes->size() != range.length) throw damaged_layer(name, "it has the wrong length in S3");
  return std::move(*bytes);
}

void LayerCache::note_change(const std::string& name, int file) {
  const std::scoped_lock lock(mutex_);
  struct stat status{};
  const auto found = entries_.find(name);
  if (found == entries_.end() || fstat(file, &status) < 0 || status.st_ino != found->second.inode) return;
  bytes_ += bytes_on_disk(status) - std::exchange(found->second.bytes, bytes_on_disk(status));
  found->second.modified = time_of(status.st_mtim);
}

void LayerCache::note_release(const std::string& name, int file) {
  const std::array<timespec, 2> only_accessed{{{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}}};
  futimens(file, only_accessed.data());  // for the order after a restart
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(name); found != entries_.end())
    found->second.used = std::chrono::system_clock::now();
}

void LayerCache::count(std::uint64_t blocks, std::uint64_t missed) {
  counts_.hits += blocks - std::min(blocks, missed);
  counts_.misses += missed;
}

// When what is held fills the cache, disks still need some room, or they would fetch a block again for each read.
std::uint64_t LayerCache::spared_bytes() const { return std::max(bound_ / 8, kLeastSparedBytes); }

std::uint64_t LayerCache::most_bytes_ahead() const { return std::min(kMostBytesAhead, spared_bytes() / 2); }

std::vector<LayerCache::Victim> LayerCache::least_recently_used() const {
  std::vector<Victim> victims;
  std::vector<std::shared_ptr<Layer>> used;
  {
    const std::scoped_lock lock(mutex_);
    used.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) {
      if (std::shared_ptr<Layer> layer = entry.object.lock())
        used.push_back(std::move(layer));
      else
        victims.push_back({.chunk = {.bytes = entry.bytes, .used = entry.used}, .idle = name});
    }
  }
  for (const std::shared_ptr<Layer>& layer : used)
    if (!layer->held_)
      for (const CachedFile::Chunk& chunk : layer->cached()->evictable_chunks())
        victims.push_back({.chunk = chunk, .in_use = layer});

  std::ranges::sort(victims, {}, [](const Victim& victim) { return victim.chunk.used; });
  std::uint64_t spared = 0;
  for (auto newest = victims.rbegin(); newest != victims.rend() && spared < spared_bytes(); ++newest)
    if (std::exchange(newest->in_use, nullptr)) spared += newest->chunk.bytes;
  std::erase_if(victims, [](const Victim& victim) { return !victim.in_use && victim.idle.empty(); });
  return victims;
}

bool LayerCache::evict_idle(const std::string& name) {
  {
    const std::scoped_lock lock(mutex_);
    if (!entries_.contains(name) || !entries_.at(name).object.expired() || !busy_.insert(name).second) return false;
  }
  const Turn turn(*this, name, std::adopt_lock);
  // Removing what a VMM maps would free nothing, and have its next snapshot store all of it again.
  const Fd file(::open((folder_ / name).c_str(), O_RDONLY | O_CLOEXEC));
  if (is_held_elsewhere(file.get())) return false;
  forget(name);
  return true;
}

void LayerCache::evict_beyond(std::uint64_t limit) {
  if (bytes_ <= limit) return;
  const std::scoped_lock lock(trimming_);
  if (bytes_ <= limit) return;
  std::string obstacle = "running sandboxes need the rest";
  try {
    for (const Victim& victim : least_recently_used()) {
      if (bytes_ <= bound_ - bound_ / kTrimSteps) break;
      if (!(victim.in_use ? victim.in_use->cached()->evict(victim.chunk.index) : evict_idle(victim.idle))) continue;
      ++counts_.evictions;
      counts_.evicted_bytes += victim.chunk.bytes;
    }
  } catch (const Error& error) {
    obstacle = error.what();
  }
  bytes_after_trim_ = bytes_.load();
  if (bytes_after_trim_ <= bound_ || Clock::now() < next_warning_) return;
  next_warning_ = Clock::now() + std::chrono::minutes(10);
  spdlog::warn("the layer cache holds {} MiB, past its bound of {}: {}", bytes_after_trim_ / kMiB, bound_ / kMiB,
               obstacle);
}

void LayerCache::trim() {
  if (bytes_ <= bound_) bytes_after_trim_ = 0;
  evict_beyond(bound_);
}

// A fast reader would pass the bound by far between two calls of trim().
void LayerCache::make_room() { evict_beyond(std::max(bound_, bytes_after_trim_ + bound_ / kTrimSteps)); }

LayerTotals LayerCache::totals() const {
  const std::scoped_lock lock(mutex_);
  return {entries_.size(), bytes_, counts_.hits, counts_.misses, counts_.evictions, counts_.evicted_bytes};
}

}  // namespace tercet::sandbox
