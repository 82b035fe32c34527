#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"
#include "snapshot/range.h"

namespace tercet::sandbox {

inline constexpr std::uint32_t kBlockBytes = 65536;

inline std::uint64_t blocks_in(std::uint64_t size) { return (size + kBlockBytes - 1) / kBlockBytes; }

// What a layer's trailer says, and which blocks of its file have been found to agree with it.
// The trailer is a SHA-256 for each block, and a footer. The layer's name is the SHA-256 of those two.
struct Seal {
  std::string name;
  std::uint64_t size = 0;
  std::string checksums;
  mutable std::vector<std::atomic<bool>> verified;

  std::string trailer() const;
  bool agrees(std::uint64_t block, std::string_view checksum) const;
  Range blocks_of(Range bytes) const;  // Fault::corrupt if they lie outside
  Range bytes_of(Range blocks) const;
};

// These two throw Fault::corrupt. The first takes any number of a layer's last bytes.
Range locate_trailer(std::string_view ending, const std::string& name);
std::shared_ptr<const Seal> read_seal(int file, const std::string& name);

std::string block_checksum(int file, std::uint64_t size, std::uint64_t block);
Error damaged_layer(const std::string& name, const std::string& cause);

}  // namespace tercet::sandbox
