#pragma once

#include <string_view>

namespace tercet::sandbox {

// The agent: a static x86-64 program, which is every guest's /init.
std::string_view guest_agent_program();

}  // namespace tercet::sandbox
