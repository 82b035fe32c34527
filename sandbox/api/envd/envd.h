#pragma once

#include "common/http.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// E2B's data plane. On E2B a server inside the guest answers it; here the host does, and asks the agent.
// The caller has checked the request's token or signature.
void serve_envd(HttpExchange& exchange, const GuestLease& guest);

}  // namespace tercet::sandbox
