#include "snapshot/layer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "common/error.h"
#include "common/sha256.h"
#include "os/parallel.h"
#include "snapshot/cached_file.h"
#include "snapshot/file_holds.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kStripeBytes = std::uint64_t{32} * kBlockBytes;  // one thread's share of hashing
constexpr std::uint64_t kMostStripesAhead = 16;

}  // namespace

Layer::Layer(std::filesystem::path draft, std::uint64_t size)
    : draft_(std::move(draft)),
      writer_(open_file(draft_, O_WRONLY | O_CREAT)),
      reader_(open_file(draft_, O_RDONLY)),
      size_(size),
      written_here_(true) {}

Layer::Layer(Fd file, std::shared_ptr<const Seal> seal)
    : reader_(std::move(file)), size_(seal->size), written_here_(false), seal_(std::move(seal)) {}

Layer::~Layer() { remove_draft_path(); }

std::string Layer::checksums_of_stripe(std::uint64_t stripe, std::uint64_t size) const {
  const std::uint64_t start = stripe * kStripeBytes;
  sync_file_range(writer_.get(), static_cast<off_t>(start), kStripeBytes, SYNC_FILE_RANGE_WRITE);  // while we hash
  std::string checksums;
  for (std::uint64_t block = start / kBlockBytes; block < blocks_in(std::min(size, start + kStripeBytes)); ++block)
    checksums += block_checksum(fd(), size, block);
  return checksums;
}

void Layer::seal_ahead() {
  for (std::uint64_t stripe = stripes_ahead_.size(); stripe < std::min(size_ / kStripeBytes, kMostStripesAhead);
       ++stripe)
    stripes_ahead_.push_back(std::async(std::launch::async, &Layer::checksums_of_stripe, this, stripe, size_).share());
}

std::shared_ptr<const Seal> Layer::write_seal() {
  std::vector<std::string> rest((size_ + kStripeBytes - 1) / kStripeBytes - stripes_ahead_.size());
  for_each_in_parallel(rest.size(),
                       [&](std::size_t i) { rest[i] = checksums_of_stripe(stripes_ahead_.size() + i, size_); });
  Seal seal{.size = size_, .verified = std::vector<std::atomic<bool>>(blocks_in(size_))};
  for (const auto& stripe : stripes_ahead_) seal.checksums += stripe.get();
  for (const std::string& stripe : rest) seal.checksums += stripe;
  std::ranges::for_each(seal.verified, [](std::atomic<bool>& block) { block = true; });

  const std::string trailer = seal.trailer();
  seal.name = sha256_hex(trailer);
  write_at(writer_.get(), trailer, size_);
  checked(ftruncate(writer_.get(), static_cast<off_t>(size_ + trailer.size())), "trim a layer");
  checked(fsync(writer_.get()), "sync a layer");
  return std::make_shared<const Seal>(std::move(seal));
}

void Layer::link_as(const std::filesystem::path& path, const std::filesystem::path& scratch) const {
  const std::filesystem::path second_name = scratch / to_hex(random_bytes(12));
  checked(link(draft_.c_str(), second_name.c_str()), "link a layer");
  const int renamed = std::rename(second_name.c_str(), path.c_str());
  const int cause = errno;
  unlink(second_name.c_str());
  errno = cause;
  checked(renamed, "store a layer");
}

void Layer::become_sealed(std::shared_ptr<const Seal> seal, const std::filesystem::path& scratch) {
  writer_.reset();
  seal_ = std::move(seal);
  if (draft_.parent_path() == scratch) remove_draft_path();
}

void Layer::read_through(std::unique_ptr<CachedFile> file) {
  cached_file_ = std::move(file);
  cached_ = cached_file_.get();
}

void Layer::hold() const {
  if (held_) return;
  hold_file(fd());
  held_ = true;
}

void Layer::check_blocks(Range range) const {
  if (written_here_) return;
  const Range blocks = seal_->blocks_of(range);
  for (std::uint64_t block = blocks.start; block < blocks.end(); ++block) {
    if (seal_->verified[block]) continue;
    if (!seal_->agrees(block, block_checksum(fd(), size_, block)))
      throw damaged_layer(name(), "block " + std::to_string(block) + " fails its checksum");
    seal_->verified[block] = true;
  }
}

bool Layer::may_need_fetching(const std::vector<Range>& ranges) const {
  const CachedFile* file = cached();
  return file != nullptr && std::ranges::any_of(ranges, [&](Range range) { return file->lacks(range); });
}

void Layer::verify(const std::vector<Range>& ranges) const {
  hold();
  if (CachedFile* file = cached())
    file->fetch(ranges);
  else
    for (const Range& range : ranges) check_blocks(range);
}

void Layer::read(std::span<char> into, std::uint64_t offset, const std::stop_token& stop) const {
  if (cached() == nullptr) {
    check_blocks({offset, into.size()});
    read_at(fd(), into, offset);
  }
  // Asked again, since a draft may have been sealed and evicted meanwhile.
  if (CachedFile* file = cached()) file->read(into, offset, stop);
}

void Layer::reserve(std::uint64_t bytes) {
  checked(fallocate(writer_.get(), 0, 0, static_cast<off_t>(bytes)), "reserve room for a layer");
  std::array<char, kBlockBytes> zeros;
  for (std::uint64_t offset = 0; offset + zeros.size() <= bytes; offset += zeros.size()) read_at(fd(), zeros, offset);
}

void Layer::write(std::string_view bytes, std::uint64_t offset) {
  write_at(writer_.get(), bytes, offset);
  size_ = std::max(size_, offset + bytes.size());
}

std::uint64_t Layer::append(std::string_view bytes) {
  const std::uint64_t offset = size_;
  write(bytes, offset);
  return offset;
}

void Layer::remove_draft_path() noexcept {
  if (!draft_.empty()) unlink(draft_.c_str());
  draft_.clear();
}

}  // namespace tercet::sandbox
