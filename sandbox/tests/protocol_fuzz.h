#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tercet::sandbox::wire {

struct FuzzOutcome {
  std::size_t replies = 0;
  bool refused = false;
};

// Gives the host these bytes as a guest's answer to its greeting, in pieces whose size the first byte sets, and reads
// every reply on its streams. Anything but a Violation is a fault, and aborts.
FuzzOutcome feed_host(std::string_view input);

// What an honest guest sends, with every kind of frame and reply.
std::string honest_guest_input();

}  // namespace tercet::sandbox::wire

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
