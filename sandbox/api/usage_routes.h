#pragma once

#include "api/routes.h"

namespace tercet::sandbox {

Reply get_sandbox_usage(const ControlCall& call);
Reply get_latest_usage(const ControlCall& call);

}  // namespace tercet::sandbox
