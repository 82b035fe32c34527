#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tercet {

using HttpField = std::pair<std::string, std::string>;

// In the order sent. Names match in any case.
class HttpHeaders {
 public:
  HttpHeaders() = default;
  HttpHeaders(std::initializer_list<HttpField> fields) : fields_(fields) {}

  std::optional<std::string> find(std::string_view name) const;  // the first
  std::string get(std::string_view name) const { return find(name).value_or(""); }
  // The comma-separated items of every field of that name, in lower case.
  std::vector<std::string> tokens(std::string_view name) const;
  void add(std::string name, std::string value) { fields_.emplace_back(std::move(name), std::move(value)); }
  void set(std::string name, std::string value);
  void erase(std::string_view name);

  auto begin() const { return fields_.begin(); }
  auto end() const { return fields_.end(); }

 private:
  std::vector<HttpField> fields_;
};

struct HttpRequest {
  std::string method;
  std::string target;            // as sent, with its query
  std::string path;              // still percent-encoded
  std::vector<HttpField> query;  // decoded
  HttpHeaders headers;
  std::optional<std::uint64_t> body_length;  // unset for a chunked body
  bool encrypted = false;

  std::optional<std::string> parameter(std::string_view name) const;  // the first in the query
};

// A failure with a status of its own. Unless its answer has begun, the server sends {"code", "message"}.
class HttpError : public std::runtime_error {
 public:
  HttpError(int status, const std::string& message, const char* kind = "")
      : std::runtime_error(message), status_(status), kind_(kind) {}
  int status() const { return status_; }
  std::string_view kind() const { return kind_; }  // sent as "error_code", if not empty

 private:
  int status_;
  const char* kind_;
};

// Any failure, as a client is told of it. `unavailable` is the status of Fault::unavailable.
HttpError as_http_error(const std::exception& failure, int unavailable = 502);

struct HttpConnection;

// One request and its answer. One thread may read the body while another writes the answer.
// A client that has gone, or reads nothing for an hour, makes a write throw Error(Fault::unavailable).
class HttpExchange {
 public:
  HttpExchange(HttpConnection& connection, HttpRequest request);
  HttpExchange(const HttpExchange&) = delete;
  HttpExchange& operator=(const HttpExchange&) = delete;
  ~HttpExchange();

  const HttpRequest& request() const { return request_; }

  // 0 at the end. The first read answers `Expect: 100-continue`. A broken or stalled body is HttpError 400 or 408.
  std::size_t read_body(std::span<char> into);
  std::string read_whole_body(std::size_t limit);  // HttpError 413 past the limit
  void cancel_reading();                           // from another thread: a read that waits for the client throws

  void respond(int status, const HttpHeaders& headers, std::string_view body = {});
  void respond_json(int status, std::string_view text, HttpHeaders headers = {});

  // An answer in pieces, chunked unless its length is known. Each call is sent at once. If the handler returns or
  // throws before end_response(), the connection is cut, so that the client never takes a part for the whole.
  void begin_response(int status, const HttpHeaders& headers, std::optional<std::uint64_t> length = std::nullopt);
  void write_body(std::string_view bytes);
  void end_response();
  int status() const { return status_; }  // 0 until the answer has begun

  // Does not block. Also true once the server is stopping, so a handler that waits asks at least twice a second.
  bool client_gone() const;

  struct RawSocket {
    int socket;          // stays the server's, which closes it when the handler returns
    std::string unread;  // what the client has sent after its request
  };
  // Answers 101, and leaves HTTP.
  RawSocket switch_protocols(const HttpHeaders& headers);

  // For the server: drops a short unread body, and says whether the connection can take another request.
  bool finish();
  bool broken_off() const;  // the answer was begun and not ended

 private:
  struct State;
  HttpRequest request_;
  int status_ = 0;
  std::unique_ptr<State> state_;
};

}  // namespace tercet
