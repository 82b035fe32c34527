// `ls`, `log` and `status`.
#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/printing.h"
#include "common/encoding.h"
#include "link/outbox.h"
#include "loop/history.h"

namespace tercet::agent {
namespace {

struct Inspection {
  StateOptions place;
  std::vector<std::string> words;
  bool json = false;
  bool flag = false;  // the command's own
};

std::string time_text(std::int64_t microseconds) {
  return rfc3339(std::chrono::system_clock::time_point(std::chrono::microseconds(microseconds)));
}

void list_runs(const Store& store, const std::string& /*run*/, const Inspection& options) {
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows{{"RUN", "STATUS", "STEPS", "UPDATED", "TASK"}};
  for (const RunInfo& run : store.runs()) {
    if (!run.caller.empty() && !options.flag) continue;
    const std::string status = status_of(store, run);
    list.push_back({{"run", run.id},
                    {"status", status},
                    {"steps", run.step},
                    {"task", run.title},
                    {"created", time_text(run.created)},
                    {"updated", time_text(run.updated)},
                    {"caller", run.caller.empty() ? Json() : Json(run.caller)},
                    {"origin", run.origin.empty() ? Json() : Json(run.origin)}});
    rows.push_back({run.id, status, std::to_string(run.step), time_text(run.updated).substr(0, 19) + "Z",
                    one_line(run.title, 60) + (run.origin.empty() ? "" : " (a fork of " + run.origin + ")")});
  }
  if (options.json) {
    print_output(dump_json(list));
  } else {
    print_columns(rows);
  }
}

void print_log(const Store& store, const std::string& run, const Inspection& options) {
  store.read(choose_run(store, run).id, [&options](const Record& record) {
    const Event event = decode_event(record).event;
    if (options.json) {
      print_output(dump_json({{"position", record.position},
                              {"step", record.step},
                              {"time", time_text(record.time)},
                              {"kind", record.kind},
                              {"hash", to_hex(record.hash)},
                              {"record", Json::parse(record.body)}}));
    } else {
      print_output(time_text(record.time).substr(0, 23) + "Z  step " + std::to_string(record.step) + "  " +
                   record.kind + ": " + summary_of(event));
    }
  });
}

void print_run_status(const Store& store, const std::string& run, bool json) {
  const RunReport report = report_of(store, run, replay(store, run));
  if (json) {
    print_output(dump_json(report_json(report)));
    return;
  }
  print_output("run " + run + ": " + std::string(to_string(report.status)) + " after " + std::to_string(report.steps) +
               " steps and " + std::to_string(report.tokens) + " tokens");
  if (!report.reason.empty()) print_output(report.reason);
  if (report.status == RunStatus::running) return;
  print_output(report.status == RunStatus::done ? report.answer : advice_for(report, store.folder()));
}

// Whether such a call is in doubt depends on its tool, which only `resume` looks up.
std::optional<ToolCall> call_without_result(const Store& store, const std::string& run) {
  const RunState state = replay(store, run);
  return state.calling ? std::optional(state.pending.front()) : std::nullopt;
}

void print_status(const Store& store, const std::string& run, const Inspection& options) {
  const Verified verified = options.flag ? store.verify() : Verified{};
  if (!run.empty()) {
    print_run_status(store, choose_run(store, run).id, options.json);
    return;
  }
  Json status{{"state", store.folder().string()}, {"node", store.id()},     {"runs", Json::object()},
              {"in_doubt", Json::array()},        {"links", Json::array()}, {"outbox", Json::object()}};
  std::vector<std::vector<std::string>> rows{{"state", store.folder().string()}, {"node", store.id()}};

  status["cut_off"] = Json::array();
  std::map<std::string, int> counts;
  for (const RunInfo& each : store.runs()) {
    if (!each.caller.empty()) continue;
    const std::string standing = status_of(store, each);
    ++counts[standing];
    const bool cut_off = standing == to_string(RunStatus::interrupted) || standing == to_string(RunStatus::failed);
    if (const auto call = cut_off ? call_without_result(store, each.id) : std::nullopt) {
      status["cut_off"].push_back({{"run", each.id}, {"id", call->id}, {"tool", call->name}});
      rows.push_back({"cut off", each.id + ": the call " + call->name + " (" + call->id +
                                     ") has no result; resume takes it up, or says that it is in doubt"});
    }
    if (each.status != to_string(RunStatus::in_doubt)) continue;
    const RunReport report = report_of(store, each.id, replay(store, each.id));
    status["in_doubt"].push_back(report_json(report));
    rows.push_back({"in doubt", each.id + ": " + one_line(report.reason, 400)});
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(std::to_string(count) + " " + name);
  status["runs"] = counts;
  rows.push_back({"runs", parts.empty() ? "none" : joined(parts)});

  for (const LinkReport& link : stored_links(store)) {
    const std::string state(to_string(link.state));
    status["links"].push_back({{"name", link.name}, {"state", state}, {"since", link.since}, {"cause", link.cause}});
    rows.push_back({"link " + link.name,
                    state + " since " + link.since + (link.cause.empty() ? "" : ": " + one_line(link.cause))});
  }

  parts.clear();
  const std::vector<OutboxDepth> depths = store.outbox_depths();
  for (const Priority priority : {Priority::critical, Priority::log, Priority::metadata}) {
    std::int64_t count = 0;
    for (const OutboxDepth& depth : depths) count += depth.priority == static_cast<int>(priority) ? depth.messages : 0;
    status["outbox"][std::string(to_string(priority))] = count;
    parts.push_back(std::to_string(count) + " " + std::string(to_string(priority)));
  }
  rows.push_back({"outbox", joined(parts)});

  if (options.flag) {
    status["verified"] = {{"runs", verified.runs}, {"records", verified.records}};
    rows.push_back({"verified", std::to_string(verified.records) + " records, and every chain holds"});
  }
  if (options.json) {
    print_output(dump_json(status));
  } else {
    print_columns(rows);
  }
}

using Inspect = void (*)(const Store&, const std::string& run, const Inspection&);

std::shared_ptr<Inspection> add_inspection(CLI::App& command, const char* about_run, Inspect inspect) {
  const auto options = std::make_shared<Inspection>();
  command
      .add_option(about_run != nullptr ? "RUN" : "CONFIG", options->words,
                  about_run != nullptr ? about_run : "A configuration, for its state folder")
      ->type_name("");
  options->place.add_to(command);
  command.add_flag("--json", options->json, "Print JSON");
  command.callback([options, inspect, about_run] {
    const std::string run = options->place.run_among(options->words);
    if (about_run == nullptr && !run.empty()) throw CLI::ExtrasError({run});
    inspect(Store(options->place.config().state, Store::Open::existing), run, *options);
  });
  return options;
}

}  // namespace

void add_inspection_commands(CLI::App& program) {
  CLI::App& ls = *program.add_subcommand("ls", "List the runs");
  ls.add_flag("-a,--all", add_inspection(ls, nullptr, list_runs)->flag, "Delegates' runs too");
  add_inspection(*program.add_subcommand("log", "Print a run's records, checking their chain of hashes"),
                 "By default the latest", print_log);
  CLI::App& status = *program.add_subcommand("status", "Show the runs, links and outbox, or one run");
  status.add_flag("--verify", add_inspection(status, "Show only this run", print_status)->flag,
                  "Check the whole store first");
}

}  // namespace tercet::agent
