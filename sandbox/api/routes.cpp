#include "api/routes.h"

#include <array>

#include "api/listing.h"
#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

struct Refusal {
  std::string_view pattern;  // and everything under it
  const char* reason;
};

constexpr const char* kOtherTemplateRoutes =
    "builds begin at /v3/templates, their logs are in their status, and there are no teams or tag histories";

constexpr std::array kRefusals{
    Refusal{"/templates", kOtherTemplateRoutes},
    Refusal{"/v2/templates", kOtherTemplateRoutes},
    Refusal{"/v3/templates", kOtherTemplateRoutes},
    Refusal{"/default-templates", kOtherTemplateRoutes},
    Refusal{"/volumes", "there are no volumes"},
    Refusal{"/volumecontent", "there are no volumes"},
    Refusal{"/secrets", "there is no store of secrets"},
    Refusal{"/unstable/sandboxes/{id}/record", "nothing is kept of a sandbox that has ended"},
};

// Without its route, if the path fits.
std::optional<RouteMatch> fit_pattern(std::string_view pattern, std::string_view path, bool or_below) {
  const std::vector<std::string_view> wanted = split_text(pattern, '/');
  const std::vector<std::string_view> given = split_text(path, '/');
  if (or_below ? given.size() < wanted.size() : given.size() != wanted.size()) return std::nullopt;
  RouteMatch match{};
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    if (wanted[index].starts_with('{') && !given[index].empty())
      (wanted[index] == "{id}" ? match.id : match.item) = percent_decode(given[index]);
    else if (wanted[index] != given[index])
      return std::nullopt;
  }
  return match;
}

}  // namespace

Reply ControlCall::place(const std::string& origin, const std::function<Reply()>& here) const {
  if (fleet == nullptr) return here();
  const std::string name = without_default_tag(origin);
  return forwarding->place(name, [&] {
    Reply reply = here();
    fleet->note_warm(name);
    return reply;
  });
}

RouteMatch match_route(const HttpRequest& request) {
  const std::string_view method = request.method == "HEAD" ? std::string_view("GET") : request.method;
  std::string other_methods;
  for (const Route& route : control_routes()) {
    const std::optional<RouteMatch> match = fit_pattern(route.pattern, request.path, false);
    if (!match) continue;
    if (route.method == method) return {&route, match->id, match->item};
    other_methods.append(other_methods.empty() ? "" : ", ").append(route.method);
  }
  const std::string name = request.method + ' ' + request.path.substr(0, 200);
  for (const auto& [pattern, reason] : kRefusals) {
    if (fit_pattern(pattern, request.path, true))
      throw HttpError(501, name + " is not supported: " + reason, "not_supported");
  }
  if (!other_methods.empty()) throw HttpError(405, name + " is not a route; use " + other_methods, "unknown_route");
  // An SDK would take a 404 here to mean that the sandbox is gone.
  const int status = request.path.find("/sandboxes/") != std::string::npos ? 501 : 404;
  throw HttpError(status, name + " is not a route of this server", "unknown_route");
}

}  // namespace tercet::sandbox
