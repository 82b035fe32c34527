#include "cli/client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "api/api_options.h"
#include "cli/environment.h"
#include "common/encoding.h"
#include "common/error.h"

namespace tercet::sandbox {
namespace {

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

HttpError refusal_in(int status, const std::string& answer) {
  const Json body = Json::parse(answer, nullptr, false);
  if (body.contains("message") && body.at("message").is_string()) return {status, body.at("message")};
  return {status, "the server answered " + std::to_string(status) + ": " + answer.substr(0, 200)};
}

std::string base_url(const char* variable) {
  std::string url(trim_space(environment_value(variable)));
  while (url.ends_with('/')) url.pop_back();
  return url;
}

HttpHeaders guest_headers(const GuestAccess& guest) {
  return {{"E2b-Sandbox-Id", guest.sandbox_id},
          {"E2b-Sandbox-Port", std::to_string(kEnvdPort)},
          {"X-Access-Token", guest.access_token}};
}

}  // namespace

Endpoint Endpoint::from_environment() {
  Endpoint endpoint{base_url("E2B_API_URL"), base_url("E2B_SANDBOX_URL"),
                    std::string(trim_space(environment_value("E2B_API_KEY")))};
  if (endpoint.api_url.empty() || endpoint.key.empty())
    throw Error(Fault::invalid, std::string(endpoint.api_url.empty() ? "E2B_API_URL" : "E2B_API_KEY") +
                                    " is not set: export the variables that `tercet sandbox serve` prints");
  if (endpoint.sandbox_url.empty()) endpoint.sandbox_url = endpoint.api_url;
  return endpoint;
}

Client::Client(Endpoint endpoint) : endpoint_(std::move(endpoint)), curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw Error(Fault::internal, "cannot start libcurl");
}

std::string Client::perform(const Transfer& transfer) {
  CURL* curl = curl_.get();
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
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, static_cast<long>(transfer.limit.count()));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_answer_bytes);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &state);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_abandoned);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &state);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  set_request_body(curl, state);

  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  if (state.failure) std::rethrow_exception(state.failure);
  if (state.status() >= 300) throw refusal_in(state.status(), state.answer);
  if (code != CURLE_OK)
    throw Error(Fault::unavailable,
                (state.status() == 0 ? "cannot reach the server at " : "lost the sandbox, or the server at ") +
                    endpoint_.api_url + ": " + (detail[0] != '\0' ? detail.data() : curl_easy_strerror(code)));
  return std::move(state.answer);
}

std::string Client::answer_header(const char* name) const {
  curl_header* header = nullptr;
  return curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

Transfer Client::control_transfer(const std::string& method, const std::string& path) const {
  return {method, endpoint_.api_url + path, {{"X-API-Key", endpoint_.key}, {"Content-Type", "application/json"}}};
}

Json Client::control(const std::string& method, const std::string& path) { return control(method, path, nullptr); }

Json Client::control(const std::string& method, const std::string& path, const Json& body) {
  Transfer transfer = control_transfer(method, path);
  if (!body.is_null()) transfer.body = dump_json(body);
  const std::string answer = perform(transfer);
  return answer.empty() ? Json() : parse_json(answer);
}

std::string sandbox_path(const std::string& id) {
  if (id.empty()) throw Error(Fault::invalid, "a sandbox's id is empty");
  return "/sandboxes/" + percent_encode(id);
}

GuestAccess GuestAccess::look_up(Client& client, const std::string& sandbox_id, const std::string& user) {
  const Json sandbox = client.control("GET", sandbox_path(sandbox_id));
  return {client.endpoint(), sandbox.at("sandboxID"), sandbox.value("envdAccessToken", ""), user};
}

Transfer GuestAccess::file_transfer(const std::string& method, const std::string& path) const {
  const std::string as_user = user.empty() ? "" : "&username=" + percent_encode(user);
  return {method, endpoint.sandbox_url + "/files?path=" + percent_encode(path) + as_user, guest_headers(*this)};
}

Transfer GuestAccess::call_transfer(const std::string& procedure, const Json& message) const {
  Transfer transfer{"POST", endpoint.sandbox_url + '/' + procedure, guest_headers(*this), dump_json(message)};
  transfer.headers.add("Content-Type", "application/json");
  transfer.headers.add("Connect-Protocol-Version", "1");
  if (!user.empty()) transfer.headers.add("Authorization", "Basic " + base64_encode(user + ':'));
  return transfer;
}

}  // namespace tercet::sandbox
