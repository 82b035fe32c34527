#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "loop/config.h"
#include "loop/run_state.h"
#include "memory/store.h"

// What can be had from the log alone, with no model and no tools.
namespace tercet::agent {

RunState replay(const Store& store, std::string_view run, std::int64_t context_tokens = 0);

// `running` only while a process holds it.
std::string status_of(const Store& store, const RunInfo& run);
RunReport report_of(const Store& store, const std::string& run, const RunState& state);

// By its id, or by a start of it that only one run has. Empty is the latest that a user started or forked.
RunInfo choose_run(const Store& store, const std::string& id);
// The run at the top of its hierarchy.
RunInfo root_of(const Store& store, RunInfo run);
std::string delegated_run_id(const std::string& caller, std::int64_t step, const std::string& call_id);

// The configuration that the run last had. It moves with the state folder, if that lies inside its own.
Config stored_config(const Store& store, const std::string& run, const ConfigFlags& flags = {});

// The new run shares the log up to the end of `step`, and with it the sandbox's snapshot. Returns its id.
std::string fork_run(Store& store, const std::string& run, std::int64_t step, const std::string& message);

}  // namespace tercet::agent
