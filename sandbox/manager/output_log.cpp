#include "manager/output_log.h"

namespace tercet::sandbox {
namespace {

// Small, so that old output goes a little at a time.
constexpr std::size_t kOutputEntryBytes = std::size_t{8} << 10;

// With the list's links and the allocator's headers.
std::size_t cost_of_output(const OutputEntry& entry) { return sizeof entry + 48 + entry.bytes.size(); }

}  // namespace

OutputBudget& OutputBudget::of_process() {
  static auto* const budget = new OutputBudget;  // sandboxes that are left running outlive the statics
  return *budget;
}

// Numbers start at the clock, so that a reader sees a gap when the sandbox has come to another server or a later one.
OutputLog::OutputLog(OutputBudget& budget)
    : budget_(budget),
      origin_(std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1)),
      last_(origin_) {}

OutputLog::~OutputLog() {
  const std::scoped_lock lock(budget_.mutex);
  while (!entries_.empty()) drop_oldest();
}

void OutputLog::drop_oldest() {
  used_ -= cost_of_output(entries_.front());
  budget_.used -= cost_of_output(entries_.front());
  entries_.pop_front();
  if (entries_.empty()) budget_.by_age.erase(place_);
}

void OutputLog::append(std::uint32_t pid, OutputKind kind, std::string_view bytes) {
  const bool is_listed = !entries_.empty();
  entries_.push_back({++last_, std::chrono::system_clock::now(), pid, kind, std::string(bytes)});
  if (is_listed)
    budget_.by_age.splice(budget_.by_age.end(), budget_.by_age, place_);
  else
    place_ = budget_.by_age.insert(budget_.by_age.end(), this);
  used_ += cost_of_output(entries_.back());
  budget_.used += cost_of_output(entries_.back());
  while (used_ > budget_.bytes_each) drop_oldest();
  while (budget_.used > budget_.bytes_in_all) budget_.by_age.front()->drop_oldest();
}

OutputExcerpt OutputLog::read(std::optional<std::int64_t> after) const {
  const std::scoped_lock lock(budget_.mutex);
  const bool is_ours = after >= origin_ && after <= last_;
  const std::int64_t known = is_ours ? after.value_or(0) : origin_;
  OutputExcerpt excerpt{.last = last_};
  for (const OutputEntry& entry : entries_) {
    if (entry.number > known) excerpt.entries.push_back(entry);
  }
  excerpt.skipped = (after && !is_ours) || std::ssize(excerpt.entries) != last_ - known;
  return excerpt;
}

OutputLog::Recorder::~Recorder() {
  const std::scoped_lock lock(log_.budget_.mutex);
  if (chosen_) log_.recorded_.erase(pid_);
}

void OutputLog::Recorder::add(OutputKind kind, std::string_view bytes) {
  const std::scoped_lock lock(log_.budget_.mutex);
  chosen_ = chosen_ || log_.recorded_.insert(pid_).second;
  if (!chosen_) return;
  if (kind == OutputKind::command) bytes = bytes.substr(0, kOutputEntryBytes);
  for (std::size_t at = 0; at < bytes.size(); at += kOutputEntryBytes)
    log_.append(pid_, kind, bytes.substr(at, kOutputEntryBytes));
}

}  // namespace tercet::sandbox
