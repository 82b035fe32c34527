#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>

#include "protocol/byte_queue.h"
#include "protocol/frame.h"

namespace tercet::sandbox::wire {

using StreamId = std::uint32_t;

inline constexpr std::size_t kMaxStreams = 1024;
inline constexpr std::size_t kStreamWindow = std::size_t{256} << 10;  // unread bytes of one stream

// One end of many flow-controlled streams, without any I/O. What it sends stays in a log until the peer acknowledges
// it, so that after a break both ends go on from the offset that the other has reached.
class Multiplexer {
 public:
  struct Stream {
    ByteQueue inbox;
    std::size_t credit = kStreamWindow;  // bytes that the peer will still take
    std::size_t consumed = 0;            // since the last credit that went to the peer
    bool ended = false;
    bool peer_ended = false;   // nothing follows the inbox
    bool peer_closed = false;  // it neither reads nor writes any more
  };

  StreamId open();  // only the host opens streams
  const Stream& stream(StreamId id) const { return streams_.at(id); }
  std::size_t stream_count() const { return streams_.size(); }
  // Returns how many bytes the flow control let through.
  std::size_t write(StreamId id, std::string_view bytes);
  void consume(StreamId id, std::size_t count);
  void end(StreamId id);
  void close(StreamId id);  // forgets the stream

  // Takes the peer's next counted frame. Throws Violation.
  void receive(const Frame& frame);
  std::uint64_t received() const { return received_; }

  std::string_view outgoing() const { return log_.view().substr(sent_ - acknowledged_); }
  void sent(std::size_t count) { sent_ += count; }
  // Goes back to what the peer has received. False if it cannot have received that much, or that little.
  bool rewind(std::uint64_t offset);
  // Whether a peer that starts from nothing can still be served.
  bool at_start() const { return received_ == 0 && acknowledged_ == 0; }
  void shrink();

 private:
  void acknowledge(std::uint64_t offset);
  static void deliver(Stream& stream, const Frame& frame);

  std::map<StreamId, Stream> streams_;
  StreamId last_id_ = 0;
  ByteQueue log_;  // begins at `acknowledged_`
  std::uint64_t acknowledged_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t reported_ = 0;  // the last `received_` that went to the peer
};

}  // namespace tercet::sandbox::wire
