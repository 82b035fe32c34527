#pragma once

#include "api/routes.h"

// What the web page shows beyond E2B's lists.
namespace tercet::sandbox {

Reply get_sandbox_output(const ControlCall& call);
Reply get_latency(const ControlCall& call);

}  // namespace tercet::sandbox
