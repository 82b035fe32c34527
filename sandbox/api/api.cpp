#include "api/api.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "api/credentials.h"
#include "api/envd/envd.h"
#include "api/page/page.h"
#include "api/proxy.h"
#include "api/requests.h"
#include "api/routes.h"
#include "common/text.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kForwarded = "forwarded";  // the operation of a request that this member does not answer itself
constexpr std::chrono::seconds kPatienceAtStop{30};

std::string masked_host(std::string mask, std::uint16_t port) {
  constexpr std::string_view kPlaceholder = "${PORT}";
  for (auto at = mask.find(kPlaceholder); at != std::string::npos; at = mask.find(kPlaceholder))
    mask.replace(at, kPlaceholder.size(), std::to_string(port));
  return mask;
}

// A server that was started a moment ago gets time to listen: an emulated guest is slower than callers allow for.
// The SDKs tell the two kinds of 502 by the words "port is not open" and "was not found".
std::unique_ptr<GuestStream> dial_guest_port(const HttpExchange& exchange, GuestLink& link, std::uint16_t port) {
  const Deadline start = Clock::now();
  for (;;) {
    try {
      return link.dial(port, start + std::chrono::seconds(30));
    } catch (const Error& error) {
      if (link.closed()) throw HttpError(502, "the sandbox was not found");
      if (Clock::now() - start > std::chrono::seconds(2) || exchange.client_gone())
        throw HttpError(502, std::string("the sandbox is running but the port is not open: ") + error.what());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace

void Api::handle(HttpExchange& exchange) {
  std::string operation = "unknown";
  std::optional<GuestAddress> address;
  try {
    address = guest_address(exchange.request());
    if (!address && serve_page(exchange)) return;
    const int status = address ? route_to_guest(exchange, *address, operation) : serve_control(exchange, operation);
    metrics_.count_request(operation, status);
  } catch (const std::exception& failure) {
    const HttpError error = as_http_error(failure, address && operation != kForwarded ? 502 : 503);
    metrics_.count_request(operation, exchange.status() != 0 ? exchange.status() : error.status());
    if (error.status() == 500) spdlog::error("{} failed: {}", operation, error.what());
    throw HttpError(error);
  }
}

// A client that gets no answer sends its request again, and so would have a second sandbox made.
void Api::finish_control_requests() {
  stopping_ = true;
  std::ignore = std::unique_lock(control_requests_, kPatienceAtStop);
}

StillWanted Api::while_client_waits(const HttpExchange& exchange) const {
  return [this, &exchange] { return !stopping_ && !exchange.client_gone(); };
}

int Api::serve_control(HttpExchange& exchange, std::string& operation) {
  const HttpRequest& request = exchange.request();
  if (request.path != "/health" && request.path != "/tercet/ready" && !carries_api_key(request.headers, options_.key) &&
      !is_signed_upload(request, options_.key, std::chrono::system_clock::now()))
    throw HttpError(401, "the API key is missing or wrong: send the server's api-key file in X-API-Key (E2B_API_KEY)");
  const RouteMatch match = match_route(request);
  operation = match.route->operation;

  const std::shared_lock under_way(control_requests_);
  if (stopping_) throw HttpError(503, "this server is stopping");
  ControlCall call{manager_,
                   options_,
                   metrics_,
                   exchange,
                   request,
                   match.id,
                   match.item,
                   operation == "upload" ? "" : exchange.read_whole_body(kMaxRequestBytes),
                   while_client_waits(exchange),
                   fleet_};
  if (fleet_ == nullptr) return answer_control(call, *match.route);

  Forwarding forwarding(*fleet_, exchange, call.domain(), &call.body);
  call.forwarding = &forwarding;
  const std::string asked = std::exchange(operation, kForwarded);
  const auto here = [&] {
    operation = asked;
    return answer_control(call, *match.route);
  };
  const std::string_view pattern = match.route->pattern;
  try {
    if (pattern.find("/sandboxes/{id}") != std::string_view::npos)
      return forwarding.to_owner(call.id, asked == "resume" || asked == "connect", here);
  } catch (const Error& error) {
    if (asked != "kill" || error.fault() != Fault::corrupt || !fleet_->remove_if_damaged(call.id)) throw;
    exchange.respond(204, {});
    return 204;
  }
  if (pattern.find("{build}") != std::string_view::npos || pattern.find("{member}") != std::string_view::npos)
    return forwarding.to_member(call.item.substr(call.item.rfind('-') + 1), here);  // a build's id ends with it
  const std::string key = request.headers.get("Idempotency-Key");
  return asked == "create" && !key.empty() ? forwarding.to_keeper_of(key, here) : here();
}

int Api::answer_control(const ControlCall& call, const Route& route) {
  const Clock::time_point start = Clock::now();
  HttpExchange& exchange = call.exchange;
  const std::string operation = route.operation;
  const auto attempt = [&] { return route.serve(call); };
  const std::string key = call.request.headers.get("Idempotency-Key");
  const bool makes_something = operation == "create" || operation == "fork" || operation == "snapshot";
  const Reply reply =
      makes_something && !key.empty() ? replies_.once(key, call.request.path + ' ' + call.body, attempt) : attempt();
  if (reply.status < 300) metrics_.time_operation(operation, Clock::now() - start);

  if (exchange.status() != 0) return reply.status;
  if (reply.json.empty())
    exchange.respond(reply.status, reply.headers);
  else
    exchange.respond_json(reply.status, reply.json, reply.headers);
  return reply.status;
}

int Api::route_to_guest(HttpExchange& exchange, GuestAddress address, std::string& operation) {
  const char* kind = address.port == kEnvdPort ? "envd" : "proxy";
  operation = fleet_ != nullptr ? kForwarded : kind;
  if (address.sandbox_id.empty()) address.sandbox_id = signers_.find(exchange.request()).value_or("");
  if (address.sandbox_id.empty()) throw HttpError(401, "invalid signature, or its sandbox is gone");
  if (fleet_ == nullptr) return serve_guest(exchange, address);
  try {
    return Forwarding(*fleet_, exchange, options_.domain).to_owner(address.sandbox_id, true, [&] {
      operation = kind;
      return serve_guest(exchange, address);
    });
  } catch (const Error& error) {
    if (error.fault() == Fault::not_found && operation == kForwarded) throw HttpError(502, error.what());
    throw;
  }
}

int Api::serve_guest(HttpExchange& exchange, const GuestAddress& address) {
  const GuestLease guest = admit_to_guest(exchange, address);
  if (address.port == kEnvdPort) {
    serve_envd(exchange, guest);
  } else {
    const SandboxInfo& sandbox = guest.sandbox;
    const ProxyRules rules{masked_host(sandbox.options.proxy_host_mask, address.port),
                           {options_.key, sandbox.access_token, sandbox.traffic_token}};
    proxy_exchange(exchange, *dial_guest_port(exchange, *guest.link, address.port), rules);
  }
  return exchange.status();
}

// Tokens are checked first, so that a stranger cannot wake a paused sandbox.
GuestLease Api::admit_to_guest(const HttpExchange& exchange, const GuestAddress& address) {
  const HttpRequest& request = exchange.request();
  try {
    const SandboxInfo sandbox = manager_.get(address.sandbox_id);
    if (address.port == kEnvdPort) {
      check_envd_access(request, sandbox, std::chrono::system_clock::now());
    } else if (!sandbox.options.public_traffic &&
               !same_secret(request.headers.get("E2b-Traffic-Access-Token"), sandbox.traffic_token)) {
      throw HttpError(403, "the sandbox's traffic token is missing or wrong (E2b-Traffic-Access-Token)");
    }
    return manager_.guest(sandbox.id, while_client_waits(exchange));
  } catch (const Moved&) {
    throw;
  } catch (const Error& error) {
    // A 502 would tell the SDKs that the sandbox is gone.
    if (error.fault() == Fault::unavailable && fleet_ != nullptr) throw HttpError(503, error.what());
    if (error.fault() != Fault::not_found && error.fault() != Fault::conflict) throw;
    const std::string cause = error.what();
    throw HttpError(502, cause.ends_with("was not found") ? cause : cause + ", so a running one was not found");
  }
}

}  // namespace tercet::sandbox
