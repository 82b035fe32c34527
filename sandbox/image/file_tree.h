#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "image/spool.h"

namespace tercet::sandbox {

struct Attributes {
  std::uint32_t mode = S_IFDIR | 0755;  // with the file's type
  std::uint32_t user = 0;
  std::uint32_t group = 0;
  std::int64_t modified_seconds = 0;
  std::uint32_t modified_nanoseconds = 0;
  std::map<std::string, std::string> xattrs;
};

// An inode. Hard links share one.
struct FileNode {
  struct Child {
    std::shared_ptr<FileNode> node;
    std::size_t layer = 0;  // the last one that wrote this name, or anything below it
  };

  Attributes attributes;
  SpooledFile contents;
  std::string link_target;
  std::uint32_t device_major = 0;
  std::uint32_t device_minor = 0;
  std::map<std::string, Child> children;
  std::size_t cleared_in_layer = 0;  // spares repeated whiteouts from walking the same folders again

  bool is(std::uint32_t type) const { return (attributes.mode & S_IFMT) == type; }
};

// The files that an image's layers leave, one upon another. It is all in memory, so no path reaches the host.
// Bad input throws Fault::invalid.
class FileTree {
 public:
  static constexpr std::size_t kMaxPathBytes = 4095;
  static constexpr std::size_t kMaxNameBytes = 255;
  static constexpr std::size_t kMaxDepth = 256;
  static constexpr std::size_t kMaxEntries = 5'000'000;
  static constexpr std::size_t kMaxMetadataBytes = std::size_t{1} << 30;  // names, link targets and xattrs

  // Whiteouts hide what earlier layers wrote, never what their own layer does.
  void start_layer() { ++layer_; }
  // Takes whiteouts too. A folder put on a folder changes its attributes; anything else replaces what was there.
  void add(std::string_view path, FileNode node);
  void add_hard_link(std::string_view path, std::string_view target);

  const FileNode& root() const { return root_; }

 private:
  using Names = std::vector<std::string>;
  enum class Walk : std::uint8_t { create, find, find_in_lower_layers };

  FileNode* parent_of(const Names& path, Walk walk);
  bool apply_whiteout(const Names& path);
  void place(const Names& path, std::shared_ptr<FileNode> node);
  void remove_lower_children(FileNode& folder) const;
  void count_entry(std::size_t metadata_bytes);

  FileNode root_;
  std::map<std::string, std::shared_ptr<FileNode>> aufs_links_;
  std::size_t layer_ = 0;
  std::size_t entries_ = 0;
  std::size_t metadata_bytes_ = 0;
};

}  // namespace tercet::sandbox
