#include "image/layer.h"

#include <archive_entry.h>

#include "common/error.h"
#include "common/sha256.h"
#include "image/archive.h"
#include "image/erofs_writer.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kMaxBytesAfterLastEntry = std::uint64_t{64} << 20;

std::uint32_t number_up_to(std::int64_t value, std::int64_t limit, const char* what) {
  if (value < 0 || value > limit)
    throw Error(Fault::invalid, std::string(what) + " " + std::to_string(value) + " is out of range");
  return static_cast<std::uint32_t>(value);
}

std::map<std::string, std::string> read_xattrs(archive_entry* entry) {
  std::map<std::string, std::string> xattrs;
  const char* name = nullptr;
  const void* value = nullptr;
  std::size_t size = 0;
  archive_entry_xattr_reset(entry);
  while (archive_entry_xattr_next(entry, &name, &value, &size) == 0) {
    // The guest's root is an overlay, which would take its own attributes for orders.
    if (!is_linux_xattr(name) || std::string_view(name).starts_with("trusted.overlay.")) continue;
    xattrs[name] = size > 0 ? std::string(static_cast<const char*>(value), size) : "";
  }
  require_xattrs_fit(xattrs);
  return xattrs;
}

FileNode read_node(archive_entry* entry, TarReader& tar, Spool& spool) {
  constexpr std::int64_t kMaxId = 0xfffffffe;
  FileNode node{.attributes = {.mode = archive_entry_mode(entry),
                               .user = number_up_to(archive_entry_uid(entry), kMaxId, "the owner"),
                               .group = number_up_to(archive_entry_gid(entry), kMaxId, "the group"),
                               .modified_seconds = archive_entry_mtime(entry),
                               .modified_nanoseconds = static_cast<std::uint32_t>(archive_entry_mtime_nsec(entry)),
                               .xattrs = read_xattrs(entry)}};
  if (node.is(S_IFREG)) {
    node.contents = spool.reserve(archive_entry_size(entry));
    for (auto piece = tar.next_piece(); !piece.bytes.empty(); piece = tar.next_piece())
      spool.write(node.contents, piece.offset, piece.bytes);
  } else if (node.is(S_IFLNK)) {
    node.attributes.mode |= 0777;  // as on Linux, whatever system wrote the layer
    if (const char* target = archive_entry_symlink(entry)) node.link_target = target;
  } else if (node.is(S_IFCHR) || node.is(S_IFBLK)) {
    node.device_major = number_up_to(static_cast<std::int64_t>(archive_entry_rdevmajor(entry)), 0xfff, "the device");
    node.device_minor = number_up_to(static_cast<std::int64_t>(archive_entry_rdevminor(entry)), 0xfffff, "the device");
  } else if (!node.is(S_IFDIR) && !node.is(S_IFIFO)) {
    throw Error(Fault::invalid, "it is of no known type");
  }
  return node;
}

}  // namespace

std::string apply_layer(const std::filesystem::path& layer, FileTree& tree, Spool& spool) {
  Decompressor source(layer);
  Sha256 hash;
  const auto next_block = [&] {
    const std::string_view block = source.next();
    hash.add(block);
    return block;
  };
  TarReader tar(next_block);
  tree.start_layer();
  while (archive_entry* entry = tar.next_entry()) {
    const std::string path = archive_entry_pathname(entry);
    try {
      if (const char* target = archive_entry_hardlink(entry))
        tree.add_hard_link(path, target);
      else
        tree.add(path, read_node(entry, tar, spool));
    } catch (const Error& error) {
      throw Error(error.fault(), "at " + in_quotes(path) + ": " + error.what());
    }
  }
  std::uint64_t padding = 0;
  while (const std::size_t size = next_block().size()) {
    padding += size;
    if (padding > kMaxBytesAfterLastEntry) throw Error(Fault::invalid, "over 64 MiB follow its last entry");
  }
  return hash.finish();
}

}  // namespace tercet::sandbox
