#include "common/http_connection.h"

#include <poll.h>

#include <algorithm>

#include "common/encoding.h"

namespace tercet {

HttpConnection::HttpConnection(int client, const HttpLimits& bounds)
    : socket(client), limits(bounds), reader([this](std::span<char> into) { return receive(into); }) {}

std::size_t HttpConnection::receive(std::span<char> into) const {
  while (!wait_for(socket, POLLIN, std::min(read_deadline, Clock::now() + std::chrono::milliseconds(250)))) {
    if (reading_cancelled || Clock::now() >= read_deadline) throw HttpError(408, "the request did not arrive in time");
  }
  return receive_some(socket, into, read_deadline);
}

std::optional<HttpRequest> HttpConnection::next_request() {
  reading_cancelled = false;
  const Deadline first_byte = Clock::now() + (version == 0 ? limits.head : limits.idle);
  if (!reader.has_unread() && !wait_for(socket, POLLIN, first_byte)) return std::nullopt;
  read_deadline = Clock::now() + limits.head;
  if (!reader.await_message()) return std::nullopt;

  HttpHead head = reader.read_request();
  if (!head.target.starts_with('/')) throw HttpError(400, "the request's target must be a path");
  version = head.version;
  keep_alive = head.keep_alive && version == 11;
  const std::size_t mark = head.target.find('?');
  return HttpRequest{
      .method = std::move(head.method),
      .target = head.target,
      .path = head.target.substr(0, mark),
      .query = parse_query(mark == std::string::npos ? "" : head.target.substr(mark + 1)),
      .headers = std::move(head.headers),
      .body_length = head.body_length,
  };
}

}  // namespace tercet
