#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/http.h"
#include "link/boundary.h"
#include "link/event_stream.h"

namespace tercet::agent {

// What every connection of a deployment obeys. The proxy variables of the environment are never read.
struct NetworkPolicy {
  Boundary boundary{};
  std::filesystem::path ca_file{};  // instead of the system's certificate authorities
};

// The peer could not be reached, went silent or broke off. Always Fault::unavailable.
class NetworkError : public Error {
 public:
  NetworkError(const std::string& message, bool maybe_delivered)
      : Error(Fault::unavailable, message), maybe_delivered_(maybe_delivered) {}
  bool maybe_delivered() const { return maybe_delivered_; }  // false: the peer certainly never saw the request

 private:
  bool maybe_delivered_;
};

// The peer answered, at more length than the call allows.
class ReplyTooLarge : public Error {
 public:
  explicit ReplyTooLarge(const std::string& message) : Error(Fault::invalid, message) {}
};

struct HttpCall {
  std::string method = "GET";
  std::string url;
  HttpHeaders headers{};
  std::string body{};
  std::chrono::milliseconds timeout = std::chrono::seconds(60);  // for all of it, redirects too
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(5);
  std::size_t max_reply_bytes = std::size_t{64} << 20;
  // libcurl sends a request again when a kept connection dies under it, so only a repeatable call may use one.
  bool repeatable = false;
  std::function<bool()> cancelled{};  // asked at least once a second; true ends the call with a NetworkError
};

struct HttpReply {
  int status = 0;
  HttpHeaders headers;
  std::string body;

  bool ok() const { return status >= 200 && status < 300; }
  bool is_event_stream() const;
  std::string summary() const;  // the status and the start of the body, for a message
};

// The value of the environment variable that a configuration names for `role`'s key. Fault::invalid if it has none.
std::string secret_from(const std::string& variable, std::string_view role);
// That key as a bearer token; no header if no variable is named.
HttpHeaders bearer_from(const std::string& variable, std::string_view role);

// Any status is a reply. Redirects are followed (five at most; only 307 and 308 unless the call is a GET), and the
// caller's keys go to the first origin only. A URL or redirect outside the boundary is Fault::invalid, and nothing
// is sent to it. Threads may share a client.
class HttpClient {
 public:
  // `role` names the peer in messages: "the model", "the MCP server \"files\"".
  HttpClient(NetworkPolicy policy, std::string role);
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  HttpReply send(const HttpCall& call);

  // A 2xx reply's body goes to the callback as it arrives; any other stays in the reply. Returning false ends the
  // call early and without error. What the callback throws passes through.
  HttpReply stream(const HttpCall& call, const std::function<bool(std::string_view bytes)>& on_bytes);
  // The same for a 2xx text/event-stream. A reply of another type stays in `body`.
  HttpReply events(const HttpCall& call, const std::function<bool(const ServerEvent&)>& on_event);

  const std::string& role() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
