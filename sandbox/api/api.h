#pragma once

#include <atomic>
#include <shared_mutex>

#include "api/api_options.h"
#include "api/guest_address.h"
#include "api/metrics.h"
#include "api/reply_cache.h"
#include "api/routes.h"
#include "api/signers.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// E2B's control plane, its data plane and the proxy to guests' ports, on one port. Thread-safe.
class Api {
 public:
  Api(Manager& manager, ApiOptions options, Fleet* fleet = nullptr)
      : manager_(manager), options_(std::move(options)), fleet_(fleet), signers_(manager) {}

  // Every request is routed and checked by itself, whatever came before it on its connection.
  void handle(HttpExchange& exchange);
  void finish_control_requests();  // refuses new ones, and waits a while for those that are under way

 private:
  StillWanted while_client_waits(const HttpExchange& exchange) const;
  int serve_control(HttpExchange& exchange, std::string& operation);
  int answer_control(const ControlCall& call, const Route& route);
  int route_to_guest(HttpExchange& exchange, GuestAddress address, std::string& operation);
  int serve_guest(HttpExchange& exchange, const GuestAddress& address);
  GuestLease admit_to_guest(const HttpExchange& exchange, const GuestAddress& address);

  Manager& manager_;
  ApiOptions options_;
  Fleet* fleet_;
  Signers signers_;
  std::atomic<bool> stopping_ = false;
  std::shared_timed_mutex control_requests_;  // each holds it
  Metrics metrics_;
  ReplyCache replies_{10'000};
};

}  // namespace tercet::sandbox
