#pragma once

#include "api/api_options.h"
#include "api/guest_address.h"
#include "api/metrics.h"
#include "api/reply_cache.h"
#include "api/routes.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// E2B's control plane, its data plane and the proxy to guests' ports, on one port. Thread-safe.
class Api {
 public:
  Api(Manager& manager, ApiOptions options, Fleet* fleet = nullptr)
      : manager_(manager), options_(std::move(options)), fleet_(fleet) {}

  // Every request is routed and checked by itself, whatever came before it on its connection.
  void handle(HttpExchange& exchange);

 private:
  int serve_control(HttpExchange& exchange, std::string& operation);
  int answer_control(const ControlCall& call, const Route& route);
  int route_to_guest(HttpExchange& exchange, GuestAddress address, std::string& operation);
  int serve_guest(HttpExchange& exchange, const GuestAddress& address);
  std::string find_signer(const HttpRequest& request) const;
  GuestLease admit_to_guest(const HttpExchange& exchange, const GuestAddress& address);

  Manager& manager_;
  ApiOptions options_;
  Fleet* fleet_;
  Metrics metrics_;
  ReplyCache replies_{10'000};
};

}  // namespace tercet::sandbox
