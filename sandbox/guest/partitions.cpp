#include "guest/partitions.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mount.h>

#include <linux/blkpg.h>

#include <array>
#include <cstdint>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox::agent {
namespace {

constexpr long long kTableSectorBytes = 4096;
constexpr std::uint64_t kTableOffset = 446;

struct TableEntry {
  std::array<char, 8> kind_and_geometry;
  std::uint32_t start;
  std::uint32_t length;
};

}  // namespace

void correct_partitions(const char* disk) {
  const Fd device = open_file(disk, O_RDONLY);
  int sector_bytes = 0;
  checked(ioctl(device.get(), BLKSSZGET, &sector_bytes), "ask for the disk's sector size");
  if (sector_bytes == kTableSectorBytes) return;

  std::array<TableEntry, 4> table{};
  read_at(device.get(), {reinterpret_cast<char*>(table.data()), sizeof(table)}, kTableOffset);
  for (const int operation : {BLKPG_DEL_PARTITION, BLKPG_ADD_PARTITION}) {
    int number = 0;
    for (const TableEntry& entry : table) {
      blkpg_partition partition{entry.start * kTableSectorBytes, entry.length * kTableSectorBytes, ++number};
      blkpg_ioctl_arg request{.op = operation, .datalen = sizeof(partition), .data = &partition};
      if (entry.length > 0) checked(ioctl(device.get(), BLKPG, &request), "move a partition");
    }
  }
}

}  // namespace tercet::sandbox::agent
