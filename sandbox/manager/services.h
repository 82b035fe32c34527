#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "manager/admission.h"
#include "manager/booter.h"
#include "manager/catalog.h"
#include "manager/manager.h"
#include "manager/spare_pool.h"

namespace tercet::sandbox {

// What one state folder's sandboxes and templates share, in the order in which it is set up.
struct Services {
  explicit Services(ManagerOptions given);

  Fd folder_lock;
  const ManagerOptions options;
  Admission admission;
  std::unique_ptr<Catalog> own_catalog;  // unless it is a fleet's
  Catalog& catalog;
  LayerStore store;
  Booter booter;
  std::unique_ptr<Network> network;
  std::unique_ptr<Hypervisor> hypervisor;
  std::unique_ptr<SparePool> spares;  // made after adoption
  std::mutex naming;                  // held from reading a built template's entries to changing them
  std::atomic<std::uint64_t> crashes = 0;
};

// Fault::conflict if it is in use. The folder of a single server and that of a fleet's member are not interchangeable.
Fd lock_state_folder(const std::filesystem::path& state, bool for_member);
inline constexpr const char* kMemberFile = "member1";  // the digit is the version of a member's folder

void check_shape(const Shape& shape);

}  // namespace tercet::sandbox
