#include "manager/builder.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/encoding.h"
#include "manager/assembly.h"
#include "os/cores.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMaxQueuedBuilds = 512;
constexpr std::chrono::minutes kPatienceWithUploads{5};
constexpr std::size_t kRememberedBuilds = 1024;
constexpr std::size_t kMaxOutputBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxTagsAtOnce = 64;
constexpr std::size_t kKeptUntaggedBuilds = 4;
constexpr std::chrono::hours kBuildLimit{6};
constexpr std::chrono::hours kCacheLife{7 * 24};

// In a fleet it ends with the id of the member that builds, so that any other can find that one.
std::string new_uuid(const std::string& ending) {
  std::string text = to_hex(random_bytes(16)).substr(ending.size()) + ending;
  text[12] = '4';
  text[16] = '8';
  for (const int place : {20, 16, 12, 8}) text.insert(place, "-");
  return text;
}

std::vector<std::string> checked_tags(std::vector<std::string> tags) {
  if (tags.size() > kMaxTagsAtOnce) throw Error(Fault::invalid, "there may be at most 64 tags at once");
  for (std::string& tag : tags) tag = checked_tag(tag);
  std::ranges::sort(tags);
  tags.erase(std::ranges::unique(tags).begin(), tags.end());
  return tags;
}

std::string describe_step(const Step& step) {
  std::string text = step.verb + (step.stage ? " --from=" + std::to_string(*step.stage) : "");
  if (step.verb == "ARG" && is_proxy_argument(step.arguments[0])) return text + ' ' + step.arguments[0];
  for (const std::string& word : step.arguments) text += word.empty() ? "" : ' ' + word;
  return text;
}

}  // namespace

struct Builder::Job {
  BuildReport report;  // these three are under mutex_
  std::vector<BuildLine> lines;
  std::string cancellation;

  int least_free_mib = 0;
  Recipe recipe;
  std::string step = "base";
  std::size_t output_bytes = 0;

  void end(BuildState state, const std::string& why = "") {
    report.state = state;
    report.updated_at = std::chrono::system_clock::now();
    report.failure = {report.updated_at, step, why};
    recipe = {};  // which may hold a password
  }
};

Builder::Builder(Services& services, Templates& templates)
    : services_(services),
      templates_(templates),
      uploads_(services.options.state / "uploads-v1", services.store.scratch(),
               services.options.fleet != nullptr ? services.options.fleet->bucket() : nullptr),
      step_budget_(services.options.build_cache_mib * kMiB, [this](const std::string& snapshot) {
        return layer_sizes(services_.catalog, services_.store, snapshot);
      }) {
  tidy_up();
}

void Builder::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
}

BuildReport Builder::open(const BuildOrder& order) {
  check_shape(order.shape);
  const auto [name, tag] = split_reference(order.name);
  std::vector<std::string> tags = order.tags;
  if (!tag.empty() || tags.empty()) tags.push_back(tag.empty() ? kDefaultTag : tag);
  BuildMark mark{.template_id = template_id(name), .name = name, .id = new_uuid(services_.options.member)};
  if (const auto known = find(mark.template_id)) {
    mark.name = known->summary().name;
    if (!known->summary().sandbox_id.empty()) throw Error(Fault::conflict, '"' + name + "\" is the name of a snapshot");
  } else if (is_id(name)) {
    throw Error(Fault::not_found, "template " + name + " was not found");
  }
  mark.name = checked_template_name(mark.name);

  const auto job = std::make_shared<Job>();
  const WallTime now = std::chrono::system_clock::now();
  job->report = {{.id = mark.id, .shape = order.shape, .created_at = now, .build = mark},
                 checked_tags(tags),
                 BuildState::waiting,
                 now};
  job->least_free_mib = order.least_free_mib;
  check_names(job->report.info, job->report.tags);
  const std::scoped_lock lock(mutex_);
  if (jobs_.size() >= kRememberedBuilds)
    jobs_.erase(std::ranges::find_if(jobs_, [](const auto& old) { return old->report.state != BuildState::building; }));
  jobs_.push_back(job);
  return job->report;
}

