#pragma once

#include <cstdint>
#include <string_view>

// What the server and a machine's keeper agree on. A later server must still find these in the keepers that it adopts.
namespace tercet::sandbox {

// The keeper's descriptors, after the standard three.
enum KeeperFd : std::uint8_t {
  kKeeperProgram = 3,
  kKeeperSocket = 4,  // gets the VMM's process id as one packet, and then sends parcels
  kKeptJail = 5,      // the jail's file system, mounted nowhere
  kKeeperTether = 6,  // in a fleet
  // A parcel with one of these labels is kept under that number. A served file's journal follows its device.
  kKeptDisk = 16,
  kKeptChanges = 18,
  kKeptMemory = 20,
  kKeptOrigin = 22,
};

inline constexpr unsigned char kOutliveServer = 0;  // a parcel's label

std::string_view firecracker_keeper_program();

}  // namespace tercet::sandbox
