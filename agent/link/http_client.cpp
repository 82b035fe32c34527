#include "link/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <vector>

#include "common/encoding.h"
#include "common/fd.h"

namespace tercet::agent {
namespace {

constexpr int kMaxRedirects = 5;
constexpr std::size_t kMaxReplyHeadBytes = std::size_t{256} << 10;
constexpr std::size_t kMaxIdleHandles = 8;

using CurlHandle = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;
using CurlList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;
// Takes a piece of a reply's body. False ends the transfer.
using BodySink = std::function<bool(HttpReply&, std::string_view)>;

bool has_control_character(std::string_view text) {
  return std::ranges::any_of(text, [](unsigned char letter) { return letter < ' ' && letter != '\t'; });
}

CurlList header_list(const HttpHeaders& headers) {
  CurlList list(curl_slist_append(nullptr, "Expect:"), curl_slist_free_all);
  for (const auto& [name, value] : headers) {
    if (has_control_character(name + value) || name.find(':') != std::string::npos)
      throw Error(Fault::invalid, "the header " + percent_encode(name) + " holds a line break or the like");
    const std::string line = (name + (value.empty() ? ";" : ": ")).append(value);
    if (!list || curl_slist_append(list.get(), line.c_str()) == nullptr) throw std::bad_alloc();
  }
  return list;
}

// One request to one URL.
class Transfer {
 public:
  Transfer(const HttpCall& call, const BodySink& sink, const std::string& role)
      : call_(call), sink_(sink), role_(role) {}

  HttpReply perform(CURL* handle, const Url& url, const HttpHeaders& headers, const NetworkPolicy& policy,
                    Deadline deadline) {
    const CurlList list = header_list(headers);
    std::array<char, CURL_ERROR_SIZE> detail{};
    const long left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    curl_easy_reset(handle);
    curl_easy_setopt(handle, CURLOPT_URL, url.text.c_str());
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, list.get());
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, detail.data());
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, std::max(left, 1L));
    if (!policy.ca_file.empty()) {
      curl_easy_setopt(handle, CURLOPT_CAINFO, policy.ca_file.c_str());
      curl_easy_setopt(handle, CURLOPT_CAPATH, nullptr);
    }
    configure(handle);
    const CURLcode code = curl_easy_perform(handle);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);

    if (failure_) std::rethrow_exception(failure_);
    if (code == CURLE_OK || had_enough_) return std::move(reply_);
    std::string cause = detail[0] != '\0' ? detail.data() : curl_easy_strerror(code);
    if (code == CURLE_ABORTED_BY_CALLBACK) cause = "the call was stopped";
    const std::string peer = role_ + " at " + url.origin();
    throw NetworkError((sent_ ? "no whole answer from " : "cannot reach ") + peer + ": " + cause, sent_);
  }

 private:
  void configure(CURL* handle) {
    curl_easy_setopt(handle, CURLOPT_PROXY, "");
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "tercet-agent/" TERCET_VERSION);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(call_.connect_timeout.count()));
    curl_easy_setopt(handle, CURLOPT_FRESH_CONNECT, call_.repeatable ? 0L : 1L);
    curl_easy_setopt(handle, CURLOPT_FORBID_REUSE, call_.repeatable ? 0L : 1L);
    // A peer that vanishes during a long call is noticed within a minute.
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPIDLE, 15L);
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPINTVL, 5L);
    if (call_.method != "GET") curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, call_.method.c_str());
    if (call_.method == "HEAD") curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
    if (call_.method == "POST" || !call_.body.empty()) {
      curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(call_.body.size()));
      curl_easy_setopt(handle, CURLOPT_POSTFIELDS, call_.body.data());
    }
    for (const CURLoption option : {CURLOPT_PREREQDATA, CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA})
      curl_easy_setopt(handle, option, this);
    curl_easy_setopt(handle, CURLOPT_PREREQFUNCTION, &Transfer::on_connected);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, &Transfer::on_piece<&Transfer::take_head_line>);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &Transfer::on_piece<&Transfer::take_body>);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, &Transfer::on_progress);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, call_.cancelled ? 0L : 1L);
  }

  static int on_connected(void* self, char* /*peer*/, char* /*local*/, int /*peer_port*/, int /*local_port*/) {
    static_cast<Transfer*>(self)->sent_ = true;
    return CURL_PREREQFUNC_OK;
  }

  static int on_progress(void* self, curl_off_t /*a*/, curl_off_t /*b*/, curl_off_t /*c*/, curl_off_t /*d*/) {
    auto& transfer = *static_cast<Transfer*>(self);
    return transfer.guarded([&] { return !transfer.call_.cancelled(); }) ? 0 : 1;
  }

  template <bool (Transfer::*kTake)(std::string_view)>
  static std::size_t on_piece(const char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    return transfer.guarded([&] { return (transfer.*kTake)({bytes, count}); }) ? count : count + 1;
  }

  // An exception must not pass through libcurl.
  bool guarded(const std::function<bool()>& step) {
    try {
      return step();
    } catch (...) {
      failure_ = std::current_exception();
      return false;
    }
  }

  void count_bytes(std::size_t& total, std::size_t added, std::size_t limit) const {
    total += added;
    if (total > limit) throw ReplyTooLarge(role_ + " answered with more than " + std::to_string(limit) + " bytes");
  }

  bool take_head_line(std::string_view line) {
    count_bytes(head_bytes_, line.size(), kMaxReplyHeadBytes);
    if (line.starts_with("HTTP/"))
      reply_ = {.status = parse_integer<int>(line.substr(line.find(' ') + 1, 3)).value_or(0)};
    else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos)
      reply_.headers.add(std::string(line.substr(0, colon)), std::string(trim_space(line.substr(colon + 1))));
    return true;
  }

  bool take_body(std::string_view bytes) {
    count_bytes(body_bytes_, bytes.size(), call_.max_reply_bytes);
    had_enough_ = !sink_(reply_, bytes);
    return !had_enough_;
  }

  const HttpCall& call_;
  const BodySink& sink_;
  const std::string& role_;
  HttpReply reply_;
  std::size_t head_bytes_ = 0;
  std::size_t body_bytes_ = 0;
  bool sent_ = false;
  bool had_enough_ = false;
  std::exception_ptr failure_;
};

