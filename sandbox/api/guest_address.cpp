#include "api/guest_address.h"

#include "api/api_options.h"
#include "api/credentials.h"
#include "common/encoding.h"

namespace tercet::sandbox {
namespace {

// Any domain will do. An id's length sets it apart from a host's own name, such as 10-0-0-7.example or 1-gpu.lab.
std::optional<GuestAddress> address_in_host(const std::string& host) {
  const std::string label = lower_case(host.substr(0, host.find_first_of(".:")));
  const std::size_t dash = label.find('-');
  const auto port = parse_integer<std::uint16_t>(label.substr(0, dash));
  if (!port || *port == 0 || dash == std::string::npos) return std::nullopt;
  std::string id = label.substr(dash + 1);
  if (id.size() < 16 || id.find('-') != std::string::npos) return std::nullopt;
  return GuestAddress{std::move(id), *port};
}

}  // namespace

std::optional<GuestAddress> guest_address(const HttpRequest& request) {
  if (auto address = address_in_host(request.headers.get("Host"))) return address;
  if (std::string id = request.headers.get("E2b-Sandbox-Id"); !id.empty()) {
    const auto text = request.headers.find("E2b-Sandbox-Port");
    const std::uint16_t port = text ? parse_integer<std::uint16_t>(*text).value_or(0) : kEnvdPort;
    if (port == 0) throw HttpError(400, "E2b-Sandbox-Port must be a number from 1 to 65535");
    return GuestAddress{std::move(id), port};
  }
  if (is_signed_file_request(request)) return GuestAddress{"", kEnvdPort};
  return std::nullopt;
}

}  // namespace tercet::sandbox
