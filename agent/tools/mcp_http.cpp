#include <mutex>

#include "link/links.h"
#include "tools/mcp_transport.h"
#include "tools/mcp_wire.h"
#include "tools/peer_call.h"

namespace tercet::agent {
namespace {

constexpr int kMaxFailedResumptions = 3;
constexpr std::chrono::milliseconds kResumptionPause{500};

// Streamable HTTP: each message is a POST, and its response comes as JSON or in a stream of events.
class HttpTransport final : public McpTransport {
 public:
  HttpTransport(std::string url, HttpHeaders credentials, HttpClient& http)
      : url_(std::move(url)), standing_headers_(std::move(credentials)), http_(http) {}

  ~HttpTransport() override {
    if (!standing_headers_.find("Mcp-Session-Id")) return;
    try {
      http_.send({.method = "DELETE", .url = url_, .headers = standing_headers_, .timeout = std::chrono::seconds(1)});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the server lets the session expire
    }
  }

  bool alive() override { return true; }

  McpAnswer exchange(const McpRequest& request) override {
    Stream stream;
    HttpReply reply;
    try {
      reply = follow(prepare(request, dump_json(request.message)), request, stream);
    } catch (const NetworkError&) {
      if (stream.last_event.empty()) throw;
      return {resume(request, stream)};
    }
    require_served(reply, http_.role());
    Json body = read_mcp_message(reply.body);
    if (!reply.ok()) {
      if (!field_of(body, "error").is_object()) body = {{"error", {{"message", reply.summary()}}}};
      // An error that carries the request's id may come from the tool itself.
      const bool refused = !is_response_to(body, request.message) || field_of(body["error"], "code") == -32022;
      return {std::move(body), refused};
    }
    if (const auto session = reply.headers.find("Mcp-Session-Id");
        session && request.message["method"] == "initialize") {
      const std::scoped_lock lock(mutex_);
      standing_headers_.set("Mcp-Session-Id", *session);
    }
    if (!request.message.contains("id")) return {};
    if (is_response_to(body, request.message)) return {std::move(body)};
    if (!reply.is_event_stream())
      throw NetworkError(http_.role() + " answered with something other than MCP: " + reply.summary(), true);
    return {resume(request, stream)};
  }

 private:
  struct Stream {
    Json response;
    std::string last_event;
  };

  HttpCall prepare(const McpRequest& request, std::string body) {
    HttpHeaders headers = request.headers;
    headers.set("Accept", "application/json, text/event-stream");
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, value] : standing_headers_) headers.set(name, value);
    HttpCall call = peer_call(url_, std::move(headers), std::move(body), request.deadline, request.stop);
    call.max_reply_bytes = kMaxMcpMessageBytes;
    return call;
  }

  HttpReply follow(const HttpCall& call, const McpRequest& request, Stream& stream) {
    return http_.events(call, [&](const ServerEvent& event) {
      stream.last_event = event.id;
      Json message = read_mcp_message(event.data);
      if (is_server_request(message)) answer(message, request);
      if (is_response_to(message, request.message)) stream.response = std::move(message);
      return stream.response.is_null();
    });
  }

  void answer(const Json& question, const McpRequest& request) {
    HttpCall call = prepare(request, dump_json(answer_server_request(question)));
    call.headers.erase("Idempotency-Key");
    try {
      http_.send(call);
    } catch (const Error& error) {
      throw NetworkError(error.what(), true);  // the call itself is under way
    }
  }

  // A server that numbers its events may be asked for the rest of a stream that ended early.
  Json resume(const McpRequest& request, Stream& stream) {
    std::string cause;
    for (int failures = 0; stream.response.is_null();) {
      if (stream.last_event.empty() || failures == kMaxFailedResumptions || Clock::now() >= request.deadline ||
          !sleep_until(Clock::now() + kResumptionPause, request.stop))
        throw NetworkError(http_.role() + " ended its stream before it answered" + cause, true);
      HttpCall call = prepare(request, "");
      call.headers.set("Last-Event-ID", stream.last_event);
      try {
        failures = follow(call, request, stream).is_event_stream() ? 0 : failures + 1;
      } catch (const Error& error) {
        cause = std::string(": ") + error.what();
        ++failures;
      }
    }
    return std::move(stream.response);
  }

  std::string url_;
  std::mutex mutex_;
  HttpHeaders standing_headers_;
  HttpClient& http_;
};

}  // namespace

std::unique_ptr<McpTransport> open_http_transport(const std::string& url, HttpHeaders credentials, HttpClient& http) {
  return std::make_unique<HttpTransport>(url, std::move(credentials), http);
}

}  // namespace tercet::agent
