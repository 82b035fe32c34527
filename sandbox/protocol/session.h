#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "protocol/byte_queue.h"
#include "protocol/multiplexer.h"

// How the two ends find each other again after a break at any byte. There is no I/O here.
//
// The host sends a frame's worth of zeros and a greeting. The guest drops what it had not yet sent, and answers with
// the greeting's nonce and a welcome. The host skips all that comes before that nonce. Each names how much of the
// other's log it has, and the other goes on from there.
namespace tercet::sandbox::wire {

// A snapshot holds the agent that it was taken with, so a host must speak every version up to its own.
inline constexpr std::uint32_t kVersion = 1;
inline constexpr std::size_t kNonceSize = 16;

// What makes one guest differ from the others that were restored from the same memory.
struct Identity {
  std::int64_t time_ns = 0;  // since 1970
  std::string entropy;
  std::string hostname;
  std::string machine_id;     // used only with a new hostname
  std::uint32_t address = 0;  // in network byte order

  static auto fields(auto& self) {
    return std::tie(self.time_ns, self.entropy, self.hostname, self.machine_id, self.address);
  }
};

// What both ends do: send their part of the handshake, and then their log.
class SessionEnd {
 public:
  Multiplexer& streams() { return streams_; }
  bool established() const { return established_; }
  std::string_view outgoing() const;
  void sent(std::size_t count);

 protected:
  Multiplexer streams_;
  ByteQueue incoming_;
  ByteQueue handshake_;
  bool established_ = false;
  std::uint64_t session_ = 0;
};

class HostSession : public SessionEnd {
 public:
  // Forgets every stream. The next greeting makes the guest do the same.
  void restart(std::uint64_t session);
  // Changes whenever the streams are forgotten.
  std::uint64_t generation() const { return generation_; }

  void disconnect();
  void greet(const std::string& nonce, const Identity& identity);
  // Throws Violation. Then only a restart helps.
  void receive(std::string_view bytes);
  // For a greeting that waited long. Call it on becoming established, before anything more is sent.
  void correct_clock(std::int64_t time_ns);

 private:
  bool skip_to_nonce();
  void accept_welcome(const Frame& frame);
  void forget_streams();

  std::string nonce_;  // empty once found
  std::uint64_t generation_ = 0;
};

class GuestSession : public SessionEnd {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_identity(const Identity& identity) = 0;
    virtual void on_clock(std::int64_t time_ns) = 0;
    virtual void on_streams_lost() = 0;  // just before they are forgotten
    virtual void on_stream(StreamId id) = 0;
  };

  void receive(std::string_view bytes, Listener& listener);

 private:
  void accept_greeting(const Frame& frame, Listener& listener);
};

}  // namespace tercet::sandbox::wire
