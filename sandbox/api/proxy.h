#pragma once

#include <string>
#include <vector>

#include "common/http.h"
#include "protocol/guest_link.h"

namespace tercet::sandbox {

struct ProxyRules {
  std::string host;                  // replaces the client's Host, if not empty
  std::vector<std::string> secrets;  // a header that carries one stays behind
  // If set, the other end is a member of the fleet. It gets these headers, and every credential.
  std::optional<HttpHeaders> for_member{};
  const std::string* body = nullptr;  // if it has been read already
};

std::string proxied_request(const HttpRequest& request, const ProxyRules& rules);  // its head, and any such body
std::size_t read_while_client_waits(const HttpExchange& exchange, GuestStream& guest, std::span<char> into);

// Passes one request to a server in a guest, and its answer back, both as they come. An upgraded connection, such as
// a WebSocket, is relayed until it ends. A malformed answer is HttpError 502.
void proxy_exchange(HttpExchange& exchange, GuestStream& guest, const ProxyRules& rules);

}  // namespace tercet::sandbox
