#include "tls/session.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace tercet::sandbox {
namespace {

int socket_of_bio(BIO* bio) { return *static_cast<const int*>(BIO_get_data(bio)); }

int finish_bio_call(BIO* bio, ssize_t count, int direction) {
  BIO_clear_retry_flags(bio);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
  if (count == 0) BIO_set_flags(bio, BIO_FLAGS_IN_EOF);
  return static_cast<int>(count);
}

// OpenSSL's own would raise SIGPIPE, and block unless the socket's mode were changed.
const BIO_METHOD* quiet_socket_method() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "socket");
    BIO_meth_set_read(made, [](BIO* bio, char* into, int room) {
      return finish_bio_call(bio, recv(socket_of_bio(bio), into, room, MSG_DONTWAIT), BIO_FLAGS_READ);
    });
    BIO_meth_set_write(made, [](BIO* bio, const char* bytes, int count) {
      return finish_bio_call(bio, send(socket_of_bio(bio), bytes, count, MSG_DONTWAIT | MSG_NOSIGNAL), BIO_FLAGS_WRITE);
    });
    BIO_meth_set_ctrl(made, [](BIO* bio, int command, long /*number*/, void* /*pointer*/) -> long {
      return command == BIO_CTRL_FLUSH || (command == BIO_CTRL_EOF && BIO_test_flags(bio, BIO_FLAGS_IN_EOF) != 0) ? 1
                                                                                                                  : 0;
    });
    return made;
  }();
  return method;
}

}  // namespace

TlsSession::TlsSession(SSL_CTX* context, int socket) : socket_(socket), ssl_(own_openssl(SSL_new(context))) {
  BIO* bio = own_openssl(BIO_new(quiet_socket_method())).release();
  BIO_set_data(bio, &socket_);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl(), bio, bio);
}

short TlsSession::awaited_events(int result) const {
  const int state = SSL_get_error(ssl(), result);
  if (state == SSL_ERROR_WANT_READ) return POLLIN;
  if (state == SSL_ERROR_WANT_WRITE) return POLLOUT;
  throw Error(Fault::unavailable, "TLS failed: " + take_openssl_reason());
}

void TlsSession::shake_hands(Deadline deadline) {
  ERR_clear_error();
  for (int result = 0; (result = SSL_do_handshake(ssl())) != 1;) {
    if (!wait_for(socket_, awaited_events(result), deadline) || Clock::now() >= deadline)
      throw Error(Fault::unavailable, "the TLS handshake did not end in time");
  }
}

Fd TlsSession::open() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "make a socket pair");
  clear_.reset(ends[0]);
  return Fd(ends[1]);
}

// Each of these two takes one step, or notes what it waits for and returns false.
bool TlsSession::move_inward() {
  if (inward_.ended) return false;
  if (inward_.held.empty()) {
    const int count = SSL_read(ssl(), inward_.buffer.data(), static_cast<int>(inward_.buffer.size()));
    if (count > 0) {
      inward_.held = std::span(inward_.buffer).first(count);
    } else if (SSL_get_error(ssl(), count) == SSL_ERROR_ZERO_RETURN) {
      inward_.ended = true;
      shutdown(clear_.get(), SHUT_WR);
      return true;
    } else {
      socket_events_ |= awaited_events(count);
      return false;
    }
  }
  const ssize_t count = send(clear_.get(), inward_.held.data(), inward_.held.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0 && errno == EAGAIN) {
    clear_events_ |= POLLOUT;
    return false;
  }
  inward_.held = inward_.held.subspan(count < 0 ? inward_.held.size() : count);  // dropped if the user reads no more
  return true;
}

bool TlsSession::move_outward() {
  if (end_sent_) return false;
  if (outward_.held.empty() && !outward_.ended) {
    const ssize_t count = recv(clear_.get(), outward_.buffer.data(), outward_.buffer.size(), MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN) {
      clear_events_ |= POLLIN;
      return false;
    }
    outward_.ended = count <= 0;
    if (count > 0) outward_.held = std::span(outward_.buffer).first(count);
  }
  int result = 0;
  if (outward_.ended) {
    if (!broken_off_) result = SSL_shutdown(ssl());
    end_sent_ = result >= 0;
    if (end_sent_) return true;
  } else if (result = SSL_write(ssl(), outward_.held.data(), static_cast<int>(outward_.held.size())); result > 0) {
    outward_.held = outward_.held.subspan(result);
    return true;
  }
  socket_events_ |= awaited_events(result);
  return false;
}

void TlsSession::run(Clock::duration patience) {
  // An end that has hung up would end every wait at once, so it is left out from then on.
  std::array<pollfd, 2> ends{{{.fd = socket_}, {.fd = clear_.get()}}};
  for (Deadline give_up = kNoDeadline; Clock::now() < give_up;) {
    socket_events_ = clear_events_ = 0;
    const bool moved_inward = move_inward();
    const bool moved_outward = move_outward();
    if (end_sent_ && (inward_.ended || wait_for(clear_.get(), 0, Clock::now()))) return;
    if (moved_inward || moved_outward) continue;

    ends[0].events = static_cast<short>(socket_events_);
    ends[1].events = static_cast<short>(clear_events_);
    if (poll(ends.data(), ends.size(), give_up == kNoDeadline ? -1 : 250) <= 0) continue;
    // A client can still use an answer that has arrived. A server has nobody left to answer.
    const bool peer_gone = (ends[0].revents & POLLHUP) != 0;
    if (peer_gone && socket_events_ == 0 && (inward_.ended || SSL_is_server(ssl()) == 1)) return;
    for (pollfd& end : ends) {
      if ((end.revents & POLLHUP) == 0 || (end.fd == socket_ && socket_events_ != 0)) continue;
      end.fd = -1;
      give_up = Clock::now() + (broken_off_ ? std::chrono::seconds(1) : patience);
    }
  }
}

void TlsSession::relay(Clock::duration patience) noexcept {
  try {
    run(patience);
  } catch (const std::exception&) {
    broken_off_ = true;
  }
  clear_.reset();
}

}  // namespace tercet::sandbox
