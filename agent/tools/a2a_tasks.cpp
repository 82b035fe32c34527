#include "tools/a2a_tasks.h"

#include <algorithm>

#include "common/encoding.h"
#include "common/error.h"
#include "common/sha256.h"
#include "link/links.h"
#include "tools/a2a_wire.h"
#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

constexpr int kTaskNoteVersion = 1;
constexpr std::size_t kMaxWaitingTasks = 10'000;
constexpr std::size_t kRememberedTurns = 8;
constexpr std::size_t kRememberedTurnBytes = 4096;
// A note is small, because a listing reads them all. The request holds the message, and the text that is run.
constexpr std::string_view kTaskNotePrefix = "a2a/task/";

std::string note_key(const std::string& id) { return std::string(kTaskNotePrefix) + id; }
std::string request_key(const std::string& id) { return "a2a/request/" + id; }
std::string conversation_key(const std::string& context) { return "a2a/context/" + sha256_hex(context); }

Json read_task_note(const std::string& text) {
  Json note = parse_json(text);
  if (field_of(note, "version") != kTaskNoteVersion)
    throw Error(Fault::corrupt, "an A2A task is stored in version " + dump_json(field_of(note, "version")) +
                                    ", and this release reads version " + std::to_string(kTaskNoteVersion));
  return note;
}

bool is_given_up(const Json& note) { return note.contains("cancelled") || note.contains("error"); }

bool goes_on_by_itself(RunStatus status) {
  return status == RunStatus::running || status == RunStatus::waiting || status == RunStatus::interrupted;
}

// A task's state, and what to say of it.
std::pair<const char*, std::string> task_state(const Json& note, const std::optional<RunReport>& report) {
  if (report && report->status == RunStatus::done) return {"TASK_STATE_COMPLETED", report->reason};
  if (note.contains("cancelled")) return {"TASK_STATE_CANCELED", report ? report->reason : ""};
  if (report && report->status == RunStatus::in_doubt)
    return {"TASK_STATE_INPUT_REQUIRED", report->reason + ". The agent's operator must settle the run " + report->run};
  if (note.contains("error")) return {"TASK_STATE_FAILED", text_of(note, "error")};
  if (!report) return {"TASK_STATE_SUBMITTED", ""};
  return {goes_on_by_itself(report->status) ? "TASK_STATE_WORKING" : "TASK_STATE_FAILED", report->reason};
}

}  // namespace

A2aTasks::A2aTasks(ServedAgent agent, Store& store, int workers) : agent_(std::move(agent)), store_(store) {
  for (const auto& [changed, id] : list("")) {
    const auto run = store_.find_run(id);
    const bool unfinished = !run || (run->status != "done" && goes_on_by_itself(agent_.report(id).status));
    if (unfinished && !is_given_up(note_of(id))) queue_.push_front(id);
  }
  for (int count = 0; count < workers; ++count)
    workers_.emplace_back([this](const std::stop_token& closing) { work(closing); });
}

A2aTasks::~A2aTasks() {
  for (std::jthread& worker : workers_) worker.request_stop();
}

bool A2aTasks::exists(const std::string& id) const { return store_.get(note_key(id)).has_value(); }

Json A2aTasks::note_of(const std::string& id) const {
  const auto text = store_.get(note_key(id));
  if (!text) throw Error(Fault::not_found, "there is no task " + id.substr(0, 100));
  return read_task_note(*text);
}

void A2aTasks::amend(const std::string& id, const char* field, const Json& value) {
  Json note = note_of(id);
  note[field] = value;
  note["time"] = rfc3339(std::chrono::system_clock::now());
  store_.put(note_key(id), dump_json(note));
}

std::string A2aTasks::with_conversation(const Json& earlier, const std::string& text) const {
  std::string turns;
  for (const Json& id : earlier) {
    const Json task = describe(id.get<std::string>());
    for (const Json& answer : list_of(task, "artifacts"))
      turns += "User: " + parts_text(task["history"][0]).substr(0, kRememberedTurnBytes) +
               "\nYou: " + parts_text(answer).substr(0, kRememberedTurnBytes) + '\n';
  }
  return turns.empty() ? text : as_utf8("Earlier in this conversation:\n" + turns) + '\n' + text;
}

