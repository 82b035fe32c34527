#include "tools/mcp_session.h"

#include <algorithm>

#include "tools/mcp_wire.h"

namespace tercet::agent {
namespace {

constexpr int kUnsupportedVersion = -32022;
constexpr std::chrono::seconds kProbePatience{3};

bool offers_stateless(const Json::array_t& versions) {
  return std::ranges::any_of(versions, [](const Json& version) { return version == kStatelessMcp; });
}

}  // namespace

McpSession::McpSession(const Opener& open, bool local, std::string role, Deadline deadline, const std::stop_token& stop)
    : role_(std::move(role)), transport_(open()) {
  try {
    if (discover(local ? std::min(deadline, Clock::now() + kProbePatience) : deadline, stop)) return;
  } catch (const NetworkError& error) {
    // Older programs pass over a method that they do not know, or end; older web servers may answer 500.
    if (!local && !error.maybe_delivered()) throw;
  }
  for (bool probed = true;; probed = false) {
    try {
      shake_hands(deadline, stop);
      return;
    } catch (const NetworkError& error) {
      if (alive() || stop.stop_requested()) throw;
      if (!probed) throw Error(Fault::invalid, error.what());
    }
    transport_ = open();
  }
}

bool McpSession::stateless() const { return version_ == kStatelessMcp; }

bool McpSession::discover(Deadline deadline, const std::stop_token& stop) {
  version_ = kStatelessMcp;
  const McpAnswer answer = request("server/discover", Json::object(), {}, deadline, stop);
  return offers_stateless(list_of(field_of(answer.message, "result"), "supportedVersions"));
}

void McpSession::shake_hands(Deadline deadline, const std::stop_token& stop) {
  version_.clear();
  const Json response = request("initialize", initialize_parameters(), {}, deadline, stop).message;
  if (const Json& error = field_of(response, "error"); !error.is_null()) {
    // A program that was slow to start has taken the probe after all.
    const Json& supported = field_of(field_of(error, "data"), "supported");
    if (field_of(error, "code") == kUnsupportedVersion && discover(deadline, stop)) return;
    throw Error(Fault::invalid, role_ + " did not accept MCP's handshake: " + rpc_error_text(response) +
                                    (supported.is_null() ? "" : "; it speaks " + dump_json(supported)));
  }
  const Json& version = field_of(field_of(response, "result"), "protocolVersion");
  if (!is_handshake_version(version))
    throw Error(Fault::invalid, role_ + " speaks MCP revision " + dump_json(version) + ", which is not known here");
  version_ = version.get<std::string>();
  notify("notifications/initialized", Json::object(), deadline, stop);
}

void McpSession::notify(const std::string& method, Json parameters, Deadline deadline, const std::stop_token& stop) {
  HttpHeaders headers{{"Mcp-Protocol-Version", version_}};
  if (stateless()) headers.add("Mcp-Method", method);
  transport_->exchange(
      {{{"jsonrpc", "2.0"}, {"method", method}, {"params", std::move(parameters)}}, headers, deadline, stop});
}

McpAnswer McpSession::request(const std::string& method, Json parameters, HttpHeaders headers, Deadline deadline,
                              const std::stop_token& stop) {
  if (!version_.empty()) headers.add("Mcp-Protocol-Version", version_);
  if (stateless()) {
    add_stateless_envelope(parameters);
    headers.add("Mcp-Method", method);
  }
  const std::int64_t id = ++requests_;
  Json message = {{"jsonrpc", "2.0"}, {"id", id}, {"method", method}, {"params", std::move(parameters)}};
  try {
    return transport_->exchange({std::move(message), std::move(headers), deadline, stop});
  } catch (const NetworkError& error) {
    try {
      if (method == "tools/call" && error.maybe_delivered() && (Clock::now() >= deadline || stop.stop_requested()))
        notify("notifications/cancelled", {{"requestId", id}}, Clock::now() + std::chrono::seconds(1), {});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call is in doubt either way
    }
    throw;
  }
}

}  // namespace tercet::agent
