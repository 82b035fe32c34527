#include "vm/choice.h"

#include "common/error.h"
#include "vm/firecracker/firecracker.h"
#include "vm/qemu/qemu.h"

namespace tercet::sandbox {

std::string hypervisor_name(const MachineKind& kind) { return kind.hypervisor.substr(0, kind.hypervisor.find('-')); }

std::unique_ptr<Hypervisor> open_hypervisor(const HypervisorOptions& options, Network& network, LayerStore& store) {
  if (options.hypervisor == "firecracker" || options.hypervisor == "auto") {
    try {
      std::unique_ptr<Hypervisor> firecracker = open_firecracker(options, network, store);
      options.progress("hypervisor: firecracker " + firecracker->kind().version +
                       " (unverified: its tests have not run on hardware KVM)");
      return firecracker;
    } catch (const Error& error) {
      const std::string obstacle = std::string("Firecracker cannot be used: ") + error.what();
      if (options.hypervisor != "auto" || error.fault() == Fault::no_space) throw Error(error.fault(), obstacle);
      options.progress("hypervisor: qemu (" + obstacle + ")");
    }
  } else if (options.hypervisor != "qemu") {
    throw Error(Fault::invalid, "the hypervisor must be auto, qemu or firecracker, not \"" + options.hypervisor + '"');
  }
  return open_qemu({.machines = options.machines,
                    .cache = options.cache,
                    .accelerator = options.accelerator,
                    .guest_system = options.guest_system},
                   network, store);
}

}  // namespace tercet::sandbox
