#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

// What the server and the library that it preloads into QEMU agree on. A later server must still speak this to the
// machines that it adopts.
namespace tercet::sandbox {

// The descriptors that QEMU starts with, after the standard three.
enum VmmDescriptor : std::uint8_t {
  kPreloadFd = 3,
  kMapperFd,
  kQmpFd,
  kAgentFd,
  kIncomingFd,
  kKvmFd,
  kKernelFd,
  kInitramfsFd,
  kTapFd,
  kGuardLibraryFd,
  kGuardRulesFd,
  kTetherFd,
  kVmmDescriptorCount,
};

// One packet on the mapper's socket, cut after `count` mappings. It is answered with an errno. A packet with no
// mappings tells the VMM to outlive the server.
struct MapRequest {
  using Files = std::array<int, 2>;  // sent with it: the one to map, and maybe one to hold open meanwhile

  struct Mapping {
    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t offset;
  };

  std::uint64_t count = 0;
  std::array<Mapping, 1024> mappings;

  std::size_t bytes() const { return sizeof(count) + count * sizeof(Mapping); }
};

std::string_view qemu_preload_library();

}  // namespace tercet::sandbox
