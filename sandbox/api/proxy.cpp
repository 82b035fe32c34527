#include "api/proxy.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <thread>

#include "api/credentials.h"
#include "api/forwarding.h"
#include "common/encoding.h"
#include "common/error.h"
#include "common/http_wire.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kRelayBytes = std::size_t{64} << 10;
constexpr std::chrono::milliseconds kRelayPoll{250};
constexpr std::chrono::hours kRelayStall{1};
constexpr int kMaxInterimAnswers = 8;

// Those that describe the message, as opposed to one connection.
HttpHeaders end_to_end_headers(const HttpHeaders& headers) {
  HttpHeaders kept = headers;
  for (const std::string& name : headers.tokens("Connection")) kept.erase(name);
  for (const char* name : {"Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authorization", "Proxy-Authenticate",
                           "TE", "Trailer", "Transfer-Encoding", "Content-Length", "Upgrade", "Expect"})
    kept.erase(name);
  return kept;
}

bool asks_for_upgrade(const HttpRequest& request) {
  const std::vector<std::string> options = request.headers.tokens("Connection");
  return request.body_length == 0 && request.headers.find("Upgrade") &&
         std::ranges::find(options, "upgrade") != options.end();
}

// A guest's own X-API-Key or Authorization passes; E2B's and this server's credentials do not.
bool is_for_the_server(const HttpField& field, const ProxyRules& rules) {
  const std::string name = lower_case(field.first);
  if (name.starts_with(kFleetHeaders)) return true;
  if (rules.for_member) return false;
  if (name.starts_with("e2b-") || (name == "x-api-key" && field.second.starts_with("e2b_"))) return true;
  const std::string_view last_word = std::string_view(field.second).substr(field.second.rfind(' ') + 1);
  return std::ranges::any_of(rules.secrets, [&](const std::string& secret) { return same_secret(last_word, secret); });
}

// Moves the client's bytes to the guest on a thread of its own, until they end or this is destroyed.
class UpstreamPump {
 public:
  using Source = std::function<std::optional<std::string>()>;  // nothing at the end; may give no bytes meanwhile

  UpstreamPump(HttpExchange& exchange, GuestStream& guest, Source source)
      : exchange_(exchange), guest_(guest), thread_([this, source = std::move(source)] { run(source); }) {}
  ~UpstreamPump() {
    stopping_ = true;
    exchange_.cancel_reading();
    guest_.abort();
    thread_.join();
  }

 private:
  void run(const Source& source) {
    while (!stopping_) {
      std::optional<std::string> bytes;
      try {
        bytes = source();
      } catch (const std::exception&) {
        guest_.abort();  // so that the guest never takes part of a body for the whole
      }
      if (!bytes || !forward(*bytes)) return;
    }
  }

