// The format is the kernel's fs/erofs/erofs_fs.h. The disk holds the superblock, then every inode, then whole blocks
// of data. After an inode come its xattrs, and then the last partial block of its data or, for a sparse file, a table
// of its chunks.
#include "image/erofs_writer.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

static_assert(std::endian::native == std::endian::little, "these structures are written as they lie in memory");

constexpr std::uint64_t kErofsBlockBytes = 4096;
constexpr std::uint64_t kSuperblockOffset = 1024;
constexpr std::uint64_t kInodeSlotBytes = 32;  // an inode's number is its offset in these
constexpr std::uint64_t kChunkBytes = SpooledFile::kChunkBytes;
constexpr std::uint32_t kHoleAddress = 0xffffffff;
constexpr std::uint32_t kFeatureChunkedFiles = 4;
constexpr std::size_t kXattrHeaderBytes = 12;
constexpr std::size_t kMaxXattrBytes = std::size_t{128} * 1024;

struct Superblock {
  std::uint32_t magic = 0xe0f5e1e2;
  std::uint32_t checksum = 0;
  std::uint32_t compatible_features = 2;  // inodes hold modification times
  std::uint8_t block_bits = std::countr_zero(kErofsBlockBytes);
  std::uint8_t extra_slots = 0;
  std::uint16_t root_inode = 0;
  std::uint64_t inodes = 0;
  std::array<std::uint32_t, 3> build_time{};
  std::uint32_t blocks = 0;
  std::uint32_t first_metadata_block = 0;
  std::uint32_t first_shared_xattr_block = 0;
  std::array<char, 32> uuid_and_label{};
  std::uint32_t incompatible_features = 0;
  std::array<char, 44> unused{};
};
static_assert(sizeof(Superblock) == 128);

enum class DataLayout : std::uint8_t { blocks = 0, blocks_and_tail = 2, chunks = 4 };

struct DiskInode {
  std::uint16_t format;
  std::uint16_t xattr_words;
  std::uint16_t mode;
  std::uint16_t reserved;
  std::uint64_t size;
  std::uint32_t address;  // the first block, the device, or the size of chunks
  std::uint32_t serial;
  std::uint32_t user;
  std::uint32_t group;
  std::int64_t modified_seconds;
  std::uint32_t modified_nanoseconds;
  std::uint32_t links;
  std::array<char, 16> unused;
};
static_assert(sizeof(DiskInode) == 64);

struct [[gnu::packed]] DiskEntry {
  std::uint64_t inode;
  std::uint16_t name_offset;
  std::uint8_t type;
  std::uint8_t reserved;
};
static_assert(sizeof(DiskEntry) == 12);

struct XattrNamespace {
  std::string_view prefix;
  std::uint8_t index;
};
constexpr std::array<XattrNamespace, 5> kXattrNamespaces{
    {{"user.", 1}, {"system.posix_acl_access", 2}, {"system.posix_acl_default", 3}, {"trusted.", 4}, {"security.", 6}}};

const XattrNamespace* namespace_of(std::string_view name) {
  for (const XattrNamespace& space : kXattrNamespaces)
    if (name.starts_with(space.prefix) && space.prefix.ends_with('.') == (name.size() > space.prefix.size()))
      return &space;
  return nullptr;
}

