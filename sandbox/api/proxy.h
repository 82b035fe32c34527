#pragma once

#include <string>
#include <vector>

#include "common/http.h"
#include "protocol/guest_link.h"

namespace tercet::sandbox {

struct ProxyRules {
  std::string host;                  // replaces the client's Host, if not empty
  std::vector<std::string> secrets;  // a header that carries one stays behind
};

// Passes one request to a server in a guest, and its answer back, both as they come. An upgraded connection, such as
// a WebSocket, is relayed until it ends. A malformed answer is HttpError 502.
void proxy_exchange(HttpExchange& exchange, GuestStream& guest, const ProxyRules& rules);

}  // namespace tercet::sandbox