  // A server that has stopped reading may still be answering.
  bool forward(std::string_view bytes) {
    try {
      if (!bytes.empty()) guest_.write(bytes, kNoDeadline);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  HttpExchange& exchange_;
  GuestStream& guest_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

UpstreamPump::Source request_body_source(HttpExchange& exchange) {
  return [&exchange, ended = false]() mutable -> std::optional<std::string> {
    if (ended) return std::nullopt;
    std::string bytes(kRelayBytes, '\0');
    bytes.resize(exchange.read_body(bytes));
    ended = bytes.empty();
    return exchange.request().body_length ? bytes : format_chunk(bytes);
  };
}

UpstreamPump::Source raw_socket_source(HttpExchange::RawSocket client, GuestStream& guest) {
  return [client = std::move(client), &guest]() mutable -> std::optional<std::string> {
    if (!client.unread.empty()) return std::exchange(client.unread, {});
    if (!wait_for(client.socket, POLLIN, Clock::now() + kRelayPoll)) return "";
    std::string bytes(kRelayBytes, '\0');
    bytes.resize(receive_some(client.socket, bytes, Clock::now() + kRelayStall));
    if (!bytes.empty()) return bytes;
    guest.close_write();
    return std::nullopt;
  };
}

HttpHead read_final_answer(HttpReader& reader, const HttpRequest& request, const ProxyRules& rules) {
  try {
    for (int interim = 0; interim <= kMaxInterimAnswers; ++interim) {
      HttpHead head = reader.read_response(request.method == "HEAD");
      if (head.status == 101 ? asks_for_upgrade(request) : head.status >= 200 && head.status <= 599) return head;
      if (head.status < 100 || head.status == 101 || head.status > 599)
        throw HttpError(502, "status " + std::to_string(head.status) + " does not fit the request");
    }
    throw HttpError(502, "too many interim answers");
  } catch (const HttpError& error) {
    if (rules.for_member) throw;
    throw HttpError(502, std::string("the server in the sandbox gave no valid answer: ") + error.what());
  }
}

void relay_upgraded(HttpExchange& exchange, GuestStream& guest, const HttpHead& answer, std::string_view unread) {
  HttpHeaders headers = end_to_end_headers(answer.headers);
  headers.add("Connection", "Upgrade");
  headers.add("Upgrade", answer.headers.get("Upgrade"));
  const HttpExchange::RawSocket client = exchange.switch_protocols(headers);
  const UpstreamPump pump(exchange, guest, raw_socket_source(client, guest));
  send_all(client.socket, unread, Clock::now() + kRelayStall);
  std::vector<char> block(kRelayBytes);
  // A client's last bytes may still be on their way to the guest when it is seen to have gone.
  for (Deadline give_up = kNoDeadline; Clock::now() < give_up;) {
    const auto count = guest.read(block, Clock::now() + kRelayPoll);
    if (count == 0) return;
    if (count) send_all(client.socket, {block.data(), *count}, Clock::now() + kRelayStall);
    if (give_up == kNoDeadline && exchange.client_gone()) give_up = Clock::now() + std::chrono::seconds(5);
  }
}

}  // namespace

std::string proxied_request(const HttpRequest& request, const ProxyRules& rules) {
  HttpHeaders headers = rules.for_member.value_or(HttpHeaders());
  for (const HttpField& field : end_to_end_headers(request.headers)) {
    if (!is_for_the_server(field, rules)) headers.add(field.first, field.second);
  }
  if (!rules.host.empty()) {
    headers.set("X-Forwarded-Host", request.headers.get("Host"));
    headers.set("Host", rules.host);
  } else if (!headers.find("Host")) {
    headers.add("Host", "localhost");
  }
  if (rules.body != nullptr)
    headers.add("Content-Length", std::to_string(rules.body->size()));
  else if (!request.body_length)
    headers.add("Transfer-Encoding", "chunked");
  else if (*request.body_length > 0 || request.headers.find("Content-Length"))
    headers.add("Content-Length", std::to_string(*request.body_length));
  if (asks_for_upgrade(request)) headers.add("Upgrade", request.headers.get("Upgrade"));
  headers.add("Connection", asks_for_upgrade(request) ? "Upgrade" : "close");
  return format_request_head(request.method, request.target, headers) + (rules.body != nullptr ? *rules.body : "");
}

std::size_t read_while_client_waits(const HttpExchange& exchange, GuestStream& guest, std::span<char> into) {
  for (;;) {
    if (const auto count = guest.read(into, Clock::now() + kRelayPoll)) return *count;
    if (exchange.client_gone()) throw Error(Fault::unavailable, "the client has gone");
  }
}

void proxy_exchange(HttpExchange& exchange, GuestStream& guest, const ProxyRules& rules) {
  const HttpRequest& request = exchange.request();
  guest.write(proxied_request(request, rules), Clock::now() + std::chrono::seconds(30));
  std::optional<UpstreamPump> pump;
  if (request.body_length != 0 && rules.body == nullptr) pump.emplace(exchange, guest, request_body_source(exchange));

  HttpReader reader([&](std::span<char> into) { return read_while_client_waits(exchange, guest, into); });
  const HttpHead answer = read_final_answer(reader, request, rules);
  if (answer.status == 101) {
    relay_upgraded(exchange, guest, answer, reader.take_unread());
    return;
  }
  exchange.begin_response(answer.status, end_to_end_headers(answer.headers), answer.body_length);
  std::vector<char> block(kRelayBytes);
  while (const std::size_t count = reader.read_body(block)) exchange.write_body({block.data(), count});
  exchange.end_response();
}

}  // namespace tercet::sandbox
