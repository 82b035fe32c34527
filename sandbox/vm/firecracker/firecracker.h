#pragma once

#include <memory>

#include "vm/choice.h"

namespace tercet::sandbox {

// Fault::unavailable, with the reason, if this host cannot run Firecracker.
std::unique_ptr<Hypervisor> open_firecracker(const HypervisorOptions& options, Network& network, LayerStore& store);

}  // namespace tercet::sandbox
