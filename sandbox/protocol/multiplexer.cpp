#include "protocol/multiplexer.h"

#include <algorithm>

#include "protocol/codec.h"

namespace tercet::sandbox::wire {
namespace {

constexpr std::size_t kAcknowledgeEvery = std::size_t{32} << 10;
constexpr std::size_t kCreditEvery = kStreamWindow / 4;
// Data waits at the first size. Frames that cannot wait may take the log to the second.
constexpr std::size_t kFullLog = std::size_t{512} << 10;
constexpr std::size_t kMaxLog = std::size_t{4} << 20;

}  // namespace

StreamId Multiplexer::open() {
  if (streams_.size() >= kMaxStreams)
    throw Error(Fault::unavailable, "the sandbox already has 1,024 open commands, transfers and connections");
  if (log_.size() > 2 * kFullLog) throw Error(Fault::unavailable, "the guest has stopped reading requests");
  ++last_id_;
  while (streams_.contains(last_id_)) ++last_id_;
  streams_.try_emplace(last_id_);
  append_frame(log_, {FrameKind::open, last_id_, {}});
  return last_id_;
}

std::size_t Multiplexer::write(StreamId id, std::string_view bytes) {
  Stream& stream = streams_.at(id);
  if (log_.size() >= kFullLog) return 0;
  bytes = bytes.substr(0, stream.credit);
  stream.credit -= bytes.size();
  for (std::size_t at = 0; at < bytes.size(); at += kMaxPayloadSize)
    append_frame(log_, {FrameKind::data, id, bytes.substr(at, kMaxPayloadSize)});
  return bytes.size();
}

void Multiplexer::consume(StreamId id, std::size_t count) {
  Stream& stream = streams_.at(id);
  stream.inbox.drop(count);
  stream.consumed += count;
  if (stream.consumed < kCreditEvery || stream.peer_ended || stream.peer_closed) return;
  append_frame(log_, {FrameKind::credit, id, encode(static_cast<std::uint32_t>(std::exchange(stream.consumed, 0)))});
}

void Multiplexer::end(StreamId id) {
  Stream& stream = streams_.at(id);
  if (!std::exchange(stream.ended, true) && !stream.peer_closed) append_frame(log_, {FrameKind::end, id, {}});
}

void Multiplexer::close(StreamId id) {
  if (!streams_.at(id).peer_closed) append_frame(log_, {FrameKind::close, id, {}});
  streams_.erase(id);
}

void Multiplexer::receive(const Frame& frame) {
  if (frame.kind < FrameKind::acknowledge) throw Violation("a handshake is out of place");
  if (log_.size() > kMaxLog) throw Violation("nothing is acknowledged");

  if (frame.kind == FrameKind::acknowledge) {
    acknowledge(decode<std::uint64_t>(frame.payload));
  } else if (frame.kind == FrameKind::open) {
    if (!streams_.try_emplace(frame.stream).second) throw Violation("a stream is opened twice");
  } else if (const auto found = streams_.find(frame.stream); found != streams_.end()) {
    deliver(found->second, frame);
  }  // Otherwise the frame crossed our `close`.

  received_ += kFrameOverhead + frame.payload.size();
  if (received_ - reported_ >= kAcknowledgeEvery) {
    reported_ = received_;
    append_frame(log_, {FrameKind::acknowledge, 0, encode(received_)});
  }
}

void Multiplexer::deliver(Stream& stream, const Frame& frame) {
  if (stream.peer_closed) throw Violation("a closed stream is used");
  if (frame.kind == FrameKind::data) {
    if (stream.peer_ended) throw Violation("data follows a stream's end");
    if (stream.inbox.size() + stream.consumed + frame.payload.size() > kStreamWindow)
      throw Violation("a stream overruns its window");
    stream.inbox.append(frame.payload);
  } else if (frame.kind == FrameKind::credit) {
    stream.credit += decode<std::uint32_t>(frame.payload);
    if (stream.credit > kStreamWindow) throw Violation("a stream's credit exceeds its window");
  } else if (frame.kind == FrameKind::end) {
    stream.peer_ended = true;
  } else {
    stream.peer_closed = true;
  }
}

void Multiplexer::acknowledge(std::uint64_t offset) {
  if (offset > sent_) throw Violation("bytes are acknowledged that were never sent");
  if (offset <= acknowledged_) return;  // sent again after a break
  log_.drop(offset - acknowledged_);
  acknowledged_ = offset;
}

bool Multiplexer::rewind(std::uint64_t offset) {
  if (offset < acknowledged_ || offset > sent_) return false;
  acknowledge(offset);
  sent_ = offset;
  return true;
}

void Multiplexer::shrink() {
  log_.shrink();
  for (auto& [id, stream] : streams_) stream.inbox.shrink();
}

}  // namespace tercet::sandbox::wire
