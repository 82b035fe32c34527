#include "manager/guest_disk.h"

#include <unistd.h>

#include <array>
#include <cstring>

#include "common/error.h"
#include "common/tool.h"

namespace tercet::sandbox {
namespace {

constexpr Range kModulesPartition{kMiB, 1023 * kMiB};

std::uint64_t whole_mebibytes(std::uint64_t bytes) { return (bytes + kMiB - 1) / kMiB * kMiB; }

// A master boot record for 4 KiB sectors.
std::string partition_table(const std::array<Range, 3>& partitions) {
  constexpr std::size_t kFirstEntry = 446;
  constexpr std::size_t kEntryBytes = 16;
  constexpr char kLinuxPartition = '\x83';
  std::string sector(kPageBytes, '\0');
  char* entry = &sector[kFirstEntry];
  for (const Range& partition : partitions) {
    const std::array sectors{static_cast<std::uint32_t>(partition.start / kPageBytes),
                             static_cast<std::uint32_t>(partition.length / kPageBytes)};
    entry[4] = kLinuxPartition;
    std::memcpy(entry + 8, sectors.data(), sizeof(sectors));
    entry += kEntryBytes;
  }
  sector.replace(510, 2, "\x55\xaa");
  return sector;
}

// Formats a sparse file, and keeps the few pages of it that are not zero.
void add_empty_ext4(ExtentMap& disk, Range partition, const std::shared_ptr<Layer>& draft, const LayerStore& store) {
  const std::filesystem::path path = store.scratch_path();
  const Layer scratch(path, 0);
  checked(truncate(path.c_str(), static_cast<off_t>(partition.length)), "size a new disk");
  constexpr const char* kFeatures =
      "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,dir_nlink,"
      "extra_isize,metadata_csum";
  // Features are named, since the host's defaults may be too new for the guest's kernel. Nothing is left for the
  // guest to zero lazily, as each sandbox would store those zeros.
  run_tool({.arguments = {require_program("mke2fs", "e2fsprogs"), "-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256",
                          "-i", "8192", "-m", "0", "-O", kFeatures, "-E",
                          "lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0", path}});

  std::array<char, kPageBytes> page{};
  for (off_t at = 0; (at = lseek(scratch.fd(), at, SEEK_DATA)) >= 0;) {
    at -= at % static_cast<off_t>(kPageBytes);
    for (const off_t end = lseek(scratch.fd(), at + static_cast<off_t>(kPageBytes) - 1, SEEK_HOLE); at < end;
         at += kPageBytes) {
      read_at(scratch.fd(), page, at);
      if (page != decltype(page){})
        disk.assign({{partition.start + at, kPageBytes}, draft, draft->append({page.data(), page.size()})});
    }
  }
}

}  // namespace

Snapshot new_guest_disk(const Shape& shape, const std::shared_ptr<Layer>& image, const LayerStore& store) {
  const Range image_partition{kModulesPartition.end(), whole_mebibytes(image->size())};
  const Range writable{image_partition.end(), shape.disk_mib * kMiB};
  Snapshot snapshot{.shape = shape, .disk_bytes = writable.end()};
  const std::shared_ptr<Layer> draft = store.draft();
  snapshot.disk.assign(
      {{0, kPageBytes}, draft, draft->append(partition_table({kModulesPartition, image_partition, writable}))});
  snapshot.disk.assign({{image_partition.start, image->size()}, image, 0});
  add_empty_ext4(snapshot.disk, writable, draft, store);
  return snapshot;
}

Snapshot empty_file_system(int size_mib, const LayerStore& store) {
  Snapshot files{.disk_bytes = size_mib * kMiB};
  add_empty_ext4(files.disk, {0, files.disk_bytes}, store.draft(), store);
  return files;
}

Range append_partition(Snapshot& whole, const Snapshot& part) {
  const Range range{whole_mebibytes(whole.disk_bytes), whole_mebibytes(part.disk_bytes)};
  if (range.end() > kLargestGuestDisk)
    throw Error(Fault::invalid, "a sandbox's image, disk and drives may come to at most 8 TiB");
  for (Extent extent : part.disk.extents()) {
    extent.start += range.start;
    whole.disk.assign(extent);
  }
  whole.disk_bytes = range.end();
  return range;
}

void insert_modules(Snapshot& disk, const std::shared_ptr<Layer>& modules) {
  if (modules->size() > kModulesPartition.length)
    throw Error(Fault::invalid, "the guest kernel's modules exceed 1023 MiB");
  disk.disk.assign({{kModulesPartition.start, modules->size()}, modules, 0});
}

}  // namespace tercet::sandbox
