#include "remote/http_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>

#include "common/error.h"
#include "os/environment.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostIdleHandles = 32;

struct TransferState {
  CURL* curl;
  const Transfer& transfer;
  std::string answer{};
  std::exception_ptr failure{};  // exceptions must not pass through libcurl

  int status() const {
    long code = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }
};

std::size_t take_answer_bytes(char* bytes, std::size_t /*one*/, std::size_t count, void* context) {
  auto& state = *static_cast<TransferState*>(context);
  try {
    if (state.transfer.on_bytes && state.status() < 300)
      state.transfer.on_bytes({bytes, count});
    else
      state.answer.append(bytes, count);
    return count;
  } catch (...) {
    state.failure = std::current_exception();
    return 0;
  }
}

std::size_t give_file_bytes(char* into, std::size_t /*one*/, std::size_t room, void* context) {
  const ssize_t count = read(static_cast<TransferState*>(context)->transfer.body_file, into, room);
  return count < 0 ? CURL_READFUNC_ABORT : static_cast<std::size_t>(count);
}

int check_abandoned(void* context, curl_off_t /*a*/, curl_off_t /*b*/, curl_off_t /*c*/, curl_off_t /*d*/) {
  const Transfer& transfer = static_cast<TransferState*>(context)->transfer;
  return transfer.abandoned && transfer.abandoned() ? 1 : 0;
}

void set_request_body(CURL* curl, TransferState& state) {
  const Transfer& transfer = state.transfer;
  if (transfer.body_file >= 0) {
    curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(curl, CURLOPT_READFUNCTION, give_file_bytes);
    curl_easy_setopt(curl, CURLOPT_READDATA, &state);
  } else if (!transfer.body.empty()) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(transfer.body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, transfer.body.data());
  }
}

// The variables that the curl command and the E2B SDK read, and libcurl does not. The SDK's comes last, and wins.
void trust_named_authorities(CURL* curl) {
  for (const auto& [variable, option] : {std::pair{"SSL_CERT_DIR", CURLOPT_CAPATH},
                                         {"CURL_CA_BUNDLE", CURLOPT_CAINFO},
                                         {"SSL_CERT_FILE", CURLOPT_CAINFO}}) {
    if (const std::string path = environment_value(variable); !path.empty())
      curl_easy_setopt(curl, option, path.c_str());
  }
}

HttpHeaders headers_of_answer(CURL* curl) {
  HttpHeaders headers;
  for (curl_header* field = nullptr; (field = curl_easy_nextheader(curl, CURLH_HEADER, -1, field)) != nullptr;)
    headers.add(field->name, field->value);
  return headers;
}

}  // namespace

HttpClient::Handle HttpClient::take_handle() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) idle_.emplace_back(curl_easy_init(), curl_easy_cleanup);
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  if (!handle) throw Error(Fault::internal, "cannot start libcurl");
  return handle;
}

Answer HttpClient::perform(const Transfer& transfer) {
  Handle handle = take_handle();
  CURL* curl = handle.get();
  curl_easy_reset(curl);
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  for (const auto& [name, value] : transfer.headers)
    headers.reset(curl_slist_append(headers.release(), std::string(name).append(": ").append(value).c_str()));
  const std::string direct_hosts =
      "localhost,127.0.0.1,::1," + environment_value("no_proxy") + ',' + environment_value("NO_PROXY");
  TransferState state{curl, transfer};
  std::array<char, CURL_ERROR_SIZE> detail{};

  curl_easy_setopt(curl, CURLOPT_URL, transfer.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOPROXY, direct_hosts.ends_with('*') ? "*" : direct_hosts.c_str());
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, transfer.method.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 15L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, static_cast<long>(transfer.limit.count()));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_answer_bytes);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &state);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_abandoned);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &state);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  trust_named_authorities(curl);
  set_request_body(curl, state);
  if (transfer.adjust) transfer.adjust(curl);

  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  if (state.failure) std::rethrow_exception(state.failure);

  Answer answer{state.status(), headers_of_answer(curl), std::move(state.answer)};
  if (code != CURLE_OK) answer.failure = detail[0] != '\0' ? detail.data() : curl_easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION)
    answer.failure += " (SSL_CERT_FILE names a private authority's certificate)";
  const std::scoped_lock lock(mutex_);
  if (idle_.size() < kMostIdleHandles) idle_.push_back(std::move(handle));
  return answer;
}

}  // namespace tercet::sandbox
