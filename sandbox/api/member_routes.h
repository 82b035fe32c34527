#pragma once

#include "api/routes.h"

namespace tercet::sandbox {

Reply report_readiness(const ControlCall& call);
Reply list_members(const ControlCall& call);
Reply drain_member(const ControlCall& call);  // DELETE takes it back

}  // namespace tercet::sandbox
