#pragma once

#include <atomic>
#include <vector>

#include "common/fd.h"
#include "tls/openssl.h"

namespace tercet::sandbox {

// TLS on one socket, which it does not own. Its clear text is relayed to a socket pair, so that whatever polls, reads
// and shuts down plain sockets works on it unchanged.
class TlsSession {
 public:
  TlsSession(SSL_CTX* context, int socket);

  SSL* ssl() const { return ssl_.get(); }
  void shake_hands(Deadline deadline);  // Fault::unavailable

  // Returns the user's end of the pair.
  Fd open();
  // Runs until the user has closed that end and the rest is sent, or for `patience` after, or until the socket breaks.
  void relay(Clock::duration patience) noexcept;
  // Before the user closes: the rest gets only a moment, and the peer is not told that all is complete.
  void break_off() { broken_off_ = true; }

 private:
  struct Lane {
    std::vector<char> buffer = std::vector<char>(SSL3_RT_MAX_PLAIN_LENGTH);
    std::span<char> held;
    bool ended = false;
  };

  short awaited_events(int result) const;  // throws if the session has failed
  bool move_inward();
  bool move_outward();
  void run(Clock::duration patience);

  int socket_;
  OpenSsl<SSL> ssl_;
  Fd clear_;
  Lane inward_;
  Lane outward_;
  bool end_sent_ = false;
  int socket_events_ = 0;
  int clear_events_ = 0;
  std::atomic<bool> broken_off_ = false;
};

}  // namespace tercet::sandbox