std::string A2aTasks::accept(const Json& message, const std::string& text) {
  std::string context = text_of(message, "contextId");
  const std::string digest = sha256_hex(dump_json(Json::array({message["messageId"], context, text})));
  std::string id = "a2a-" + digest.substr(0, 24);
  if (context.empty()) context = digest.substr(24, 24);
  Json conversation = parse_json(store_.get(conversation_key(context)).value_or("[]"));
  const Json request = {{"message", message}, {"task", with_conversation(conversation, text)}};

  const std::scoped_lock lock(mutex_);
  if (exists(id)) return id;
  if (queue_.size() >= kMaxWaitingTasks) throw Error(Fault::unavailable, "10,000 tasks are waiting already");
  store_.put(request_key(id), dump_json(request), Sync::later);
  store_.put(note_key(id), dump_json({{"version", kTaskNoteVersion},
                                      {"context", context},
                                      {"time", rfc3339(std::chrono::system_clock::now())}}));
  queue_.push_back(id);
  changed_.notify_all();
  conversation = parse_json(store_.get(conversation_key(context)).value_or("[]"));
  if (conversation.size() >= kRememberedTurns) conversation.erase(0);
  conversation.push_back(id);
  store_.put(conversation_key(context), dump_json(conversation), Sync::later);
  return id;
}

void A2aTasks::cancel(const std::string& id) {
  std::unique_lock lock(mutex_);
  amend(id, "cancelled", true);
  std::erase(queue_, id);
  if (running_.contains(id)) running_.at(id).request_stop();
  changed_.wait_for(lock, std::chrono::seconds(30), [&] { return !running_.contains(id); });
}

std::string A2aTasks::changed_at(const std::string& id, const Json& note) const {
  const auto run = store_.find_run(id);
  const std::chrono::system_clock::time_point updated(std::chrono::microseconds(run ? run->updated : 0));
  return std::max(text_of(note, "time"), rfc3339(updated));
}

Json A2aTasks::describe(const std::string& id) const {
  const bool running = [&] {
    const std::scoped_lock lock(mutex_);
    return running_.contains(id);
  }();
  const Json note = note_of(id);
  const auto report = !running && store_.find_run(id) ? std::optional(agent_.report(id)) : std::nullopt;
  const auto [state, remark] = running ? std::pair("TASK_STATE_WORKING", std::string()) : task_state(note, report);
  const Json belongs = {{"taskId", id}, {"contextId", note["context"]}};

  Json asked = parse_json(store_.get(request_key(id)).value_or("{}"), kMaxPeerJsonDepth)["message"];
  asked.update(belongs);
  Json task = {{"id", id},
               {"contextId", note["context"]},
               {"status", {{"state", state}, {"timestamp", changed_at(id, note)}}},
               {"history", Json::array({std::move(asked)})}};
  if (!remark.empty()) (task["status"]["message"] = text_message(id + "-status", "ROLE_AGENT", remark)).update(belongs);
  if (report && report->status == RunStatus::in_doubt) task["metadata"][kInDoubtField] = true;
  if (report && report->status == RunStatus::done)
    task["artifacts"].push_back({{"artifactId", "answer"}, {"parts", Json::array({{{"text", report->answer}}})}});
  return task;
}

std::vector<std::pair<std::string, std::string>> A2aTasks::list(const std::string& context) const {
  std::vector<std::pair<std::string, std::string>> tasks;
  for (const auto& [key, text] : store_.with_prefix(kTaskNotePrefix)) {
    const Json note = read_task_note(text);
    const std::string id = key.substr(kTaskNotePrefix.size());
    if (context.empty() || text_of(note, "context") == context) tasks.emplace_back(changed_at(id, note), id);
  }
  std::ranges::sort(tasks, std::greater<>());
  return tasks;
}

void A2aTasks::await_change(std::chrono::milliseconds longest) const {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest);  // NOLINT(bugprone-spuriously-wake-up-functions): the caller looks again
}

// Whether to come back to it.
bool A2aTasks::perform(const std::string& id, const std::stop_token& stop) {
  try {
    try {
      const Json request = parse_json(store_.get(request_key(id)).value_or("{}"), kMaxPeerJsonDepth);
      return goes_on_by_itself(agent_.run(text_of(request, "task"), {.id = id, .stop = stop}).status);
    } catch (const std::exception& failure) {
      if (store_.has_writer(id)) return true;  // another process has it for now
      const std::scoped_lock lock(mutex_);
      amend(id, "error", failure.what());
      return false;
    }
  } catch (const std::exception&) {
    return true;  // the store cannot even note the failure, and may be able to later
  }
}

void A2aTasks::work(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [this] { return !queue_.empty(); }) && !closing.stop_requested()) {
    const std::string id = queue_.front();
    queue_.pop_front();
    const std::stop_source stop = running_[id];
    changed_.notify_all();
    lock.unlock();
    const std::stop_callback on_closing(closing, [&stop] { stop.request_stop(); });
    const bool again = perform(id, stop.get_token());
    if (again) sleep_until(Clock::now() + std::chrono::seconds(1), stop.get_token());
    lock.lock();
    running_.erase(id);
    if (again && !stop.stop_requested()) queue_.push_back(id);
    changed_.notify_all();
  }
}

}  // namespace tercet::agent
