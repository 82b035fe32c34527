#pragma once

#include <string_view>

#include "protocol/guest_link.h"

namespace tercet::sandbox {

// The SDK's wait_for_port calls `ss`, and its wait_for_url `curl`. E2B installs both, and few images have them. So this
// checks from outside what such a command waits for. False for any other command, and for a URL beyond the guest.
bool is_ready_by_own_check(GuestLink& link, std::string_view command);

}  // namespace tercet::sandbox
