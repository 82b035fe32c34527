#pragma once

#include <fcntl.h>

#include <csignal>
#include <filesystem>

#include "common/error.h"
#include "common/fd.h"

// A fleet's server and its watchdog hold a named pipe open for writing, and each VMM holds it for reading. Should both
// die, the kernel itself stops the VMMs.
namespace tercet::sandbox {

inline std::filesystem::path tether_path(const std::filesystem::path& state) { return state / "tether"; }

// For a VMM to inherit. None if the server is no member of a fleet.
inline Fd open_tether(const std::filesystem::path& state) {
  return std::filesystem::exists(tether_path(state)) ? open_file(tether_path(state), O_RDONLY | O_NONBLOCK) : Fd();
}

inline void tie_tether(const Fd& tether, pid_t vmm) {
  if (!tether) return;
  checked(fcntl(tether.get(), F_SETOWN, vmm), "tether a VMM");
  checked(fcntl(tether.get(), F_SETSIG, SIGSTOP), "tether a VMM");
  checked(fcntl(tether.get(), F_SETFL, O_NONBLOCK | O_ASYNC), "tether a VMM");
}

}  // namespace tercet::sandbox