std::shared_ptr<Builder::Job> Builder::find_job(const std::string& template_id, const std::string& build_id) const {
  for (const std::shared_ptr<Job>& job : jobs_)
    if (job->report.info.build.id == build_id && job->report.info.build.template_id == template_id) return job;
  return nullptr;
}

bool Builder::start(const std::string& template_id, const std::string& build_id, Recipe recipe) {
  report(template_id, build_id, 0, 0);  // or it throws
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Job> job = find_job(template_id, build_id);
  if (!job || job->report.state != BuildState::waiting)
    throw Error(Fault::conflict, "build " + build_id + " has been started already");
  const auto is_building = [](const auto& other) { return other->report.state == BuildState::building; };
  if (std::cmp_greater_equal(std::ranges::count_if(jobs_, is_building), kMaxQueuedBuilds)) return false;
  if (workers_.size() < std::clamp(usable_cores(), 4U, 64U)) workers_.emplace_back([this] { work(); });
  job->recipe = std::move(recipe);
  job->report.state = BuildState::building;
  queue_.push_back(job);
  queued_.notify_one();
  return true;
}

void Builder::cancel(const std::string& template_id, const std::string& build_id) {
  report(template_id, build_id, 0, 0);  // or it throws
  const std::scoped_lock lock(mutex_);
  if (const std::shared_ptr<Job> job = find_job(template_id, build_id)) interrupt(job, "the build was cancelled");
}

void Builder::interrupt(const std::shared_ptr<Job>& job, const std::string& why) {
  job->cancellation = why;
  if (job->report.state == BuildState::waiting || std::erase(queue_, job) > 0) job->end(BuildState::error, why);
}

BuildReport Builder::report(const std::string& template_id, const std::string& build_id, std::size_t first_line,
                            std::size_t most_lines) {
  std::unique_lock lock(mutex_);
  if (const std::shared_ptr<Job> job = find_job(template_id, build_id)) {
    BuildReport known = job->report;
    const auto rest = std::span(job->lines).subspan(std::min(first_line, job->lines.size()));
    known.lines.assign(rest.begin(), rest.begin() + std::ssize(rest.first(std::min(rest.size(), most_lines))));
    return known;
  }
  lock.unlock();
  for (BuildReport& kept : list(template_id))
    if (kept.info.build.id == build_id) return std::move(kept);
  throw Error(Fault::not_found,
              "build " + build_id + " was not found; one that is not ready ends when the server stops");
}

std::vector<BuildReport> Builder::list(const std::string& template_id) {
  std::vector<BuildReport> reports;
  const std::scoped_lock naming(services_.naming);
  const TemplateGroup group = find(template_id).value_or(TemplateGroup());
  for (const SnapshotInfo& build : group.builds())
    reports.push_back({build, group.tags_of(build.build.id), BuildState::ready, build.created_at});
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Job>& job : jobs_) {
    if (job->report.info.build.template_id == template_id && job->report.state != BuildState::ready)
      reports.emplace_back(job->report).tags.clear();
  }
  return reports;
}

std::size_t Builder::under_way() {
  const WallTime lately = std::chrono::system_clock::now() - kPatienceWithUploads;
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(jobs_, [&](const std::shared_ptr<Job>& job) {
    const BuildReport& report = job->report;
    return report.state == BuildState::building || (report.state == BuildState::waiting && report.updated_at > lately);
  });
}

void Builder::work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Job> job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      run(*job);
    } catch (const std::exception& error) {
      spdlog::warn("the build {} of {} has failed at step {}", job->report.info.build.id, job->report.info.build.name,
                   job->step);
      const std::scoped_lock failing(mutex_);
      job->end(BuildState::error, error.what());
    }
    tidy_up();
    lock.lock();
  }
}

