#include "api/envd/guest_exchange.h"

#include <algorithm>

namespace tercet::sandbox::envd {

wire::Caller GuestExchange::caller(const std::string& user) const {
  const ProcessDefaults& defaults = guest_.sandbox.defaults;
  return {user.empty() ? defaults.user : user, defaults.folder};
}

wire::Pairs GuestExchange::environment() const {
  const SandboxInfo& sandbox = guest_.sandbox;
  Labels merged = sandbox.options.environment;
  merged.insert({{"E2B_SANDBOX", "true"}, {"E2B_SANDBOX_ID", sandbox.id}, {"E2B_TEMPLATE_ID", sandbox.template_id}});
  merged.insert(sandbox.defaults.environment.begin(), sandbox.defaults.environment.end());
  return {merged.begin(), merged.end()};
}

GuestCall GuestExchange::call(const wire::Request& request) const {
  return {*guest_.link, request, Clock::now() + std::chrono::seconds(30)};
}

std::optional<wire::Reply> GuestExchange::poll(GuestCall& call, Deadline until) const {
  for (;;) {
    if (auto reply = call.poll(std::min(until, check_client()))) return reply;
    if (Clock::now() >= until) return std::nullopt;
  }
}

wire::Reply GuestExchange::next(GuestCall& call) const {
  for (;;)
    if (auto reply = poll(call, kNoDeadline)) return std::move(*reply);
}

void GuestExchange::write(GuestCall& call, std::string_view bytes) const {
  while (!bytes.empty()) bytes.remove_prefix(call.write_some(bytes, check_client()));
}

// By the clock, and not only when the guest is silent: one that sends empty pieces for ever must not keep a thread.
Deadline GuestExchange::check_client() const {
  const Deadline now = Clock::now();
  if (now >= deadline_) throw DeadlineExceeded();
  if (now >= next_check_) {
    if (http_.client_gone()) throw Error(Fault::unavailable, "the client has gone, or the server is stopping");
    next_check_ = now + kCheckClientEvery;
  }
  return std::min(deadline_, next_check_);
}

std::string base_name(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return std::string(path == "/" ? path : path.substr(path.rfind('/') + 1));
}

}  // namespace tercet::sandbox::envd
