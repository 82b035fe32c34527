#include "image/spool.h"

#include <algorithm>
#include <cstring>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

bool all_zeros(std::string_view bytes) {
  return bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

}  // namespace

SpooledFile Spool::reserve(std::uint64_t size) {
  if (size > kMaxBytes - reserved_)
    throw Error(Fault::invalid, "over the limit of " + std::to_string(kMaxBytes >> 30) + " GiB of files in an image");
  const std::uint64_t chunks = (size + SpooledFile::kChunkBytes - 1) / SpooledFile::kChunkBytes;
  SpooledFile file{.start = reserved_, .size = size, .chunk_has_data = std::vector<bool>(chunks)};
  reserved_ += size;
  return file;
}

void Spool::write(SpooledFile& file, std::uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, SpooledFile::kChunkBytes - offset % SpooledFile::kChunkBytes);
    if (!all_zeros(part)) {
      write_at(file_.get(), part, file.start + offset);
      file.chunk_has_data.at(offset / SpooledFile::kChunkBytes) = true;
    }
    offset += part.size();
    bytes.remove_prefix(part.size());
  }
}

void Spool::read(const SpooledFile& file, std::uint64_t offset, std::span<char> into) const {
  const std::uint64_t written = file_size(file_.get());
  const std::uint64_t start = std::min(file.start + offset, written);
  const std::size_t stored = std::min<std::uint64_t>(into.size(), written - start);
  read_at(file_.get(), into.first(stored), start);
  std::ranges::fill(into.subspan(stored), '\0');
}

}  // namespace tercet::sandbox
