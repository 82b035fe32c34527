#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/fd.h"

struct archive;
struct archive_entry;

namespace tercet::sandbox {

using ArchiveHandle = std::unique_ptr<archive, int (*)(archive*)>;

// A file's bytes, decompressed if they are gzip, zstd, xz or bzip2. Damage throws Fault::invalid.
class Decompressor {
 public:
  explicit Decompressor(const std::filesystem::path& path);
  std::string_view next();  // valid until the next call; empty at the end

 private:
  Fd file_;
  ArchiveHandle reader_;
  bool ended_ = false;
};

// The entries of an uncompressed tar stream. Damage throws Fault::invalid.
class TarReader {
 public:
  using Source = std::function<std::string_view()>;
  struct Piece {
    std::uint64_t offset = 0;
    std::string_view bytes;  // empty after the last
  };

  explicit TarReader(Source source);
  TarReader(const TarReader&) = delete;
  TarReader& operator=(const TarReader&) = delete;

  archive_entry* next_entry();  // null at the end
  Piece next_piece();           // of the current entry's contents, without a sparse file's holes

 private:
  [[noreturn]] void fail() const;

  Source source_;
  std::exception_ptr source_failure_;  // must not unwind through libarchive
  ArchiveHandle reader_;
  std::uint64_t entry_size_ = 0;
};

// Writes a tar file, or the cpio format that Linux unpacks as its initramfs. Everything belongs to root.
class ArchiveWriter {
 public:
  enum class Format : std::uint8_t { cpio, tar };

  ArchiveWriter(const std::filesystem::path& path, Format format);
  void add(const std::string& name, unsigned mode, std::string_view contents = {}, std::uint64_t device = 0);
  // A file, a folder or a symbolic link of the host, with its mode and time.
  void add_copy(const std::string& name, const std::filesystem::path& source, const struct stat& status);
  void finish();

 private:
  void begin_entry(const std::string& name, const struct stat& status, const std::string& link = "");
  void write(std::string_view bytes);
  void require(bool succeeded) const;

  std::filesystem::path path_;
  Fd file_;
  ArchiveHandle writer_;
};

}  // namespace tercet::sandbox