// What says how to read a request and its answer, and so is no secret.
HttpHeaders plain_headers(const HttpHeaders& headers) {
  HttpHeaders kept;
  for (const auto& [name, value] : headers) {
    const std::string lower = lower_case(name);
    if (lower == "content-type" || lower == "accept" || lower == "idempotency-key" || lower == "a2a-version" ||
        lower.starts_with("mcp-"))
      kept.add(name, value);
  }
  return kept;
}

bool keep_body(HttpReply& reply, std::string_view bytes) {
  reply.body += bytes;
  return true;
}

}  // namespace

std::string secret_from(const std::string& variable, std::string_view role) {
  const char* value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe): nothing sets variables
  const std::string_view secret = trim_space(value != nullptr ? value : "");
  if (secret.empty() || has_control_character(secret))
    throw Error(Fault::invalid, "the key of " + std::string(role) + " should be in the environment variable " +
                                    variable + ", which " + (secret.empty() ? "is not set" : "has several lines"));
  return std::string(secret);
}

HttpHeaders bearer_from(const std::string& variable, std::string_view role) {
  if (variable.empty()) return {};
  return {{"Authorization", "Bearer " + secret_from(variable, role)}};
}

bool HttpReply::is_event_stream() const {
  return lower_case(headers.get("Content-Type")).starts_with("text/event-stream");
}

std::string HttpReply::summary() const {
  std::string start(trim_space(std::string_view(body).substr(0, 300)));
  std::ranges::replace_if(start, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, ' ');
  return "HTTP " + std::to_string(status) + (start.empty() ? "" : ": " + start);
}

struct HttpClient::State {
  NetworkPolicy policy;
  std::string role;
  std::mutex mutex{};
  std::vector<CurlHandle> idle{};  // each keeps its connections

  CurlHandle borrow() {
    const std::scoped_lock lock(mutex);
    CurlHandle handle(idle.empty() ? curl_easy_init() : idle.back().release(), curl_easy_cleanup);
    if (!idle.empty()) idle.pop_back();
    if (!handle) throw Error(Fault::internal, "libcurl cannot start");
    return handle;
  }

  HttpReply perform(const HttpCall& call, const BodySink& sink) {
    policy.boundary.require(role, call.url);
    const Deadline deadline = Clock::now() + call.timeout;
    const Url first(call.url);
    Url url = first;
    for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
      CurlHandle handle = borrow();
      const HttpHeaders headers = url.origin() == first.origin() ? call.headers : plain_headers(call.headers);
      HttpReply reply = Transfer(call, sink, role).perform(handle.get(), url, headers, policy, deadline);
      if (const std::scoped_lock lock(mutex); idle.size() < kMaxIdleHandles) idle.push_back(std::move(handle));

      const auto location = reply.headers.find("Location");
      const bool keeps_method = reply.status == 307 || reply.status == 308;
      // A 303 to a POST says that the request was carried out.
      const bool moved = reply.status == 301 || reply.status == 302 || (reply.status == 303 && call.method == "GET");
      if (!location || !(keeps_method || moved)) return reply;
      const Url next = url.resolve(*location);
      policy.boundary.require("the redirect from " + role + " to the server", next.text);
      if (url.scheme == "https" && next.scheme != "https")
        throw Error(Fault::invalid, role + " redirects from https to " + next.origin() + ", which is not encrypted");
      if (!keeps_method && call.method != "GET") return reply;
      url = next;
    }
    throw Error(Fault::invalid, role + " redirects more than " + std::to_string(kMaxRedirects) + " times");
  }
};

HttpClient::HttpClient(NetworkPolicy policy, std::string role) : state_(new State{std::move(policy), std::move(role)}) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) throw Error(Fault::internal, "libcurl cannot start");
}

HttpClient::~HttpClient() = default;

const std::string& HttpClient::role() const { return state_->role; }

HttpReply HttpClient::send(const HttpCall& call) { return state_->perform(call, keep_body); }

HttpReply HttpClient::stream(const HttpCall& call, const std::function<bool(std::string_view)>& on_bytes) {
  return state_->perform(call, [&](HttpReply& reply, std::string_view bytes) {
    return reply.ok() ? on_bytes(bytes) : keep_body(reply, bytes);
  });
}

HttpReply HttpClient::events(const HttpCall& call, const std::function<bool(const ServerEvent&)>& on_event) {
  EventStreamParser parser;
  return state_->perform(call, [&](HttpReply& reply, std::string_view bytes) {
    if (!reply.ok() || !reply.is_event_stream()) return keep_body(reply, bytes);
    return std::ranges::all_of(parser.feed(bytes), on_event);
  });
}

}  // namespace tercet::agent
