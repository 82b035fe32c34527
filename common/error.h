#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tercet {

// What the caller can do about a failure. A server maps each kind to a status.
enum class Fault : std::uint8_t {
  invalid,      // the request or its input is wrong
  not_found,    // no such sandbox, snapshot, template, image or run
  conflict,     // not in this state
  no_space,     // the host's disk is full
  unavailable,  // a guest, a tool or a server did not answer; a retry may work
  corrupt,      // stored data failed its checksum, or has an unknown version
  internal,
  busy,  // there is no room for it now; a later try may work
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// Throws "cannot STEP: <errno's text>". A full disk or quota is Fault::no_space.
[[noreturn]] void throw_errno(const std::string& step);

// Returns a system call's result, or throws if it is negative.
template <class Result>
Result checked(Result result, const char* step) {
  if (result < 0) throw_errno(step);
  return result;
}

}  // namespace tercet
