#include "common/http.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "common/encoding.h"
#include "common/error.h"
#include "common/http_connection.h"

namespace tercet {
namespace {

// An unread body up to this size is dropped to keep the connection; a longer one closes it.
constexpr std::size_t kDroppableBodyBytes = std::size_t{64} << 10;

}  // namespace

std::optional<std::string> HttpHeaders::find(std::string_view name) const {
  for (const auto& [field, value] : fields_) {
    if (equal_in_any_case(field, name)) return value;
  }
  return std::nullopt;
}

std::vector<std::string> HttpHeaders::tokens(std::string_view name) const {
  std::vector<std::string> items;
  for (const auto& [field, value] : fields_) {
    if (!equal_in_any_case(field, name)) continue;
    for (const std::string_view item : split_text(value, ',')) items.push_back(lower_case(trim_space(item)));
  }
  return items;
}

void HttpHeaders::set(std::string name, std::string value) {
  erase(name);
  add(std::move(name), std::move(value));
}

void HttpHeaders::erase(std::string_view name) {
  std::erase_if(fields_, [name](const HttpField& field) { return equal_in_any_case(field.first, name); });
}

std::optional<std::string> HttpRequest::parameter(std::string_view name) const {
  for (const auto& [field, value] : query) {
    if (field == name) return value;
  }
  return std::nullopt;
}

HttpError as_http_error(const std::exception& failure, int unavailable) {
  if (const auto* error = dynamic_cast<const HttpError*>(&failure)) return *error;
  const auto* error = dynamic_cast<const Error*>(&failure);
  switch (error != nullptr ? error->fault() : Fault::internal) {
    case Fault::invalid:
      return {400, failure.what()};
    case Fault::not_found:
      return {404, failure.what()};
    case Fault::conflict:
      return {409, failure.what()};
    case Fault::no_space:
      return {507, std::string("the server's disk is full: ") + failure.what()};
    case Fault::unavailable:
      return {unavailable, failure.what()};
    case Fault::busy:
      return {429, failure.what()};
    default:
      return {500, failure.what()};
  }
}

struct HttpExchange::State {
  HttpConnection& connection;
  std::atomic<bool> body_done;
  std::mutex head_mutex{};  // orders the reader's "100 Continue" and the writer's head
  bool continue_owed = false;
  bool head_sent = false;

  bool bodiless = false;
  bool chunked = false;
  std::optional<std::uint64_t> bytes_owed{};
  bool ended = false;

  void send(std::string_view bytes) const {
    send_all(connection.socket, bytes, Clock::now() + connection.limits.write_stall);
  }

  // Chooses how the answer is framed, and returns its head.
  std::string start(const HttpRequest& request, int status, HttpHeaders headers, std::optional<std::uint64_t> length) {
    const std::scoped_lock lock(head_mutex);
    if (std::exchange(head_sent, true)) throw Error(Fault::internal, "a request was answered twice");
    const bool has_length = status != 101 && status != 204;
    bodiless = !has_length || status == 304 || request.method == "HEAD";
    chunked = !bodiless && !length && connection.version == 11;
    bytes_owed = bodiless ? std::nullopt : length;
    if (status == 101 || (continue_owed && !body_done)) connection.keep_alive = false;

    headers.erase("Content-Length");
    headers.erase("Transfer-Encoding");
    if (length && has_length) headers.add("Content-Length", std::to_string(*length));
    if (chunked) headers.add("Transfer-Encoding", "chunked");
    if (!connection.keep_alive && status != 101) headers.set("Connection", "close");
    return format_response_head(status, headers);
  }
};

HttpExchange::HttpExchange(HttpConnection& connection, HttpRequest request)
    : request_(std::move(request)), state_(new State{connection, connection.reader.body_done()}) {
  state_->continue_owed = connection.version == 11 && equal_in_any_case(request_.headers.get("Expect"), "100-continue");
}

HttpExchange::~HttpExchange() = default;

std::size_t HttpExchange::read_body(std::span<char> into) {
  if (state_->body_done) return 0;
  {
    const std::scoped_lock lock(state_->head_mutex);
    if (std::exchange(state_->continue_owed, false) && !state_->head_sent) state_->send(format_response_head(100, {}));
  }
  HttpConnection& connection = state_->connection;
  connection.read_deadline = Clock::now() + connection.limits.body_stall;
  try {
    const std::size_t count = connection.reader.read_body(into);
    state_->body_done = connection.reader.body_done();
    return count;
  } catch (...) {
    const std::scoped_lock lock(state_->head_mutex);
    connection.keep_alive = false;
    throw;
  }
}

std::string HttpExchange::read_whole_body(std::size_t limit) {
  std::string body;
  std::array<char, 16384> block{};
  while (std::max<std::uint64_t>(body.size(), request_.body_length.value_or(0)) <= limit) {
    const std::size_t count = read_body(block);
    if (count == 0) return body;
    body.append(block.data(), count);
  }
  throw HttpError(413, "the request's body is larger than " + std::to_string(limit) + " bytes");
}

void HttpExchange::cancel_reading() { state_->connection.reading_cancelled = true; }

void HttpExchange::respond(int status, const HttpHeaders& headers, std::string_view body) {
  if (!state_->body_done && request_.body_length.value_or(UINT64_MAX) > kDroppableBodyBytes) {
    const std::scoped_lock lock(state_->head_mutex);
    state_->connection.keep_alive = false;
  }
  std::string message = state_->start(request_, status, headers, body.size());
  status_ = status;
  if (!state_->bodiless) message += body;
  state_->send(message);
  state_->ended = true;
}

void HttpExchange::respond_json(int status, std::string_view text, HttpHeaders headers) {
  headers.set("Content-Type", "application/json");
  respond(status, headers, text);
}

void HttpExchange::begin_response(int status, const HttpHeaders& headers, std::optional<std::uint64_t> length) {
  const std::string head = state_->start(request_, status, headers, length);
  status_ = status;
  state_->send(head);
}

void HttpExchange::write_body(std::string_view bytes) {
  if (bytes.empty() || state_->bodiless) return;
  if (auto& owed = state_->bytes_owed) {
    if (bytes.size() > *owed) throw Error(Fault::internal, "an answer is longer than announced");
    *owed -= bytes.size();
  }
  if (state_->chunked)
    state_->send(format_chunk(bytes));
  else
    state_->send(bytes);
}

void HttpExchange::end_response() {
  if (state_->bytes_owed.value_or(0) > 0) throw Error(Fault::internal, "an answer is shorter than announced");
  if (state_->chunked) state_->send(format_chunk({}));
  state_->ended = true;
}

bool HttpExchange::client_gone() const { return wait_for(state_->connection.socket, POLLRDHUP, Clock::now()); }

HttpExchange::RawSocket HttpExchange::switch_protocols(const HttpHeaders& headers) {
  begin_response(101, headers);
  return {state_->connection.socket, state_->connection.reader.take_unread()};
}

bool HttpExchange::broken_off() const { return status_ >= 200 && !state_->ended; }

bool HttpExchange::finish() {
  HttpConnection& connection = state_->connection;
  if (!state_->ended || !connection.keep_alive) return false;
  connection.read_deadline = Clock::now() + std::chrono::seconds(2);
  std::array<char, 4096> block{};
  try {
    for (std::size_t dropped = 0; !connection.reader.body_done() && dropped <= kDroppableBodyBytes;)
      dropped += connection.reader.read_body(block);
  } catch (const std::exception&) {
    return false;
  }
  return connection.reader.body_done();
}

}  // namespace tercet
