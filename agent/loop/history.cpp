#include "loop/history.h"

#include <algorithm>

#include "common/error.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

std::filesystem::path folder_now(const Configured& stored, const std::filesystem::path& state) {
  std::filesystem::path then = stored.state;
  std::filesystem::path now = std::filesystem::weakly_canonical(state);
  const std::filesystem::path folder = std::filesystem::weakly_canonical(stored.folder + "/.");
  while (then / "" != folder / "" && then.has_filename() && then.filename() == now.filename()) {
    then = then.parent_path();
    now = now.parent_path();
  }
  return then / "" == folder / "" && then != now ? now : std::filesystem::path(stored.folder);
}

}  // namespace

RunState replay(const Store& store, std::string_view run, std::int64_t context_tokens) {
  RunState state(context_tokens);
  store.read(run, [&state](const Record& record) {
    const LoggedEvent logged = decode_event(record);
    state.apply(logged.event, logged.spent);
  });
  return state;
}

std::string status_of(const Store& store, const RunInfo& run) {
  const bool abandoned = run.status == to_string(RunStatus::running) && !store.has_writer(run.id);
  return abandoned ? std::string(to_string(RunStatus::interrupted)) : run.status;
}

std::string delegated_run_id(const std::string& caller, std::int64_t step, const std::string& call_id) {
  return caller + "." + std::to_string(step) + "-" +
         call_id.substr(call_id.size() - std::min<std::size_t>(6, call_id.size()));
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the hierarchy
RunReport report_of(const Store& store, const std::string& run, const RunState& state) {
  RunReport report{.run = run,
                   .status = state.status,
                   .answer = state.answer.answer,
                   .fallback = !state.answer.reason.empty(),
                   .reason = state.reason,
                   .steps = state.step,
                   .tokens = state.spent.tokens};
  if (state.status == RunStatus::running && !store.has_writer(run)) report.status = RunStatus::interrupted;
  if (state.status == RunStatus::in_doubt && !state.pending.empty()) {
    const std::string below = delegated_run_id(run, state.step, state.pending.front().id);
    report.call_in_doubt =
        store.find_run(below) ? report_of(store, below, replay(store, below)).call_in_doubt : state.pending.front();
  }
  return report;
}

RunInfo choose_run(const Store& store, const std::string& id) {
  if (auto exact = id.empty() || id.starts_with('.') ? std::nullopt : store.find_run(id)) return *exact;
  std::vector<RunInfo> runs = store.runs();
  std::erase_if(runs, [&id](const RunInfo& run) { return !run.caller.empty() || !run.id.starts_with(id); });
  if (runs.empty()) {
    throw Error(Fault::not_found,
                "there is no run " + (id.empty() ? "" : "\"" + one_line(id) + "\" ") + "in " + store.folder().string());
  }
  if (!id.empty() && runs.size() > 1) {
    throw Error(Fault::invalid, "\"" + id + "\" begins " + std::to_string(runs.size()) + " runs' ids; give more of it");
  }
  return runs.back();
}

RunInfo root_of(const Store& store, RunInfo run) {
  while (!run.caller.empty()) run = choose_run(store, run.caller);
  return run;
}

Config stored_config(const Store& store, const std::string& run, const ConfigFlags& flags) {
  const Configured stored = replay(store, run).configuration;
  Config config = parse_config(stored.toml, folder_now(stored, store.folder()), "the configuration of " + run, flags);
  config.state = store.folder();
  return config;
}

std::string fork_run(Store& store, const std::string& run, std::int64_t step, const std::string& message) {
  RunState state(0);
  Configured latest;
  std::int64_t last_step = 0;
  store.read(run, [&](const Record& record) {
    const LoggedEvent logged = decode_event(record);
    if (const auto* configured = std::get_if<Configured>(&logged.event)) latest = *configured;
    if (begins_step(logged.event)) last_step = record.step;
    if (record.step <= step) state.apply(logged.event, logged.spent);
  });
  const std::string where = "step " + std::to_string(step) + " of " + run;
  if (step < 0 || step > last_step) {
    throw Error(Fault::invalid, "there is no " + where + ", which has steps 0 to " + std::to_string(last_step));
  }
  if (!state.pending.empty()) {
    throw Error(Fault::conflict, where + " has a call without a result; resume the run, or fork at the step before");
  }
  if (state.status == RunStatus::done && message.empty()) {
    throw Error(Fault::conflict, where + " is its answer; fork at an earlier step, or give a message to go on with");
  }

  const NewRun fork{.title = choose_run(store, run).title,
                    .status = std::string(to_string(RunStatus::running)),
                    .origin = run,
                    .fork_position = state.records};
  return store.create_run(fork, {{encode_event(step, Forked{run, message}, {}), encode_event(step, latest, {})}})
      .info()
      .id;
}

}  // namespace tercet::agent
