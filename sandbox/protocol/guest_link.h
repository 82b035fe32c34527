#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "common/fd.h"
#include "protocol/usage.h"

namespace tercet::sandbox {

// Given to the guest on every attachment, with the time and fresh entropy.
struct GuestIdentity {
  std::string hostname;
  std::string address;  // dotted IPv4 in the guests' network
};

// One flow-controlled byte stream to the guest. One thread may read while another writes.
// Calls wait while the link is detached, and throw Fault::unavailable once the stream is lost.
class GuestStream {
 public:
  virtual ~GuestStream() = default;
  // Nothing at the deadline, and 0 at the end.
  virtual std::optional<std::size_t> read(std::span<char> into, Deadline deadline) = 0;
  virtual void write(std::string_view bytes, Deadline deadline) = 0;
  // Waits until it can take something, and returns how much: 0 at the deadline.
  virtual std::size_t write_some(std::string_view bytes, Deadline deadline) = 0;
  virtual void close_write() = 0;
  virtual void abort() = 0;  // from any thread; wakes the others
};

// The host's end of the one connection to a guest's agent. Thread-safe. It outlives VMM processes.
class GuestLink {
 public:
  enum class Streams : std::uint8_t {
    keep,   // the guest is exactly as it was when detached, so streams go on by offset
    reset,  // it is new, a fork, or gone back to a snapshot. Its processes live on, but every stream is lost
  };

  GuestLink();
  ~GuestLink();
  GuestLink(const GuestLink&) = delete;
  GuestLink& operator=(const GuestLink&) = delete;

  // Queues the greeting and returns, so that it is waiting when the guest starts. Replaces any earlier socket.
  // A packet socket is a supplier: each of its parcels is a new connection to the guest, over which the streams go on.
  void attach(Fd socket, const GuestIdentity& identity, Streams streams);
  // Until the guest has applied its identity, clock and entropy. Fault::unavailable at the deadline or a hang-up.
  void await_ready(Deadline deadline);
  void detach();  // leaves no thread, and no buffer that is not needed
  void close();   // for good: every stream is lost
  bool closed() const;

  GuestUsage usage(Deadline deadline);
  void sync_disk(Deadline deadline);
  // Connects to a TCP port inside the guest. Fault::unavailable if nothing listens.
  std::unique_ptr<GuestStream> dial(std::uint16_t port, Deadline deadline);
  // A new stream to the agent, for a GuestCall. It may outlive the link.
  std::unique_ptr<GuestStream> open();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace tercet::sandbox
