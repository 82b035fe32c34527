#include "loop/journal.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/json.h"
#include "loop/history.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxPostedRecordBytes = 256 << 10;

// A configuration may hold secrets, and stays at home.
std::optional<Priority> priority_of(const Event& event) {
  if (std::holds_alternative<Configured>(event) || std::holds_alternative<Calling>(event)) return std::nullopt;
  if (std::holds_alternative<Answered>(event) || std::holds_alternative<Stopped>(event)) return Priority::critical;
  const bool about_run = std::holds_alternative<Started>(event) || std::holds_alternative<Resumed>(event);
  return about_run ? Priority::metadata : Priority::log;
}

}  // namespace

Journal::Journal(Store& store, NewRun run, std::int64_t context_tokens, OutboxSender* outbox, Observer observer)
    : store_(store), run_(std::move(run)), state_(context_tokens), outbox_(outbox), observer_(std::move(observer)) {
  if (!store.find_run(run_.id)) return;
  writer_ = store.open_run(run_.id);
  state_ = replay(store, run_.id, context_tokens);
  log_step_ = writer_->info().step;
  accounted_until_ = Clock::now();
}

void Journal::add(const Event& event) {
  const auto elapsed = std::chrono::duration_cast<Milliseconds>(Clock::now() - accounted_until_);
  accounted_until_ += elapsed;
  const Spent spent{std::exchange(tokens_, 0), elapsed.count()};
  const RunStatus before = state_.status;
  state_.apply(event, spent);
  if (state_.status != before) batch_.status = to_string(state_.status);

  // A rejected reply belongs to the step that it failed to become.
  log_step_ = std::max(log_step_, state_.step + (std::holds_alternative<Rejected>(event) ? 1 : 0));
  const Entry& entry = batch_.entries.emplace_back(encode_event(log_step_, event, spent));
  if (outbox_ != nullptr) post_event(event, entry);
  if (observer_) unannounced_.push_back({run_.id, entry.step, entry.kind, summary_of(event)});
}

void Journal::post_event(const Event& event, const Entry& entry) {
  const auto priority = priority_of(event);
  if (!priority) return;
  std::string body = dump_json({{"run", run_.id},
                                {"position", state_.records},
                                {"step", entry.step},
                                {"kind", entry.kind},
                                {"summary", summary_of(event)}});
  if (entry.body.size() <= kMaxPostedRecordBytes) body.insert(body.size() - 1, R"(,"record":)" + entry.body);
  post(*priority, run_.id + ":" + std::to_string(state_.records), std::move(body));
}

void Journal::post(Priority priority, const std::string& key, std::string body) {
  batch_.outbox.push_back(outbox_message(priority, key, std::move(body)));
}

void Journal::commit(Sync sync) {
  if (batch_.entries.empty()) return;
  batch_.sync = sync;
  failed_ = true;
  if (writer_) {
    writer_->commit(batch_);
  } else {
    writer_ = store_.create_run(run_, batch_);
  }
  failed_ = false;
  if (outbox_ != nullptr && !batch_.outbox.empty()) outbox_->wake();
  batch_ = {};
  for (const RunEvent& event : std::exchange(unannounced_, {})) observer_(event);
}

void Journal::notice(const std::string& text) const {
  if (observer_) observer_({run_.id, state_.step, "notice", text});
}

}  // namespace tercet::agent