void Builder::run(Job& job) {
  const Deadline limit = Clock::now() + kBuildLimit;
  const auto check = [&] {
    const std::scoped_lock lock(mutex_);
    if (stopping_) throw Error(Fault::unavailable, "the server is stopping");
    if (!job.cancellation.empty()) throw Error(Fault::conflict, job.cancellation);
    if (Clock::now() > limit) throw Error(Fault::unavailable, "the build has taken more than 6 hours");
  };
  const auto progress = [&](std::string_view line) {
    check();
    log(job, line, false);
  };
  Recipe& recipe = job.recipe;
  progress("FROM " + recipe.image + recipe.parent);
  if (!recipe.parent.empty()) recipe.parent = entry_name(recipe.parent);
  for (Step& step : recipe.steps)
    if (step.verb == "FROM" && !step.stage && step.arguments[0] == "template")
      step.arguments[1] = entry_name(step.arguments[1]);
  Assembly assembly(services_, templates_, uploads_, recipe, job.report.info,
                    {progress, [&](std::string_view line) { log(job, line, true); }, check});
  assembly.begin();
  for (std::size_t index = 0; index < recipe.steps.size(); ++index) {
    job.step = std::to_string(index + 1);
    progress('[' + job.step + '/' + std::to_string(recipe.steps.size()) + "] " + describe_step(recipe.steps[index]));
    assembly.apply(recipe.steps[index]);
  }
  job.step = "finalize";
  const StoredSnapshot stored = assembly.finish(job.least_free_mib);

  const std::scoped_lock naming(services_.naming);
  check();
  std::vector<std::string> tags = job.report.tags;
  tags.push_back(job.report.info.build.id);
  put_tags(assembly.result(), tags, stored);
  log(job, "template " + job.report.info.build.name + " is ready", false);
  const std::scoped_lock lock(mutex_);
  job.end(BuildState::ready);
}

void Builder::log(Job& job, std::string_view text, bool is_output) {
  if (is_output) {
    if (job.output_bytes > kMaxOutputBytes) return;
    job.output_bytes += sizeof(BuildLine) + text.size();
    if (job.output_bytes > kMaxOutputBytes) text = "further output of this build's commands is not kept";
  }
  const std::scoped_lock lock(mutex_);
  job.lines.push_back({std::chrono::system_clock::now(), job.step, std::string(text.substr(0, 2048))});
}

std::string Builder::template_id(const std::string& name) {
  if (const auto known = services_.catalog.find_source(name); known && !known->is_cached_step())
    return known->info.template_id();
  const std::string lower = lower_case(name);
  if (const auto builds = services_.catalog.sources_with(SourceField::build_name, lower); !builds.empty())
    return builds.front().info.template_id();
  return is_id(name) ? name : derived_id('t', lower);
}

std::optional<TemplateGroup> Builder::find(const std::string& template_id) {
  std::vector<SnapshotInfo> entries;
  for (SourceRecord& entry : services_.catalog.sources_with(SourceField::template_id, template_id))
    if (!entry.is_cached_step()) entries.push_back(std::move(entry.info));
  if (entries.empty()) return std::nullopt;
  return group_templates(std::move(entries)).begin()->second;
}

// A tag that is missing must not be looked for in a registry. Harbor knows this error by "does not exist".
std::string Builder::entry_name(const std::string& reference) {
  if (services_.catalog.find_source(reference)) return reference;
  auto [name, tag] = split_reference(reference);
  if (tag.empty()) tag = kDefaultTag;
  if (name == "base" && tag == kDefaultTag) return name;  // which is made at its first use, whatever its other tags
  const std::string id = template_id(name);
  const auto is_alive = [](const BuildReport& build) {
    return build.state == BuildState::ready || build.state == BuildState::building;
  };
  if (std::ranges::none_of(list(id), is_alive)) return reference;
  const TemplateGroup group = find(id).value_or(TemplateGroup());
  if (const SnapshotInfo* entry = group.find(tag)) return entry->name;
  throw Error(Fault::not_found, "tag '" + tag + "' does not exist for template '" + name + "'");
}

void Builder::check_names(const SnapshotInfo& build, const std::vector<std::string>& tags) {
  for (const std::string& tag : tags) {
    const std::string name = entry_for_tag(build, tag).name;
    if (const auto known = services_.catalog.find_source(name); known && !known->is_template())
      throw Error(Fault::conflict, '"' + name + "\" is the name of a snapshot");
  }
}

