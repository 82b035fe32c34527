#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <utility>

#include "vm/firecracker/jail.h"
#include "vm/shape.h"

namespace tercet::sandbox {

using FirecrackerRelease = std::pair<int, int>;  // major and minor
inline constexpr FirecrackerRelease kOldestFirecracker{1, 12};
inline constexpr FirecrackerRelease kNewestFirecracker{1, 16};

// From a version such as "1.12.1". {0, 0} if it is none.
FirecrackerRelease release_of(const std::string& version);

// The names in a jail. Snapshots hold those of the disk and the vsock.
namespace jailed {
inline constexpr const char* kKernel = "vmlinux";
inline constexpr const char* kInitramfs = "initramfs";
inline constexpr const char* kDisk = "disk";
inline constexpr const char* kMemory = "memory";
inline constexpr const char* kChanges = "changes";
inline constexpr const char* kDevices = "devices";
inline constexpr const char* kVsock = "vsock";
}  // namespace jailed

// Every request that we make of Firecracker. A refusal, or no answer in time, is Fault::unavailable.
class FirecrackerApi {
 public:
  // A request is given up, though Firecracker may still carry it out, once `stalled` is true.
  FirecrackerApi(const Jail& jail, FirecrackerRelease release, std::function<bool()> stalled)
      : jail_(jail), release_(std::move(release)), stalled_(std::move(stalled)) {}

  bool listens() const;
  void boot(const Shape& shape, bool with_disk) const;  // without a disk it is a trial, whose kernel says more
  void load_snapshot() const;                           // and runs it
  void create_snapshot(const Shape& shape, bool whole) const;
  void set_paused(bool paused) const;
  bool paused() const;

 private:
  std::string request(const char* method, const std::string& path, const std::string& body,
                      std::chrono::seconds extra_time = {}) const;

  const Jail& jail_;
  FirecrackerRelease release_;
  std::function<bool()> stalled_;
};

}  // namespace tercet::sandbox
