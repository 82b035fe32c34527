#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "image/recipe.h"
#include "manager/step_budget.h"
#include "manager/template_group.h"
#include "manager/uploads.h"

namespace tercet::sandbox {

struct Services;
struct SourceRecord;
struct StoredSnapshot;
class Templates;

struct BuildOrder {
  std::string name;  // or a template's id; it may end in a tag
  std::vector<std::string> tags;
  Shape shape;
  int least_free_mib = 0;
};

enum class BuildState : std::uint8_t { waiting, building, ready, error };

struct BuildLine {
  WallTime at;
  std::string step;  // "base", a number from 1, or "finalize"
  std::string text;
};

struct BuildReport {
  SnapshotInfo info;  // its mark, its shape, and when it was opened
  std::vector<std::string> tags;
  BuildState state = BuildState::ready;
  WallTime updated_at;
  BuildLine failure;
  std::vector<BuildLine> lines;
};

// Builds templates in the background, and keeps their tags. A build is in the catalog once it is ready, and only then
// gets its tags. All else of it is in memory. Thread-safe.
//
//   open -> waiting -> start -> building (in turn, on a few threads) -> ready, or error
class Builder {
 public:
  Builder(Services& services, Templates& templates);
  ~Builder() { stop(); }
  void stop();  // cancels every build, and waits for them

  const Uploads& uploads() const { return uploads_; }
  BuildReport open(const BuildOrder& order);
  // False if too many are building already.
  bool start(const std::string& template_id, const std::string& build_id, Recipe recipe);
  void cancel(const std::string& template_id, const std::string& build_id);
  BuildReport report(const std::string& template_id, const std::string& build_id, std::size_t first_line,
                     std::size_t most_lines);
  std::vector<BuildReport> list(const std::string& template_id);  // without their lines
  std::size_t under_way();  // with those that were opened lately, whose files may be on their way

  // By a name or an id, of a snapshot too. One that nothing has yet is the id that a build would give it.
  std::string template_id(const std::string& name);
  std::optional<TemplateGroup> find(const std::string& template_id);
  // The catalog's name for NAME:TAG, ID:TAG or NAME:BUILD, in any case. What names no built template stays as it is.
  std::string entry_name(const std::string& reference);
  BuildReport add_tags(const std::string& reference, const std::vector<std::string>& tags);
  void remove_tags(const std::string& template_id, const std::vector<std::string>& tags);
  bool remove_build(const std::string& template_id, const std::string& build_id);  // with its tags
  bool remove(const std::string& template_id);  // with its builds and the cached steps that it used last

 private:
  struct Job;

  std::shared_ptr<Job> find_job(const std::string& template_id, const std::string& build_id) const;
  void interrupt(const std::shared_ptr<Job>& job, const std::string& why);
  void work();
  void run(Job& job);
  void log(Job& job, std::string_view text, bool is_output);
  void check_names(const SnapshotInfo& build, const std::vector<std::string>& tags);
  void put_tags(const SourceRecord& build, const std::vector<std::string>& tags, const StoredSnapshot& snapshot);
  void tidy_up();

  Services& services_;
  Templates& templates_;
  Uploads uploads_;
  StepBudget step_budget_;  // under Services::naming
  std::mutex mutex_;        // comes after Services::naming
  std::condition_variable queued_;
  std::deque<std::shared_ptr<Job>> jobs_;  // oldest first
  std::deque<std::shared_ptr<Job>> queue_;
  std::vector<std::thread> workers_;
  bool stopping_ = false;
};

}  // namespace tercet::sandbox
