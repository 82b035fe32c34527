#include "protocol/session.h"

#include <algorithm>

#include "protocol/codec.h"

namespace tercet::sandbox::wire {
namespace {

struct Greeting {
  std::uint32_t version = kVersion;
  std::string nonce;
  std::uint64_t session = 0;
  std::uint64_t received = 0;
  Identity identity;

  static auto fields(auto& self) {
    return std::tie(self.version, self.nonce, self.session, self.received, self.identity);
  }
};

struct Welcome {
  std::uint32_t version = kVersion;
  bool resumed = false;
  std::uint64_t received = 0;

  static auto fields(auto& self) { return std::tie(self.version, self.resumed, self.received); }
};

}  // namespace

std::string_view SessionEnd::outgoing() const {
  return handshake_.empty() && established_ ? streams_.outgoing() : handshake_.view();
}

void SessionEnd::sent(std::size_t count) {
  if (handshake_.empty())
    streams_.sent(count);
  else
    handshake_.drop(count);
}

void HostSession::restart(std::uint64_t session) {
  session_ = session;
  forget_streams();
  disconnect();
}

void HostSession::forget_streams() {
  streams_ = {};
  ++generation_;
}

void HostSession::disconnect() {
  established_ = false;
  for (ByteQueue* queue : {&incoming_, &handshake_}) {
    queue->clear();
    queue->shrink();
  }
  streams_.shrink();
}

void HostSession::greet(const std::string& nonce, const Identity& identity) {
  established_ = false;
  nonce_ = nonce;
  handshake_.append(std::string(kMaxFrameSize, '\0'));
  const Greeting greeting{kVersion, nonce, session_, streams_.received(), identity};
  append_frame(handshake_, {FrameKind::greeting, 0, encode(greeting)});
}

void HostSession::correct_clock(std::int64_t time_ns) {
  append_frame(handshake_, {FrameKind::clock, 0, encode(time_ns)});
}

void HostSession::receive(std::string_view bytes) {
  incoming_.append(bytes);
  if (!nonce_.empty() && !skip_to_nonce()) return;
  while (const auto frame = take_frame(incoming_, OnDamage::refuse)) {
    if (frame->kind == FrameKind::open) throw Violation("a guest may not open a stream");
    if (established_)
      streams_.receive(*frame);
    else
      accept_welcome(*frame);
  }
}

bool HostSession::skip_to_nonce() {
  const std::size_t at = incoming_.view().find(nonce_);
  if (at == std::string_view::npos) {
    incoming_.drop(incoming_.size() - std::min(incoming_.size(), nonce_.size()));
    return false;
  }
  incoming_.drop(at + nonce_.size());
  nonce_.clear();
  return true;
}

void HostSession::accept_welcome(const Frame& frame) {
  if (frame.kind != FrameKind::welcome) throw Violation("the greeting got no welcome");
  const auto welcome = decode<Welcome>(frame.payload);
  if (welcome.version == 0 || welcome.version > kVersion)
    throw Violation("the agent speaks version " + std::to_string(welcome.version) + ", which this server does not");
  if (!welcome.resumed && !streams_.at_start()) forget_streams();
  if (!streams_.rewind(welcome.received)) throw Violation("the guest resumes at an impossible offset");
  established_ = true;
}

void GuestSession::receive(std::string_view bytes, Listener& listener) {
  incoming_.append(bytes);
  while (const auto frame = take_frame(incoming_, OnDamage::skip)) {
    try {
      if (frame->kind == FrameKind::greeting) {
        accept_greeting(*frame, listener);
      } else if (established_ && frame->kind == FrameKind::clock) {
        listener.on_clock(decode<std::int64_t>(frame->payload));
      } else if (established_) {
        streams_.receive(*frame);
        if (frame->kind == FrameKind::open) listener.on_stream(frame->stream);
      }
    } catch (const Violation&) {
      established_ = false;  // The next greeting starts afresh.
    }
  }
}

void GuestSession::accept_greeting(const Frame& frame, Listener& listener) {
  const auto greeting = decode<Greeting>(frame.payload);
  listener.on_identity(greeting.identity);

  const bool resumed = established_ && greeting.session == session_ && streams_.rewind(greeting.received);
  if (!resumed) {
    listener.on_streams_lost();
    streams_ = {};
    session_ = greeting.session;
  }
  established_ = true;
  handshake_.clear();
  handshake_.append(greeting.nonce);
  append_frame(handshake_, {FrameKind::welcome, 0, encode(Welcome{kVersion, resumed, streams_.received()})});
}

}  // namespace tercet::sandbox::wire
