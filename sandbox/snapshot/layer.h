#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <future>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"
#include "snapshot/seal.h"

namespace tercet::sandbox {

inline constexpr std::uint64_t kPageBytes = 4096;

class CachedFile;

// A file of bytes that extents point into. It starts as a draft that one thread writes; sealing makes it immutable.
// A sealed file is the bytes and a trailer. With a bucket, its blocks are fetched when they are needed.
class Layer {
 public:
  // A draft, with `size` bytes in the file already. The path is removed with the object.
  Layer(std::filesystem::path draft, std::uint64_t size);
  Layer(Fd file, std::shared_ptr<const Seal> seal);
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  ~Layer();

  int fd() const { return reader_.get(); }  // read-only, and good only for what has been verified
  std::uint64_t size() const { return size_; }
  bool sealed() const { return seal_ != nullptr; }
  const std::string& name() const { return seal_->name; }

  // These throw Fault::corrupt on a wrong checksum, and Fault::unavailable if S3 is away. Each block is checked once.
  void read(std::span<char> into, std::uint64_t offset, const std::stop_token& stop = {}) const;
  // Makes ranges of fd() fit to be mapped, and so holds the layer.
  void verify(const std::vector<Range>& ranges) const;
  void verify(std::uint64_t offset, std::uint64_t length) const { verify({{offset, length}}); }
  bool may_need_fetching(const std::vector<Range>& ranges) const;
  // No block is evicted while this object lives, or a mapping of fd() does.
  void hold() const;

  void reserve(std::uint64_t bytes);  // on the disk and in the page cache; sealing gives back what is unused
  // For a draft that is only appended to: hashes and writes out what it has so far on other threads, ahead of sealing.
  void seal_ahead();
  void write(std::string_view bytes, std::uint64_t offset);
  std::uint64_t append(std::string_view bytes);  // returns where
  void take_back(std::uint64_t appended) { size_ -= appended; }
  void remove_draft_path() noexcept;

 private:
  friend class LayerCache;
  friend class LayerStore;
  void check_blocks(Range range) const;
  std::string checksums_of_stripe(std::uint64_t stripe, std::uint64_t size) const;
  std::shared_ptr<const Seal> write_seal();
  void link_as(const std::filesystem::path& path,
               const std::filesystem::path& scratch) const;  // replaces what is there
  void become_sealed(std::shared_ptr<const Seal> seal, const std::filesystem::path& scratch);
  void read_through(std::unique_ptr<CachedFile> file);
  CachedFile* cached() const { return cached_; }

  std::filesystem::path draft_;
  Fd writer_;
  Fd reader_;
  std::uint64_t size_;
  const bool written_here_;
  std::shared_ptr<const Seal> seal_;
  mutable std::atomic<bool> held_ = false;
  std::unique_ptr<CachedFile> cached_file_;
  std::atomic<CachedFile*> cached_ = nullptr;  // the same, for a disk that is read while its draft is sealed
  std::shared_ptr<Layer> twin_;                // the cache's own layer of this name, which this keeps in use
  std::vector<std::shared_future<std::string>> stripes_ahead_;  // last, so that its threads end first
};

}  // namespace tercet::sandbox
