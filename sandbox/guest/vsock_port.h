#pragma once

namespace tercet::sandbox {

// With this variable on the kernel's command line, the agent listens on a vsock port instead of the serial port.
inline constexpr const char* kVsockVariable = "TERCET_VSOCK";
inline constexpr unsigned kAgentVsockPort = 52;

}  // namespace tercet::sandbox
