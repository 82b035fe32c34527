#include "cli/client.h"

#include <nlohmann/json.hpp>

#include "api/api_options.h"
#include "common/encoding.h"
#include "common/error.h"
#include "os/environment.h"

namespace tercet::sandbox {
namespace {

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

std::string Client::perform(const Transfer& transfer) {
  Answer answer = http_.perform(transfer);
  answer_headers_ = std::move(answer.headers);
  if (answer.status >= 300) throw refusal_in(answer.status, answer.body);
  if (!answer.failure.empty())
    throw Error(Fault::unavailable,
                (answer.status == 0 ? "cannot reach the server at " : "lost the sandbox, or the server at ") +
                    endpoint_.api_url + ": " + answer.failure);
  return std::move(answer.body);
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
