#pragma once

#include <vector>

#include "loop/config.h"
#include "loop/toml_section.h"

namespace tercet::agent {

// [agent] with the file's [budget], [help], [[rule]] and [[policy]], and then each [agents.NAME].
std::vector<AgentConfig> read_agents(TomlSection& file);

// Refuses what cannot be the name of a tool.
void check_name(const TomlSection& section, std::string_view key, const std::string& name);

}  // namespace tercet::agent
