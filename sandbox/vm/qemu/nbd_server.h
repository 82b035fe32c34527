#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>

#include "common/fd.h"
#include "snapshot/disk.h"
#include "vm/shape.h"

namespace tercet::sandbox {

// Serves one Disk to one QEMU, over the Network Block Device protocol on a Unix socket.
class NbdServer {
 public:
  // Every export has this size, so that QEMU can start before its disk is known. Past the disk's end, writes fail.
  static constexpr std::uint64_t kExportBytes = kLargestGuestDisk;

  NbdServer(const std::filesystem::path& socket, std::shared_ptr<Disk> disk);
  ~NbdServer();

  void insert(std::shared_ptr<Disk> disk);  // without one, it reads as zeros

 private:
  void accept_clients();
  void serve_requests(int client);
  std::uint32_t transfer(bool is_write, std::span<char> bytes, std::uint64_t start);

  Fd listener_;
  std::mutex mutex_;
  std::shared_ptr<Disk> disk_;
  Fd client_;
  std::stop_source stop_;  // also ends a read that waits for S3
  std::thread thread_;
};

}  // namespace tercet::sandbox