void Builder::put_tags(const SourceRecord& build, const std::vector<std::string>& tags,
                       const StoredSnapshot& snapshot) {
  check_names(build.info, tags);
  std::vector<SourceRecord> entries(tags.size(), build);
  for (std::size_t index = 0; index < tags.size(); ++index)
    entries[index].info = entry_for_tag(build.info, tags[index]);
  services_.catalog.put(std::move(entries), snapshot);
}

BuildReport Builder::add_tags(const std::string& reference, const std::vector<std::string>& tags) {
  const std::vector<std::string> clean = checked_tags(tags);
  const std::string name = entry_name(reference);
  const std::scoped_lock naming(services_.naming);
  const std::optional<SourceRecord> build = services_.catalog.find_source(name);
  if (!build) throw Error(Fault::not_found, "template '" + reference + "' was not found");
  if (build->info.build.id.empty())
    throw Error(Fault::invalid, "only a build can be tagged; build a template from '" + reference + "' first");
  put_tags(*build, clean, services_.catalog.open(build->snapshot, services_.store));
  return {build->info, clean};
}

void Builder::remove_tags(const std::string& template_id, const std::vector<std::string>& tags) {
  const std::scoped_lock naming(services_.naming);
  const TemplateGroup group = find(template_id).value_or(TemplateGroup());
  std::vector<std::string> ids;
  for (const std::string& tag : checked_tags(tags))
    if (const SnapshotInfo* entry = group.find(tag); entry != nullptr && !entry->build.id.empty())
      ids.push_back(entry->id);
  services_.catalog.remove_sources(ids);
}

bool Builder::remove_build(const std::string& template_id, const std::string& build_id) {
  const std::scoped_lock naming(services_.naming);
  const TemplateGroup group = find(template_id).value_or(TemplateGroup());
  std::vector<std::string> ids;
  for (const SnapshotInfo& entry : group.entries)
    if (entry.build.id == build_id) ids.push_back(entry.id);
  services_.catalog.remove_sources(ids);
  const std::scoped_lock lock(mutex_);
  if (!ids.empty()) std::erase(jobs_, find_job(template_id, build_id));
  return !ids.empty();
}

bool Builder::remove(const std::string& template_id) {
  const std::scoped_lock naming(services_.naming);
  std::vector<std::string> ids;
  for (const SourceRecord& entry : services_.catalog.sources_with(SourceField::template_id, template_id))
    ids.push_back(entry.info.id);
  services_.catalog.remove_sources(ids);
  const std::scoped_lock lock(mutex_);
  bool cancelled = false;
  std::erase_if(jobs_, [&](const std::shared_ptr<Job>& job) {
    if (job->report.info.build.template_id != template_id) return false;
    cancelled = true;
    const bool is_awaited = job->report.state == BuildState::building;  // by someone who must hear why it ends
    interrupt(job, "the template was deleted");
    return !is_awaited;
  });
  return cancelled || !ids.empty();
}

void Builder::tidy_up() try {
  uploads_.remove_unused(kCacheLife, services_.options.build_cache_mib * kMiB);
  const std::scoped_lock naming(services_.naming);
  std::vector<SourceRecord> sources = services_.catalog.sources(true);
  std::vector<std::string> ids;
  if (services_.options.fleet == nullptr) ids = step_budget_.excess(sources);  // a fleet's are in its bucket
  std::vector<SnapshotInfo> entries;
  for (SourceRecord& source : sources) {
    if (!source.is_cached_step())
      entries.push_back(std::move(source.info));
    else if (source.info.created_at < std::chrono::system_clock::now() - kCacheLife)
      ids.push_back(source.info.id);
  }
  for (const auto& [id, group] : group_templates(std::move(entries))) {
    std::size_t untagged = 0;
    for (const SnapshotInfo& build : group.builds())
      if (group.tags_of(build.build.id).empty() && ++untagged > kKeptUntaggedBuilds) ids.push_back(build.id);
  }
  if (!ids.empty()) services_.catalog.remove_sources(ids);
} catch (const std::exception& error) {
  spdlog::error("cannot remove old builds and cached steps: {}", error.what());
}

}  // namespace tercet::sandbox
