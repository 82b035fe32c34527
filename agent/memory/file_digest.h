#pragma once

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <string>

#include "common/fd.h"
#include "common/sha256.h"

namespace tercet::agent {

// SHA-256 in hexadecimal, in bounded memory.
inline std::string file_digest(const std::filesystem::path& path) {
  const Fd file = open_file(path, O_RDONLY);
  const std::uint64_t size = file_size(file.get());
  Sha256 digest;
  std::string block;
  for (std::uint64_t offset = 0; offset < size; offset += block.size()) {
    block.resize(std::min<std::uint64_t>(size - offset, 256 << 10));
    read_at(file.get(), block, offset);
    digest.add(block);
  }
  return digest.finish();
}

}  // namespace tercet::agent
