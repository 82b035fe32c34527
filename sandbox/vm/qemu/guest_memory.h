#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "common/fd.h"
#include "snapshot/extents.h"

namespace tercet::sandbox {

// A guest's RAM inside its VMM: layers mapped privately, so a page that the guest has written is an anonymous one.
class GuestMemory {
 public:
  // `mapper` is a socket to the library inside the VMM. `memory` is in the VMM's address space.
  GuestMemory(pid_t vmm, Fd mapper, Range memory);

  void outlive_server();

  // Makes the RAM read as `contents`, which must cover every page that is not zero. The guest must stand still.
  // If closing `brake` would let it run, the VMM keeps that open while it maps, in case we are killed.
  // A failure leaves the RAM in an unknown state.
  void map(const ExtentMap& contents, int brake = -1);
  // Leaves out of the next save() what the guest has freed and not written again. The guest may run.
  void forget_freed();
  // Appends the changed pages to a draft, and returns the whole RAM's extents. The guest must stand still.
  ExtentMap save(const std::shared_ptr<Layer>& draft);
  // The pages that are still clean are also found in these extents, which the next save() builds on.
  void rebase(const ExtentMap& stored) { clean_ = stored; }
  // For a VMM that another server started: whatever it does not map as `head` says counts as changed.
  void adopt(const ExtentMap& head);

 private:
  // Looking takes milliseconds, and a guest reports only every two seconds.
  static constexpr std::chrono::seconds kFreedInterval{1};

  struct Area : Range {
    ino_t inode = 0;  // 0 where no layer is mapped
    std::uint64_t offset = 0;
  };

  std::vector<Area> areas() const;
  std::vector<Range> changed_ranges() const;
  void map_extents(const std::vector<Extent>& extents, int brake);
  void await_mapper();

  pid_t vmm_;
  Fd mapper_;
  Range memory_;
  ExtentMap mapped_;
  ExtentMap clean_;
  std::vector<Range> unaccounted_;
  Deadline next_look_for_freed_ = Clock::now() + kFreedInterval;
};

}  // namespace tercet::sandbox
