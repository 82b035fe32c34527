#pragma once

#include <span>
#include <string>

#include "api/api_options.h"
#include "api/forwarding.h"
#include "api/metrics.h"
#include "api/reply_cache.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// One request to the control plane, whose key has been checked.
struct ControlCall {
  Manager& manager;
  const ApiOptions& options;
  Metrics& metrics;
  HttpExchange& exchange;
  const HttpRequest& request;
  std::string id;    // what stood for {id} in the route
  std::string item;  // and for {build}, {hash} or {member}
  std::string body;
  StillWanted wanted;
  Fleet* fleet = nullptr;
  Forwarding* forwarding = nullptr;  // whenever there is a fleet

  std::string domain() const { return request.headers.find(kDomainHeader).value_or(options.domain); }
  // Makes a sandbox or a build, in a fleet on the best member for it. `origin` is the name of its template.
  Reply place(const std::string& origin, const std::function<Reply()>& here) const;
};

struct Route {
  std::string_view method;
  std::string_view pattern;
  const char* operation;
  Reply (*serve)(const ControlCall&);  // its reply is not sent if it has answered by itself
};

std::span<const Route> control_routes();

struct RouteMatch {
  const Route* route;
  std::string id;
  std::string item;
};

// An HttpError that names the request, and says whether it is one of E2B's that the server leaves out.
RouteMatch match_route(const HttpRequest& request);

}  // namespace tercet::sandbox
