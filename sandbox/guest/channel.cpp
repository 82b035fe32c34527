#include "guest/channel.h"

namespace tercet::sandbox::agent {

std::optional<wire::Request> Channel::take_request() {
  while (const std::size_t missing = wire::missing_bytes(request_)) {
    const std::string_view piece = input().substr(0, missing);
    if (piece.empty()) return std::nullopt;
    request_.append(piece);
    consume(piece.size());
  }
  return wire::unpack_request(std::exchange(request_, {}));
}

void Channel::send(std::string_view bytes) {
  if (stream_.peer_closed) return;
  if (outbox_.empty()) bytes.remove_prefix(streams_.write(id_, bytes));
  outbox_.append(bytes);
}

void Channel::send_output(wire::Source source, std::string_view bytes) {
  send(wire::pack_output_header(source, bytes.size()));
  send(bytes);
}

void Channel::close() {
  closing_ = true;
  loop_.turn_again();
}

void Channel::finish(const wire::Reply& last) {
  reply(last);
  end();
  close();
}

bool Channel::advance() {
  if (stream_.peer_closed) outbox_.clear();
  if (!outbox_.empty()) {
    outbox_.drop(streams_.write(id_, outbox_.view()));
    if (!outbox_.empty()) return true;
    loop_.turn_again();
  }
  if (ending_) streams_.end(id_);
  // What the host sent in full before it left is still delivered.
  const bool abandoned = stream_.peer_closed && (!stream_.peer_ended || stream_.inbox.empty());
  if (!closing_ && !abandoned) return true;
  streams_.close(id_);
  loop_.turn_again();
  return false;
}

}  // namespace tercet::sandbox::agent
