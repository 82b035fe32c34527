#include "snapshot/seal.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/fd.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint32_t kLayerVersion = 1;
constexpr std::uint64_t kMostLayerBytes = std::uint64_t{1} << 60;  // so that no sum overflows

struct Footer {
  std::uint64_t size = 0;
  std::uint32_t block_bytes = kBlockBytes;
  std::uint32_t version = kLayerVersion;
  std::array<char, 8> magic{'T', 'E', 'R', 'C', 'E', 'T', 'L', 'Y'};
};
using FooterBytes = std::array<char, 24>;
static_assert(sizeof(Footer) == sizeof(FooterBytes) && std::endian::native == std::endian::little);

}  // namespace

std::string Seal::trailer() const {
  const auto footer = std::bit_cast<FooterBytes>(Footer{.size = size});
  return checksums + std::string(footer.data(), footer.size());
}

bool Seal::agrees(std::uint64_t block, std::string_view checksum) const {
  return checksums.compare(block * kDigestBytes, kDigestBytes, checksum) == 0;
}

Range Seal::blocks_of(Range bytes) const {
  if (bytes.start > size || bytes.length > size - bytes.start) throw damaged_layer(name, "an extent lies outside it");
  return {bytes.start / kBlockBytes, blocks_in(bytes.end()) - bytes.start / kBlockBytes};
}

Range Seal::bytes_of(Range blocks) const {
  return {blocks.start * kBlockBytes, std::min(size, blocks.end() * kBlockBytes) - blocks.start * kBlockBytes};
}

Range locate_trailer(std::string_view ending, const std::string& name) {
  FooterBytes bytes{};
  if (ending.size() >= bytes.size()) ending.copy(bytes.data(), bytes.size(), ending.size() - bytes.size());
  const auto footer = std::bit_cast<Footer>(bytes);
  if (footer.magic != Footer{}.magic) throw damaged_layer(name, "its end is missing");
  if (footer.version != kLayerVersion)
    throw Error(Fault::corrupt, "layer " + name + " has format version " + std::to_string(footer.version) +
                                    ", and this release reads version " + std::to_string(kLayerVersion));
  if (footer.block_bytes != kBlockBytes || footer.size > kMostLayerBytes)
    throw damaged_layer(name, "it has the wrong length");
  return {footer.size, blocks_in(footer.size) * kDigestBytes + bytes.size()};
}

std::shared_ptr<const Seal> read_seal(int file, const std::string& name) {
  const std::uint64_t length = file_size(file);
  std::string ending(std::min<std::uint64_t>(length, sizeof(Footer)), '\0');
  read_at(file, ending, length - ending.size());
  const Range trailer = locate_trailer(ending, name);
  if (trailer.end() != length) throw damaged_layer(name, "it has the wrong length");

  const std::uint64_t blocks = blocks_in(trailer.start);
  Seal seal{name, trailer.start, std::string(blocks * kDigestBytes, '\0'), std::vector<std::atomic<bool>>(blocks)};
  read_at(file, seal.checksums, trailer.start);
  if (sha256_hex(seal.trailer()) != name) throw damaged_layer(name, "its checksums do not match its name");
  return std::make_shared<const Seal>(std::move(seal));
}

std::string block_checksum(int file, std::uint64_t size, std::uint64_t block) {
  std::array<char, kBlockBytes> bytes;
  const std::size_t length = std::min<std::uint64_t>(kBlockBytes, size - block * kBlockBytes);
  read_at(file, {bytes.data(), length}, block * kBlockBytes);
  return sha256({bytes.data(), length});
}

Error damaged_layer(const std::string& name, const std::string& cause) {
  return {Fault::corrupt, "layer " + name + " is damaged: " + cause};
}

}  // namespace tercet::sandbox
