#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace tercet::sandbox {

inline constexpr std::uint64_t kPageBytes = 4096;

// What a layer's trailer says, and which of its blocks have been found to agree with it.
struct Seal {
  std::string name;
  std::uint64_t size = 0;
  std::string checksums;
  mutable std::vector<std::atomic<bool>> verified;
};

// A file of bytes that extents point into. It starts as a draft that one thread writes; sealing makes it immutable.
// A sealed file is the bytes, a SHA-256 for each 64 KiB of them, and a footer. Its name is the SHA-256 of those two.
class Layer {
 public:
  // A draft, with `size` bytes in the file already. The path is removed with the object.
  Layer(std::filesystem::path draft, std::uint64_t size);
  Layer(Fd file, std::shared_ptr<const Seal> seal);
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  ~Layer() { remove_draft_path(); }

  static std::shared_ptr<const Seal> read_seal(int file, const std::string& name);

  int fd() const { return reader_.get(); }  // read-only
  std::uint64_t size() const { return size_; }
  bool sealed() const { return seal_ != nullptr; }
  const std::string& name() const { return seal_->name; }

  // Both throw Fault::corrupt on a wrong checksum. Each block is checked once.
  void verify(std::uint64_t offset, std::uint64_t length) const;
  void read(std::span<char> into, std::uint64_t offset) const;

  void reserve(std::uint64_t bytes);  // on the disk and in the page cache; sealing gives back what is unused
  // For a draft that is only appended to: hashes and writes out what it has so far on other threads, ahead of sealing.
  void seal_ahead();
  void write(std::string_view bytes, std::uint64_t offset);
  std::uint64_t append(std::string_view bytes);  // returns where
  void take_back(std::uint64_t appended) { size_ -= appended; }
  void remove_draft_path() noexcept;

 private:
  friend class LayerStore;
  std::string checksums_of_stripe(std::uint64_t stripe, std::uint64_t size) const;
  std::shared_ptr<const Seal> write_seal();

  std::filesystem::path draft_;
  Fd writer_;
  Fd reader_;
  std::uint64_t size_;
  const bool written_here_;
  std::shared_ptr<const Seal> seal_;
  std::vector<std::shared_future<std::string>> stripes_ahead_;  // last, so that its threads end first
};

}  // namespace tercet::sandbox
