#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace tercet::sandbox {

struct SpooledFile {
  static constexpr std::uint64_t kChunkBytes = std::uint64_t{1} << 20;

  std::uint64_t start = 0;
  std::uint64_t size = 0;
  std::vector<bool> chunk_has_data;  // a chunk of zeros is stored nowhere
};

// A scratch file that holds the contents of the layers' files until it is known which of them survive.
class Spool {
 public:
  static constexpr std::uint64_t kMaxBytes = std::uint64_t{512} << 30;

  explicit Spool(Fd file) : file_(std::move(file)) {}

  SpooledFile reserve(std::uint64_t size);  // reads as zeros until written
  void write(SpooledFile& file, std::uint64_t offset, std::string_view bytes) const;
  void read(const SpooledFile& file, std::uint64_t offset, std::span<char> into) const;

 private:
  Fd file_;
  std::uint64_t reserved_ = 0;
};

}  // namespace tercet::sandbox
