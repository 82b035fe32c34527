#pragma once

#include <string>

#include "common/http.h"
#include "tools/a2a_tasks.h"

namespace tercet::agent {

// `url` is where clients reach serve_a2a_call.
std::string agent_card(const ServedAgent& agent, const std::string& url);

// One A2A 1.0 call in JSON-RPC, from a client that has been authenticated.
void serve_a2a_call(A2aTasks& tasks, HttpExchange& exchange);

}  // namespace tercet::agent
