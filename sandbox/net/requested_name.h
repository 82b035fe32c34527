#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

// The server that a client's first bytes ask for. It is empty if they name none, or are malformed.
namespace tercet::sandbox {

using ClientBytes = std::function<std::size_t(std::span<char>)>;  // waits for some; 0 at the end

std::string name_in_http_request(const ClientBytes& read);
std::string name_in_tls_hello(const ClientBytes& read);

}  // namespace tercet::sandbox
