#pragma once

#include <functional>

#include "common/http.h"

namespace tercet {

inline constexpr std::size_t kMaxHeadBytes = std::size_t{64} << 10;

struct HttpHead {
  std::string method;  // of a request
  std::string target;
  int status = 0;   // of a response
  int version = 0;  // 10 or 11
  HttpHeaders headers;
  std::optional<std::uint64_t> body_length;  // unset: in chunks, or until the connection ends
  bool keep_alive = false;
};

// Reads HTTP/1 messages from a peer that is not trusted, in bounded memory. A malformed one is an HttpError.
class HttpReader {
 public:
  using Source = std::function<std::size_t(std::span<char>)>;  // waits for some bytes; 0 at the end

  explicit HttpReader(Source source);
  ~HttpReader();

  bool await_message();  // false if the peer has closed the connection instead
  HttpHead read_request();
  HttpHead read_response(bool answers_head_request);
  std::size_t read_body(std::span<char> into);  // 0 at the end
  bool body_done() const;
  bool has_unread() const;
  std::string take_unread();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Control characters in a value become spaces, so that a value never starts a header of its own.
std::string format_request_head(std::string_view method, std::string_view target, const HttpHeaders& headers);
std::string format_response_head(int status, const HttpHeaders& headers);
std::string format_chunk(std::string_view bytes);  // no bytes make the last chunk

}  // namespace tercet
