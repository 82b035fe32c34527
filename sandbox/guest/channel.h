#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "guest/loop.h"
#include "protocol/byte_queue.h"
#include "protocol/messages.h"
#include "protocol/multiplexer.h"

namespace tercet::sandbox::agent {

// The guest's end of one stream. Sending never fails, so whoever has much to send asks `has_room` first.
class Channel {
 public:
  Channel(Loop& loop, wire::Multiplexer& streams, wire::StreamId id)
      : loop_(loop), streams_(streams), stream_(streams.stream(id)), id_(id) {}

  std::optional<wire::Request> take_request();
  std::string_view input() const { return stream_.inbox.view(); }
  void consume(std::size_t count) { streams_.consume(id_, count); }
  bool input_ended() const { return stream_.peer_ended && stream_.inbox.empty(); }

  bool has_room() const { return outbox_.empty(); }
  void send(std::string_view bytes);
  void reply(const wire::Reply& reply) { send(wire::pack_reply(reply)); }
  void send_output(wire::Source source, std::string_view bytes);

  // These take effect after all that was sent. Closing without ending tells the host that something broke.
  void end() { ending_ = true; }
  void close();
  void finish(const wire::Reply& last);
  bool closing() const { return closing_; }

  // Sends what has waited. False once the stream is gone.
  bool advance();

 private:
  Loop& loop_;
  wire::Multiplexer& streams_;
  const wire::Multiplexer::Stream& stream_;
  wire::StreamId id_;
  std::string request_;
  ByteQueue outbox_;
  bool ending_ = false;
  bool closing_ = false;
};

// The work behind a call that takes more than one turn. It is destroyed before its channel.
class Task {
 public:
  virtual ~Task() = default;
  virtual void advance() = 0;
};

}  // namespace tercet::sandbox::agent
