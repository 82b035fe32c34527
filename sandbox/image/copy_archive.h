#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "image/archive.h"

namespace tercet::sandbox {

// An entry of an archive for COPY. Its paths are relative and clean; the archive's root is the empty one.
struct CopiedEntry {
  std::string path;
  std::uint32_t mode = 0;  // with the type: a file, a folder or a symbolic link
  std::uint64_t size = 0;
  std::int64_t modified_s = 0;
  std::string link;  // a symbolic link's text, or the entry that a file is a hard link to
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
};

// Reads a tar file, compressed or not. Fault::invalid, naming the entry, if it is unfit or has more than `most_bytes`.
void read_copy_archive(const std::filesystem::path& archive, std::uint64_t most_bytes,
                       const std::function<void(const CopiedEntry&, TarReader& contents)>& take);

// As CopiedEntry has it. Fault::invalid if it has a "..".
std::string clean_relative_path(std::string_view path);

}  // namespace tercet::sandbox