template <class Plain>
void append_plain(std::string& bytes, const Plain& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

constexpr std::uint64_t aligned_to(std::uint64_t value, std::uint64_t unit) { return (value + unit - 1) / unit * unit; }

std::string encode_xattrs(const std::map<std::string, std::string>& xattrs) {
  std::string bytes(xattrs.empty() ? 0 : kXattrHeaderBytes, '\0');
  for (const auto& [name, value] : xattrs) {
    const XattrNamespace* space = namespace_of(name);
    if (space == nullptr || name.size() > 255 || value.size() > 0xffff)
      throw Error(Fault::invalid,
                  "the xattr " + in_quotes(name) + " is over the limit of 255 bytes in a name or 65535 in a value");
    append_plain(bytes, static_cast<std::uint8_t>(name.size() - space->prefix.size()));
    append_plain(bytes, space->index);
    append_plain(bytes, static_cast<std::uint16_t>(value.size()));
    bytes.append(name, space->prefix.size()).append(value);
    bytes.resize(aligned_to(bytes.size(), 4));
  }
  if (bytes.size() > kMaxXattrBytes) throw Error(Fault::invalid, "over the limit of 128 KiB of xattrs on a file");
  return bytes;
}

std::uint8_t entry_type(const FileNode& node) {
  constexpr std::array<std::uint32_t, 7> kTypes{S_IFREG, S_IFDIR, S_IFCHR, S_IFBLK, S_IFIFO, S_IFSOCK, S_IFLNK};
  return static_cast<std::uint8_t>(std::ranges::find(kTypes, node.attributes.mode & S_IFMT) - kTypes.begin() + 1);
}

class ErofsWriter {
 public:
  ErofsWriter(const Spool& spool, int disk) : spool_(spool), disk_(disk) {}

  void write(const FileNode& root) {
    list_inodes(root);
    std::uint64_t end = kSuperblockOffset + sizeof(Superblock);
    for (Inode& inode : inodes_) end = place(inode, end);
    next_block_ = aligned_to(end, kErofsBlockBytes) / kErofsBlockBytes;
    for (const Inode& inode : inodes_) write_inode(inode);

    const bool chunked = std::ranges::any_of(inodes_, [](const Inode& i) { return i.layout == DataLayout::chunks; });
    std::string superblock;
    append_plain(superblock, Superblock{.root_inode = static_cast<std::uint16_t>(inodes_[0].offset / kInodeSlotBytes),
                                        .inodes = inodes_.size(),
                                        .blocks = static_cast<std::uint32_t>(next_block_),
                                        .incompatible_features = chunked ? kFeatureChunkedFiles : 0});
    write_at(disk_, superblock, kSuperblockOffset);
    checked(ftruncate(disk_, static_cast<off_t>(next_block_ * kErofsBlockBytes)), "set the size of an image's disk");
  }

 private:
  struct Inode {
    const FileNode* node = nullptr;
    const FileNode* parent = nullptr;
    std::uint32_t links = 0;
    DataLayout layout = DataLayout::blocks;
    std::uint64_t size = 0;
    std::uint64_t offset = 0;
  };

  // Breadth first: the root must come early, and a folder's files are then neighbours.
  void list_inodes(const FileNode& root) {
    inodes_.push_back({.node = &root, .parent = &root, .links = 2});
    index_of_[&root] = 0;
    for (std::size_t next = 0; next < inodes_.size(); ++next) {
      const FileNode* folder = inodes_[next].node;
      for (const auto& [name, child] : folder->children) {
        const auto [known, is_new] = index_of_.try_emplace(child.node.get(), inodes_.size());
        if (is_new) inodes_.push_back({.node = child.node.get(), .parent = folder});
        ++inodes_[known->second].links;
        if (!child.node->is(S_IFDIR)) continue;
        ++inodes_[known->second].links;
        ++inodes_[next].links;
      }
    }
  }

  // Each block has its entries and then their names. Lookup is a binary search, with "." and ".." in their places.
  std::string encode_folder(const Inode& folder) const {
    std::vector<std::pair<std::string_view, const FileNode*>> entries{{".", folder.node}, {"..", folder.parent}};
    for (const auto& [name, child] : folder.node->children) entries.emplace_back(name, child.node.get());
    std::ranges::sort(entries);
    std::string bytes;
    for (std::size_t first = 0, last = 0; first < entries.size(); first = last) {
      for (std::size_t used = 0; last < entries.size(); ++last) {
        used += sizeof(DiskEntry) + entries[last].first.size();
        if (used > kErofsBlockBytes) break;
      }
      bytes.resize(aligned_to(bytes.size(), kErofsBlockBytes));
      std::string names;
      for (const auto& [name, node] : std::span(entries).subspan(first, last - first)) {
        const std::size_t name_offset = (last - first) * sizeof(DiskEntry) + names.size();
        append_plain(bytes, DiskEntry{.inode = inodes_[index_of_.at(node)].offset / kInodeSlotBytes,
                                      .name_offset = static_cast<std::uint16_t>(name_offset),
                                      .type = entry_type(*node)});
        names += name;
      }
      bytes += names;
    }
    return bytes;
  }

  // Chooses the inode's layout and its offset, at `start` or later. Returns where it ends.
  std::uint64_t place(Inode& inode, std::uint64_t start) const {
    const FileNode& node = *inode.node;
    inode.size = node.is(S_IFDIR) ? encode_folder(inode).size() : node.contents.size + node.link_target.size();
    std::uint64_t length = sizeof(DiskInode) + encode_xattrs(node.attributes.xattrs).size();
    const std::vector<bool>& chunks = node.contents.chunk_has_data;
    const std::uint64_t tail = inode.size % kErofsBlockBytes;
    if (inode.size >= kChunkBytes && std::ranges::find(chunks, false) != chunks.end()) {
      inode.layout = DataLayout::chunks;
      length += chunks.size() * sizeof kHoleAddress;
    } else if (tail > 0 && length + tail < kErofsBlockBytes) {
      inode.layout = DataLayout::blocks_and_tail;
      length += tail;
    }
    // Neither an inode nor its tail may cross into the next block.
    inode.offset = aligned_to(start, kInodeSlotBytes);
    if (inode.offset % kErofsBlockBytes + length >= kErofsBlockBytes)
      inode.offset = aligned_to(start, kErofsBlockBytes);
    return inode.offset + length;
  }

  std::uint32_t append_blocks(std::string_view bytes) {
    const std::uint64_t first = next_block_;
    write_at(disk_, bytes, first * kErofsBlockBytes);
    next_block_ += aligned_to(bytes.size(), kErofsBlockBytes) / kErofsBlockBytes;
    return static_cast<std::uint32_t>(first);
  }

  // Writes the whole blocks. Returns what follows the inode and its xattrs.
  std::string write_data(const Inode& inode) {
    const FileNode& node = *inode.node;
    const std::string listing = node.is(S_IFDIR) ? encode_folder(inode) : node.link_target;
    const auto read = [&](std::uint64_t offset, std::uint64_t count) -> std::string_view {
      if (!node.is(S_IFREG)) return std::string_view(listing).substr(offset, count);
      spool_.read(node.contents, offset, std::span(buffer_).first(count));
      return {buffer_.data(), count};
    };
    const bool chunked = inode.layout == DataLayout::chunks;
    const std::uint64_t tail = inode.layout == DataLayout::blocks_and_tail ? inode.size % kErofsBlockBytes : 0;
    std::string addresses;
    for (std::uint64_t offset = 0; offset < inode.size - tail; offset += kChunkBytes) {
      const bool hole = chunked && !node.contents.chunk_has_data[offset / kChunkBytes];
      const std::uint64_t count = std::min(kChunkBytes, inode.size - tail - offset);
      append_plain(addresses, hole ? kHoleAddress : append_blocks(read(offset, count)));
    }
    return chunked ? addresses : std::string(read(inode.size - tail, tail));
  }

  std::uint32_t address_field(const Inode& inode) const {
    const FileNode& node = *inode.node;
    if (node.is(S_IFCHR) || node.is(S_IFBLK))
      return (node.device_minor & 0xff) | (node.device_major << 8) | ((node.device_minor & ~0xffU) << 12);
    if (inode.layout == DataLayout::chunks) return std::countr_zero(kChunkBytes / kErofsBlockBytes);
    return inode.size > 0 ? static_cast<std::uint32_t>(next_block_) : 0;
  }

  void write_inode(const Inode& inode) {
    constexpr unsigned kExtendedInode = 1;
    const Attributes& attributes = inode.node->attributes;
    const std::string xattrs = encode_xattrs(attributes.xattrs);
    const std::size_t xattr_words = xattrs.empty() ? 0 : 1 + (xattrs.size() - kXattrHeaderBytes) / 4;
    std::string bytes;
    append_plain(bytes, DiskInode{.format = static_cast<std::uint16_t>(kExtendedInode |
                                                                       (static_cast<unsigned>(inode.layout) << 1)),
                                  .xattr_words = static_cast<std::uint16_t>(xattr_words),
                                  .mode = static_cast<std::uint16_t>(attributes.mode),
                                  .size = inode.size,
                                  .address = address_field(inode),
                                  .serial = static_cast<std::uint32_t>(index_of_.at(inode.node) + 1),
                                  .user = attributes.user,
                                  .group = attributes.group,
                                  .modified_seconds = attributes.modified_seconds,
                                  .modified_nanoseconds = attributes.modified_nanoseconds,
                                  .links = inode.links});
    write_at(disk_, bytes + xattrs + write_data(inode), inode.offset);
  }

  const Spool& spool_;
  int disk_;
  std::vector<Inode> inodes_;
  std::unordered_map<const FileNode*, std::size_t> index_of_;
  std::uint64_t next_block_ = 0;
  std::string buffer_ = std::string(kChunkBytes, '\0');
};

}  // namespace

void write_erofs(const FileNode& root, const Spool& spool, int disk) { ErofsWriter(spool, disk).write(root); }

bool is_linux_xattr(std::string_view name) { return namespace_of(name) != nullptr; }

void require_xattrs_fit(const std::map<std::string, std::string>& xattrs) { encode_xattrs(xattrs); }

}  // namespace tercet::sandbox
