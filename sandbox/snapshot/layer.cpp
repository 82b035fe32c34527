#include "snapshot/layer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "common/error.h"
#include "common/sha256.h"
#include "os/parallel.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint32_t kLayerVersion = 1;
constexpr std::uint32_t kBlockBytes = 65536;
constexpr std::uint64_t kStripeBytes = std::uint64_t{32} * kBlockBytes;  // one thread's share of hashing
constexpr std::uint64_t kMostStripesAhead = 16;

struct Footer {
  std::uint64_t size = 0;
  std::uint32_t block_bytes = kBlockBytes;
  std::uint32_t version = kLayerVersion;
  std::array<char, 8> magic{'T', 'E', 'R', 'C', 'E', 'T', 'L', 'Y'};
};
using FooterBytes = std::array<char, 24>;
static_assert(sizeof(Footer) == sizeof(FooterBytes) && std::endian::native == std::endian::little);

std::uint64_t blocks_in(std::uint64_t size) { return (size + kBlockBytes - 1) / kBlockBytes; }

std::string block_checksum(int file, std::uint64_t size, std::uint64_t block) {
  std::array<char, kBlockBytes> bytes;
  const std::size_t length = std::min<std::uint64_t>(kBlockBytes, size - block * kBlockBytes);
  read_at(file, {bytes.data(), length}, block * kBlockBytes);
  return sha256({bytes.data(), length});
}

std::string trailer_of(const Seal& seal) {
  const auto footer = std::bit_cast<FooterBytes>(Footer{.size = seal.size});
  return seal.checksums + std::string(footer.data(), footer.size());
}

Error damaged_layer(const std::string& name, const std::string& cause) {
  return {Fault::corrupt, "layer " + name + " is damaged: " + cause};
}

}  // namespace

Layer::Layer(std::filesystem::path draft, std::uint64_t size)
    : draft_(std::move(draft)),
      writer_(open_file(draft_, O_WRONLY | O_CREAT)),
      reader_(open_file(draft_, O_RDONLY)),
      size_(size),
      written_here_(true) {}

Layer::Layer(Fd file, std::shared_ptr<const Seal> seal)
    : reader_(std::move(file)), size_(seal->size), written_here_(false), seal_(std::move(seal)) {}

std::shared_ptr<const Seal> Layer::read_seal(int file, const std::string& name) {
  const std::uint64_t length = file_size(file);
  FooterBytes bytes{};
  if (length >= bytes.size()) read_at(file, bytes, length - bytes.size());
  const auto footer = std::bit_cast<Footer>(bytes);
  if (footer.magic != Footer{}.magic) throw damaged_layer(name, "its end is missing");
  if (footer.version != kLayerVersion)
    throw Error(Fault::corrupt, "layer " + name + " has format version " + std::to_string(footer.version) +
                                    ", and this release reads version " + std::to_string(kLayerVersion));
  const std::uint64_t blocks = blocks_in(footer.size);
  if (footer.block_bytes != kBlockBytes || footer.size > length ||
      footer.size + blocks * kDigestBytes + bytes.size() != length)
    throw damaged_layer(name, "it has the wrong length");

  Seal seal{name, footer.size, std::string(blocks * kDigestBytes, '\0'), std::vector<std::atomic<bool>>(blocks)};
  read_at(file, seal.checksums, footer.size);
  if (sha256_hex(trailer_of(seal)) != name) throw damaged_layer(name, "its checksums do not match its name");
  return std::make_shared<const Seal>(std::move(seal));
}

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

  const std::string trailer = trailer_of(seal);
  seal.name = sha256_hex(trailer);
  write_at(writer_.get(), trailer, size_);
  checked(ftruncate(writer_.get(), static_cast<off_t>(size_ + trailer.size())), "trim a layer");
  checked(fsync(writer_.get()), "sync a layer");
  return std::make_shared<const Seal>(std::move(seal));
}

void Layer::verify(std::uint64_t offset, std::uint64_t length) const {
  if (written_here_) return;
  if (offset > size_ || length > size_ - offset) throw damaged_layer(name(), "an extent lies outside it");
  for (std::uint64_t block = offset / kBlockBytes; block < blocks_in(offset + length); ++block) {
    if (seal_->verified[block]) continue;
    if (seal_->checksums.compare(block * kDigestBytes, kDigestBytes, block_checksum(fd(), size_, block)) != 0)
      throw damaged_layer(name(), "block " + std::to_string(block) + " fails its checksum");
    seal_->verified[block] = true;
  }
}

void Layer::read(std::span<char> into, std::uint64_t offset) const {
  verify(offset, into.size());
  read_at(fd(), into, offset);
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
