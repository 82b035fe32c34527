#include "tools/sandbox_client.h"

#include "common/encoding.h"
#include "tools/command_stream.h"
#include "tools/json_fields.h"
#include "tools/peer_call.h"

namespace tercet::agent {
namespace {

constexpr const char* kOwnerLabel = "tercet-agent";
constexpr std::chrono::minutes kControlTimeout{5};
constexpr std::chrono::minutes kCreateTimeout{20};  // an image's first use builds its template
constexpr std::size_t kMaxFileBytesShown = std::size_t{256} << 10;

std::string machine_path(const std::string& id) { return "/sandboxes/" + percent_encode(id); }

}  // namespace

SandboxClient::SandboxClient(SandboxConfig config, const NetworkPolicy& network)
    : config_(std::move(config)), http_(network, "the sandbox server") {
  network.boundary.require(http_.role(), config_.url);
  while (config_.url.ends_with('/')) config_.url.pop_back();
  if (!config_.api_key_env.empty()) key_.add("X-API-Key", secret_from(config_.api_key_env, http_.role()));
}

// A machine whose agent dies in the middle of a call is ended by the server after this long.
std::int64_t SandboxClient::lifetime_seconds() const {
  return std::chrono::ceil<std::chrono::seconds>(config_.timeout + 2 * kControlTimeout).count();
}

HttpCall SandboxClient::control_call(const std::string& path, const Json& body, Deadline deadline,
                                     const std::stop_token& stop) const {
  return peer_call(config_.url + path, key_, body.is_null() ? "" : dump_json(body), deadline, stop);
}

HttpCall SandboxClient::guest_call(const Machine& machine, const std::string& path, const std::stop_token& stop) const {
  const HttpHeaders headers{
      {"E2b-Sandbox-Id", machine.id}, {"E2b-Sandbox-Port", "49983"}, {"X-Access-Token", machine.access_token}};
  return peer_call(config_.url + path, headers, "", Clock::now() + config_.timeout + std::chrono::seconds(30), stop);
}

Json SandboxClient::require_success(const HttpReply& reply, const std::string& step) const {
  Json body = json_or_null(reply.body);
  if (reply.ok()) return body;
  const std::string message =
      http_.role() + " cannot " + step + ": " + (body.contains("message") ? text_of(body, "message") : reply.summary());
  if (reply.status == 507) throw Error(Fault::no_space, message);
  require_served(reply, http_.role());
  throw Error(reply.status == 404 || reply.status == 409 ? Fault::not_found : Fault::invalid, message);
}

Machine SandboxClient::create(const std::string& source, const std::string& owner, const std::stop_token& stop) {
  const Json request = {{"templateID", source},
                        {"timeout", lifetime_seconds()},
                        {"metadata", {{kOwnerLabel, owner}}},
                        {"allow_internet_access", config_.outbound}};
  const Json access = require_success(
      http_.send(control_call("/sandboxes", request, Clock::now() + kCreateTimeout, stop)), "start " + source);
  if (text_of(access, "sandboxID").empty()) throw NetworkError(http_.role() + " named no sandbox", false);
  return {text_of(access, "sandboxID"), text_of(access, "envdAccessToken")};
}

bool SandboxClient::resume(const Machine& machine, const std::stop_token& stop) {
  const Json request = {{"timeout", lifetime_seconds()}};
  return http_.send(control_call(machine_path(machine.id) + "/resume", request, Clock::now() + kControlTimeout, stop))
      .ok();
}

std::string SandboxClient::snapshot(const Machine& machine) {
  const HttpReply reply =
      http_.send(control_call(machine_path(machine.id) + "/snapshots", Json::object(), Clock::now() + kControlTimeout));
  if (reply.status == 404 || reply.status == 409 || !survives(machine))
    throw NetworkError("the sandbox was lost before it could be saved", true);
  std::string id = text_of(require_success(reply, "take a snapshot"), "snapshotID");
  if (id.empty()) throw NetworkError(http_.role() + " named no snapshot", true);
  return id;
}

void SandboxClient::pause(const Machine& machine) {
  const std::string path = machine_path(machine.id) + "/pause";
  require_success(http_.send(control_call(path, Json::object(), Clock::now() + kControlTimeout)), "pause a sandbox");
}

bool SandboxClient::survives(const Machine& machine) {
  const HttpReply reply =
      http_.send(control_call(machine_path(machine.id), {}, Clock::now() + std::chrono::seconds(30)));
  return reply.status != 404 && field_of(require_success(reply, "describe a sandbox"), "crashes") == 0;
}

void SandboxClient::kill_all(const std::string& owner, Deadline deadline) {
  const std::string query = "?metadata=" + percent_encode(std::string(kOwnerLabel) + '=' + percent_encode(owner));
  const Json found = require_success(http_.send(control_call("/v2/sandboxes" + query, {}, deadline)), "list sandboxes");
  for (const Json& sandbox : found) {
    if (text_of(field_of(sandbox, "metadata"), kOwnerLabel) != owner) continue;
    HttpCall call = control_call(machine_path(text_of(sandbox, "sandboxID")), {}, deadline);
    call.method = "DELETE";
    if (const HttpReply reply = http_.send(call); reply.status != 404) require_success(reply, "kill a sandbox");
  }
}

// What the guest refuses is for the model to hear of; a guest that does not answer is not.
ToolResult SandboxClient::refusal_of(const HttpReply& reply) const {
  if (reply.status != 500 && reply.status != 507) require_served(reply, http_.role());
  const std::string message = text_of(json_or_null(reply.body), "message");
  return {Outcome::failed, message.empty() ? reply.summary() : message};
}

ToolResult SandboxClient::run(const Machine& machine, const std::string& command, const std::stop_token& stop) {
  HttpCall call = guest_call(machine, "/process.Process/Start", stop);
  call.method = "POST";
  call.headers.add("Content-Type", "application/connect+json");
  call.headers.add("Connect-Timeout-Ms", std::to_string(config_.timeout.count()));
  call.body = start_command_request(command);
  call.max_reply_bytes = SIZE_MAX;  // the stream keeps only the output's two ends
  CommandStream stream;
  const HttpReply reply = http_.stream(call, [&](std::string_view bytes) {
    stream.feed(bytes);
    return true;
  });
  return reply.ok() ? stream.result() : refusal_of(reply);
}

ToolResult SandboxClient::read_file(const Machine& machine, const std::string& path, const std::stop_token& stop) {
  std::string content;
  const HttpReply reply =
      http_.stream(guest_call(machine, "/files?path=" + percent_encode(path), stop),
                   [&](std::string_view bytes) { return content.append(bytes).size() <= kMaxFileBytesShown; });
  if (!reply.ok()) return refusal_of(reply);
  if (content.size() > kMaxFileBytesShown)
    content.erase(kMaxFileBytesShown).append("\n[only the first 256 KiB; use the shell for the rest]");
  return {Outcome::done, as_utf8(std::move(content))};
}

ToolResult SandboxClient::write_file(const Machine& machine, const std::string& path, std::string content,
                                     const std::stop_token& stop) {
  HttpCall call = guest_call(machine, "/files?path=" + percent_encode(path), stop);
  call.method = "POST";
  call.headers.add("Content-Type", "application/octet-stream");
  call.body = std::move(content);
  const HttpReply reply = http_.send(call);
  if (!reply.ok()) return refusal_of(reply);
  return {Outcome::done, "wrote " + std::to_string(call.body.size()) + " bytes to " + path};
}

}  // namespace tercet::agent
