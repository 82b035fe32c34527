#include "link/links.h"

#include <condition_variable>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "memory/store.h"

namespace tercet::agent {
namespace {

constexpr std::string_view kLinkPrefix = "link/";

LinkReport parse_link_note(const std::string& key, const std::string& note) {
  const Json fields = parse_json(note);
  LinkReport report{key.substr(kLinkPrefix.size()), LinkState::online, fields.value("since", ""),
                    fields.value("cause", "")};
  for (const LinkState state : {LinkState::degraded, LinkState::transitioning, LinkState::offline})
    if (fields.value("state", "") == to_string(state)) report.state = state;
  return report;
}

// A note is only a hint, and a tool's result must never be lost for the sake of one.
std::optional<LinkState> noted_state(const Store& store, const std::string& key) {
  try {
    const auto note = store.get(key);
    return note ? std::optional(parse_link_note(key, *note).state) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

std::string link_remark(const LinkReport& link) {
  return "link " + link.name + " is " + std::string(to_string(link.state)) + (link.cause.empty() ? "" : ": ") +
         link.cause;
}

Links::Links(const LinkConfig& config, Store& store, Observer on_change)
    : config_(config), store_(store), on_change_(std::move(on_change)) {}

void Links::succeeded(const std::string& name) { record(name, nullptr); }

void Links::failed(const std::string& name, const std::string& cause) { record(name, &cause); }

void Links::record(const std::string& name, const std::string* failure) {
  std::unique_lock lock(mutex_);
  const std::string key = std::string(kLinkPrefix) + name;
  auto link = links_.find(name);
  std::optional<LinkState> noted;
  if (link != links_.end()) {
    noted = link->second.monitor.state();
  } else {
    noted = noted_state(store_, key);
    // A first failure confirms what an earlier process found; a first success is a fresh start.
    const LinkState first = failure != nullptr ? noted.value_or(LinkState::online) : LinkState::online;
    link = links_.emplace(name, Link{LinkMonitor(config_, std::random_device{}(), first)}).first;
  }
  auto& [monitor, cause] = link->second;
  if (failure != nullptr) {
    cause = *failure;
    monitor.failed(Clock::now());
  } else {
    monitor.succeeded(Clock::now());
  }
  if (noted == monitor.state()) return;

  const LinkReport report{name, monitor.state(), rfc3339(std::chrono::system_clock::now()),
                          monitor.state() == LinkState::online ? "" : cause};
  try {
    store_.put(key, dump_json({{"state", to_string(report.state)}, {"since", report.since}, {"cause", report.cause}}),
               Sync::later);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the step's own commit reports a full disk
  }
  lock.unlock();
  if (on_change_ && noted.value_or(LinkState::online) != report.state) on_change_(report);
}

LinkState Links::state(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return links_.contains(name) ? links_.at(name).monitor.state() : LinkState::online;
}

std::string Links::cause(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return links_.contains(name) ? links_.at(name).cause : "";
}

Deadline Links::next_attempt(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return links_.contains(name) ? links_.at(name).monitor.next_attempt() : Deadline{};
}

bool Links::wait_until_due(const std::string& name, Deadline deadline, const std::stop_token& stop) const {
  const Deadline due_at = next_attempt(name);
  return std::max(due_at, Clock::now()) <= deadline && sleep_until(due_at, stop);
}

std::vector<LinkReport> stored_links(const Store& store) {
  std::vector<LinkReport> reports;
  for (const auto& [key, note] : store.with_prefix(kLinkPrefix)) reports.push_back(parse_link_note(key, note));
  return reports;
}

bool sleep_until(Deadline deadline, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, stop, deadline, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace tercet::agent
