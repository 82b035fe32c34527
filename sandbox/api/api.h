#pragma once

#include "api/api_options.h"
#include "api/guest_address.h"
#include "api/metrics.h"
#include "api/reply_cache.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// E2B's control plane, its data plane and the proxy to guests' ports, on one port. Thread-safe.
class Api {
 public:
  Api(Manager& manager, ApiOptions options) : manager_(manager), options_(std::move(options)) {}

  // Every request is routed and checked by itself, whatever came before it on its connection.
  void handle(HttpExchange& exchange);

 private:
  int serve_control(HttpExchange& exchange, std::string& operation);
  int serve_guest(HttpExchange& exchange, const GuestAddress& address);
  SandboxInfo find_signer(const HttpRequest& request) const;
  GuestLease admit_to_guest(const HttpRequest& request, const GuestAddress& address);

  Manager& manager_;
  ApiOptions options_;
  Metrics metrics_;
  ReplyCache replies_{10'000};
};

}  // namespace tercet::sandbox
