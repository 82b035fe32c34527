#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/http.h"

namespace tercet::sandbox {

struct GuestAddress {
  std::string sandbox_id;  // empty for a signed file URL, whose signature alone tells the sandbox
  std::uint16_t port = 0;

  bool operator==(const GuestAddress&) const = default;
};

// From a Host of the form PORT-ID.domain, or else from E2B's headers. Nothing for a request to the control plane.
std::optional<GuestAddress> guest_address(const HttpRequest& request);

}  // namespace tercet::sandbox
