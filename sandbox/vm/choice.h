#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "vm/hypervisor.h"

namespace tercet::sandbox {

struct HypervisorOptions {
  std::string hypervisor;  // "qemu", "firecracker", or "auto": Firecracker if it works here
  std::filesystem::path machines;
  std::filesystem::path cache;
  std::string accelerator;
  std::function<GuestSystem()> guest_system;
  Progress progress;  // is told the choice, unless QEMU was asked for
};

// "qemu" or "firecracker"
std::string hypervisor_name(const MachineKind& kind);

std::unique_ptr<Hypervisor> open_hypervisor(const HypervisorOptions& options, Network& network, LayerStore& store);

}  // namespace tercet::sandbox
