#include "loop/runner.h"

#include <algorithm>

#include "common/sha256.h"
#include "loop/history.h"
#include "loop/mending.h"
#include "loop/tokens.h"
#include "loop/wording.h"

// NOLINTBEGIN(misc-no-recursion): a delegate is driven by its caller, and a hierarchy's depth is bounded
namespace tercet::agent {
namespace {

constexpr int kTriesInDoubt = 3;
constexpr int kTriesToRecord = 6;
constexpr Milliseconds kFirstPauseToRecord{100};
constexpr std::size_t kTitleBytes = 200;

NewRun new_run(const std::string& id, const std::string& caller, const std::string& task) {
  return {id, one_line(task, kTitleBytes), std::string(to_string(RunStatus::running)), caller};
}

std::string doubt_about(const ToolCall& call, const std::string& cause) {
  return "the call " + call.name + " " + one_line(call.arguments) + " (" + call.id +
         ") may or may not have had its effect: " + cause;
}

}  // namespace

Runner::Runner(Deployment& deployment, Hierarchy& hierarchy, const std::string& run, const std::string& caller,
               Started start)
    : deployment_(deployment),
      hierarchy_(hierarchy),
      start_(std::move(start)),
      journal_(deployment.store, new_run(run, caller, start_.task), deployment.models.largest_prompt(),
               deployment.outbox.get(), hierarchy.options.on_event),
      agent_(deployment.agent(state().records > 0 ? state().start.agent : start_.agent)) {}

RunReport Runner::drive() {
  if (state().records > 0 && !start_.task.empty() && start_.task != state().start.task) {
    throw Error(Fault::conflict, "the run " + journal_.run() + " exists, with another task");
  }
  if (hierarchy_.options.settlement && !state().calling) {
    throw Error(Fault::conflict, "the run " + journal_.run() + " has no call in doubt");
  }
  if (state().status != RunStatus::done) open();
  try {
    while (state().status == RunStatus::running) advance();
  } catch (const Halt& halt) {
    journal_.add(halt.stopped);
  } catch (const std::exception& error) {
    if (journal_.has_failed()) throw;
    journal_.add(Stopped{RunStatus::failed, error.what()});
    journal_.commit();
    throw;
  }
  journal_.commit();
  return report_of(deployment_.store, journal_.run(), state());
}

void Runner::open() {
  if (state().records == 0) {
    begin();
  } else {
    journal_.add(Resumed{state().status == RunStatus::running ? RunStatus::interrupted : state().status});
  }
  const Config& config = deployment_.config;
  const Configured now{config.source, config.folder, std::filesystem::weakly_canonical(config.state)};
  const Configured& then = state().configuration;
  if (now.toml != then.toml || now.folder != then.folder || now.state != then.state) journal_.add(now);
  journal_.commit();
}

void Runner::begin() {
  const std::int64_t count = deployment_.config.memory.recall;
  if (deployment_.memory && count > 0) {
    try {
      start_.recalled = deployment_.memory->recall(start_.task, count);
    } catch (const Error& error) {
      if (error.fault() != Fault::unavailable) throw;
      journal_.notice(std::string("going on without long-term memory: ") + error.what());
    }
    // Notes may take a quarter of the prompt.
    const std::int64_t share = deployment_.models.largest_prompt() / 4 / count;
    for (std::string& note : start_.recalled) note.resize(head_within(note, share).size());
  }
  journal_.add(start_);
}

void Runner::advance() {
  if (hierarchy_.options.stop.stop_requested()) throw Halt(RunStatus::interrupted, "it was asked to stop");
  if (state().pending.empty()) {
    decide();
  } else {
    finish_pending_call();
  }
}

Catalog Runner::catalog() const { return {deployment_, agent_, state().memory.has_long_result()}; }

// The store's random id keeps two devices' keys apart, even where their runs have the same name.
std::string Runner::key_for(const std::string& what) const {
  const std::string place = deployment_.store.id() + "/" + journal_.run() + "/" + std::to_string(state().step + 1);
  return sha256_hex(place + "/" + what).substr(0, 32);
}

void Runner::decide() {
  const Counsel counsel{.ask =
                            [this](const Question& question) {
                              const std::string key = "ask_" + key_for("record " + std::to_string(state().records));
                              Consulted consulted =
                                  deployment_.models.ask(state().memory, question, key, hierarchy_.options);
                              journal_.spend(consulted.reply.prompt_tokens + consulted.reply.reply_tokens);
                              return consulted;
                            },
                        .on_rejected = [this](const Rejected& rejected) { journal_.add(rejected); },
                        .notice = [this](const std::string& text) { journal_.notice(text); }};

  std::optional<Event> event;
  for (const Deadline give_up = Clock::now() + deployment_.config.link.patience; !event;) {
    const Offer& offer = catalog_.emplace(catalog()).offer();
    event = Decider(agent_, deployment_.guidance.at(agent_.name), state(), offer, counsel).decide();
    if (!event) await_missing_tools(give_up);
  }
  if (auto* decided = std::get_if<Decided>(&*event)) {
    for (std::size_t index = 0; index < decided->calls.size(); ++index) {
      decided->calls[index].id = "call_" + key_for("call " + std::to_string(index));
    }
  }
  journal_.add(*event);
  if (state().pending.empty()) journal_.commit();  // otherwise it goes with its first call
}

void Runner::await_link(const std::string& link, Deadline give_up) const {
  const std::stop_token& stop = hierarchy_.options.stop;
  if (deployment_.links.due(link) || deployment_.links.wait_until_due(link, give_up, stop)) return;
  if (stop.stop_requested()) throw Halt(RunStatus::interrupted, "it was asked to stop");
  throw Halt(RunStatus::waiting, "the link " + link + " is down: " + deployment_.links.cause(link));
}

void Runner::await_missing_tools(Deadline give_up) {
  journal_.commit();
  const std::vector<std::string> missing = deployment_.toolbox.missing();
  for (std::vector<std::string> left = missing; !left.empty() && left == missing;
       left = deployment_.toolbox.missing()) {
    await_link(std::ranges::min(left, {}, [this](const auto& link) { return deployment_.links.next_attempt(link); }),
               give_up);
    deployment_.toolbox.describe();
  }
}

void Runner::finish_pending_call() {
  const ToolCall call = state().pending.front();
  const Catalog& tools = catalog_ ? *catalog_ : catalog_.emplace(catalog());
  const std::optional<Catalog::Found> tool = tools.find(call.name);
  const bool delegated = tool && tool->home == ToolHome::delegate;  // then any doubt is the delegate's
  if (state().calling && !delegated) {
    if (settle(call)) return;
    if (state().calling && (!tool || !tool->idempotent)) {
      throw Halt(RunStatus::in_doubt, doubt_about(call, "its result was never recorded"));
    }
  }
  if (!tool && !tools.offer().missing.empty()) {
    await_missing_tools(Clock::now() + deployment_.config.link.patience);
    catalog_.reset();
  } else if (!tool) {
    record_result({call.id, true, "there is no tool \"" + one_line(call.name) + "\""});
  } else if (!canonical_object(call.arguments)) {
    record_result({call.id, true, "the arguments are not a JSON object"});
  } else {
    make_call(call, *tool);
  }
}

// Whether the call now has a result.
bool Runner::settle(const ToolCall& call) {
  const std::optional<Settlement> settlement = std::exchange(hierarchy_.options.settlement, std::nullopt);
  if (!settlement) return false;
  if (settlement->verdict == Settlement::Verdict::retry) {
    journal_.add(Unsent{call.id, "a user asked for it to be made again"});
    return false;
  }
  const bool failed = settlement->verdict == Settlement::Verdict::failed;
  const char* plain =
      failed ? "An operator found that the call failed." : "An operator confirmed that the call was done.";
  record_result({call.id, failed, settlement->result.empty() ? plain : settlement->result, "", true});
  return true;
}

void Runner::make_call(const ToolCall& call, const Catalog::Found& tool) {
  const LinkConfig& policy = deployment_.config.link;
  std::optional<Deadline> give_up;
  for (int doubts = 0;;) {
    const bool was_in_doubt = state().calling;
    if (!tool.link.empty() && !deployment_.links.due(tool.link)) {
      if (policy.skip_unreachable_tools && !was_in_doubt) {
        record_result({call.id, true, "the tool cannot be reached at present, and nothing was done"});
        return;
      }
      if (!give_up) give_up = Clock::now() + policy.patience;
      journal_.commit(Sync::later);
      await_link(tool.link, *give_up);
    }

    journal_.add(Calling{call.id, call.name});
    journal_.commit();
    Called called;
    try {
      called = dispatch(call, tool);
    } catch (const Error& error) {
      if (!was_in_doubt && tool.home != ToolHome::delegate) journal_.add(Unsent{call.id, error.what()});
      throw;
    }

    const auto& [outcome, content] = called.result;
    if (outcome == Outcome::done || outcome == Outcome::failed) {
      record_result({call.id, outcome == Outcome::failed, content, called.snapshot, false, called.fallback});
      return;
    }
    if (outcome == Outcome::not_sent && !was_in_doubt) journal_.add(Unsent{call.id, content});
    if (outcome == Outcome::in_doubt && !tool.idempotent) throw Halt(RunStatus::in_doubt, doubt_about(call, content));
    if (hierarchy_.options.stop.stop_requested()) throw Halt(RunStatus::interrupted, "it was asked to stop");
    if (outcome == Outcome::in_doubt && ++doubts == kTriesInDoubt) {
      throw Halt(RunStatus::in_doubt, doubt_about(call, content + " (tried " + std::to_string(doubts) + " times)"));
    }
    if (outcome == Outcome::not_sent) {
      if (!give_up) give_up = Clock::now() + policy.patience;
      if (tool.link.empty() || (Clock::now() > *give_up && !policy.skip_unreachable_tools)) {
        throw Halt(RunStatus::waiting, call.name + " cannot be reached: " + content);
      }
    }
  }
}

// The effect has happened and only memory knows, so a store that fails is given some seconds to recover.
void Runner::record_result(const Returned& result) {
  const std::string tool = state().pending.front().name;
  journal_.add(result);
  for (int tries = 1;; ++tries) {
    try {
      journal_.commit();
      return;
    } catch (const Error& error) {
      if (tries == kTriesToRecord || error.fault() == Fault::corrupt) {
        throw Error(error.fault(), std::string(error.what()) + "; the call " + tool + " (" + result.id +
                                       ") has run, and its result was not recorded: " + one_line(result.content, 2000));
      }
      if (tries == 1) journal_.notice(std::string(error.what()) + "; trying again");
      sleep_until(Clock::now() + kFirstPauseToRecord * (1 << (tries - 1)), {});
    }
  }
}

}  // namespace tercet::agent
// NOLINTEND(misc-no-recursion)
