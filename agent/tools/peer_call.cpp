#include "tools/peer_call.h"

#include "tools/json_fields.h"

namespace tercet::agent {

HttpCall peer_call(std::string url, HttpHeaders headers, std::string json, Deadline deadline,
                   const std::stop_token& stop) {
  if (!json.empty()) headers.set("Content-Type", "application/json");
  return {.method = json.empty() ? "GET" : "POST",
          .url = std::move(url),
          .headers = std::move(headers),
          .body = std::move(json),
          .timeout = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()),
          .cancelled = [stop] { return stop.stop_requested(); }};
}

void require_served(const HttpReply& reply, const std::string& role) {
  if (reply.status == 401 || reply.status == 403)
    throw Error(Fault::invalid, role + " refused the key, or the lack of one (see api_key_env): " + reply.summary());
  // A proxy may send any 5xx, even 503, after it has passed the request on.
  if (reply.status == 408 || reply.status == 429 || reply.status == 303 || reply.status >= 500)
    throw NetworkError(role + " answered " + reply.summary(), reply.status / 100 != 4);
}

void before_the_call(const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (error.fault() == Fault::unavailable) throw NetworkError(error.what(), false);
    throw Error(error.fault(), error.what());  // never a ReplyTooLarge, which says that the call was made
  }
}

ToolResult outcome_of(const std::function<ToolResult()>& call) {
  try {
    return call();
  } catch (const NetworkError& error) {
    return {error.maybe_delivered() ? Outcome::in_doubt : Outcome::not_sent, as_utf8(error.what())};
  } catch (const ReplyTooLarge& error) {
    return {Outcome::failed, std::string("the call was made, but its result cannot be read: ") + error.what()};
  }
}

}  // namespace tercet::agent
