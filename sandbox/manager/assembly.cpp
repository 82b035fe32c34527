#include "manager/assembly.h"

#include "common/sha256.h"
#include "common/text.h"
#include "image/text.h"
#include "manager/copy_step.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMaxVariablesBytes = std::size_t{512} << 10;
constexpr const char* kUsualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

}  // namespace

Assembly::Assembly(Services& services, Templates& templates, const Uploads& uploads, const Recipe& recipe,
                   SnapshotInfo wanted, Onlooker onlooker)
    : services_(services),
      templates_(templates),
      uploads_(uploads),
      recipe_(recipe),
      onlooker_(std::move(onlooker)),
      result_{.info = std::move(wanted)} {
  result_.info.build.start_command = recipe.start_command;
  result_.info.build.ready_command = recipe.ready_command;
}

void Assembly::begin() {
  if (!recipe_.parent.empty()) return begin_from_template();
  image_ = templates_.fetch(recipe_.image, onlooker_.progress, recipe_.login);
  result_.info.image = recipe_.image;
  disk_identity_ = image_.digest + ' ' + std::to_string(result_.info.shape.disk_mib);
  result_.defaults.environment = image_.environment;
  if (!like_docker_) return set_user("user", true);
  result_.defaults.user = image_.user;
  result_.defaults.folder = image_.folder.empty() ? "/" : image_.folder;
}

void Assembly::begin_from_template() {
  const SourceRecord parent = templates_.resolve(recipe_.parent);
  disk_ = services_.catalog.open(parent.snapshot, services_.store).contents;
  // Some of a sandbox's files may be in its memory only.
  if (!parent.is_template() && disk_->has_memory())
    disk_ = Workbench(services_, *disk_, onlooker_).save_disk().contents;
  disk_ = disk_->without_memory();
  disk_identity_ = parent.snapshot;
  result_.info.image = parent.info.image;
  result_.info.shape.disk_mib = parent.info.shape.disk_mib;
  result_.defaults = parent.defaults;
  if (!recipe_.ready_command.empty()) return;
  result_.info.build.start_command = parent.info.build.start_command;
  result_.info.build.ready_command = parent.info.build.ready_command;
}

void Assembly::apply(const Step& step) {
  forced_ |= step.force;
  if (step.verb == "RUN")
    run(step.arguments);
  else if (step.verb == "COPY")
    copy(step);
  else if (step.verb == "WORKDIR")
    set_folder(expand(step.arguments[0]));
  else if (step.verb == "USER")
    set_user(expand(step.arguments[0]), false);
  else
    set_variables(step);
}

StoredSnapshot Assembly::finish(int least_free_mib) {
  bench_.reset();
  onlooker_.progress("booting " + result_.info.build.name);
  // An unknown user would otherwise show only in each sandbox.
  bench().ask(wire::StatPath{{result_.defaults.user}, "/"});
  const auto usage = GuestCall::as<wire::Usage>(bench().ask(wire::ReportUsage{}));
  if (const std::uint64_t free = (usage.disk_total - usage.disk_used) / kMiB; std::cmp_less(free, least_free_mib))
    onlooker_.progress("only " + std::to_string(free) + " MiB of the disk are free, which is less than was asked for");
  return bench().finish(result_);
}

Workbench& Assembly::bench() {
  if (bench_) return *bench_;
  Snapshot disk = disk_ ? *disk_ : templates_.unpack(image_, result_, onlooker_.progress);
  disk.shape = result_.info.shape;  // a cached step serves any CPUs and memory
  return bench_.emplace(services_, disk, onlooker_);
}

void Assembly::change_disk(const Words& description, const std::function<void(Workbench&)>& change) {
  Sha256 key;
  const auto add = [&](const std::string& word) { key.add({word.c_str(), word.size() + 1}); };
  for (const std::string& word : {disk_identity_, result_.defaults.user, result_.defaults.folder}) add(word);
  for (const std::string& word : description) add(word);
  const std::string name = "\tstep " + key.finish();  // no user's name has a tab

  std::optional<Templates::Turn> turn;  // so that builds at the same time run a common step once
  if (!forced_) turn.emplace(templates_, name);
  onlooker_.check();
  if (!forced_ && take_from_cache(name)) return;
  change(bench());
  put_in_cache(name, bench().save_disk());
}

bool Assembly::take_from_cache(const std::string& name) try {
  const std::optional<SourceRecord> cached = services_.catalog.find_source(name);
  if (!cached) return false;
  StoredSnapshot disk = services_.catalog.open(cached->snapshot, services_.store);
  result_.image_digest = cached->image_digest;
  result_.image_layer = cached->image_layer;
  put_in_cache(name, std::move(disk));  // as just used
  bench_.reset();
  onlooker_.progress("cached");
  return true;
} catch (const Error& error) {
  if (error.fault() != Fault::corrupt && error.fault() != Fault::not_found) throw;
  onlooker_.progress(std::string("not taken from the cache: ") + error.what());
  return false;
}

void Assembly::put_in_cache(const std::string& name, StoredSnapshot disk) {
  services_.catalog.put({{.info = {.id = new_id(kCachedStepPrefix),
                                   .name = name,
                                   .created_at = std::chrono::system_clock::now(),
                                   .build = {result_.info.build.template_id}},
                          .image_digest = result_.image_digest,
                          .image_layer = result_.image_layer}},
                        disk);
  disk_identity_ = disk.id;  // so whatever follows a step that has run again runs again too
  disk_ = std::move(disk.contents);
}

Variables Assembly::variables() const {
  Variables all = result_.defaults.environment;
  all.insert(arguments_.begin(), arguments_.end());
  return all;
}

std::string Assembly::expand(const std::string& word) const {
  Variables known = variables();
  known.emplace("PATH", kUsualPath);
  if (!like_docker_) known.emplace("HOME", "/root");  // E2B asks root's shell
  return expand_variables(word, known, recipe_.dialect);
}

void Assembly::set_variables(const Step& step) {
  Variables& changed = step.verb == "ARG" && like_docker_ ? arguments_ : result_.defaults.environment;
  Variables next = changed;  // each value sees the variables as they were before the step
  std::size_t bytes = 0;
  for (const auto& [name, value] : variables()) bytes += name.size() + value.size();
  for (std::size_t index = 0; index < step.arguments.size(); index += 2) {
    const std::string& name = step.arguments[index];
    bytes += name.size() + (next[name] = expand(step.arguments[index + 1])).size();
    if (bytes > kMaxVariablesBytes) throw Error(Fault::invalid, "the variables come to more than 512 KiB");
  }
  changed = std::move(next);
}

void Assembly::run(const Words& words) {
  ProcessDefaults context{variables(), result_.defaults.user, result_.defaults.folder};
  if (!like_docker_ && words.size() > 1 && !words[1].empty()) context.user = words[1];
  const wire::Command command =
      like_docker_ ? wire::Command{words[0], {words.begin() + 1, words.end()}} : in_login_shell(words[0]);
  Words description{"RUN", context.user, std::to_string(command.arguments.size()), command.program};
  description.insert(description.end(), command.arguments.begin(), command.arguments.end());
  for (const auto& [name, value] : context.environment) description.insert(description.end(), {name, value});
  change_disk(description, [&](Workbench& guest) { guest.run(command, context); });
  if (like_docker_) bench_.reset();  // what it left running ends with it
}

void Assembly::copy(const Step& step) {
  Words words = step.arguments;
  words.resize(4);
  CopyOrder order{.source = like_docker_ ? words[0] : before_wildcards(words[0]),
                  .destination = expand(words[1]),
                  .caller = {result_.defaults.user},
                  .owner = expand(words[2]),
                  .mode = expand(words[3]),
                  .most_bytes = result_.info.shape.disk_mib * kMiB};
  if (order.destination.empty()) throw Error(Fault::invalid, "the destination comes to nothing");
  if (!result_.defaults.folder.empty())
    order.destination = std::filesystem::path(result_.defaults.folder) / order.destination;
  if (parse_integer(order.owner)) order.owner += ':' + order.owner;
  if (order.owner.empty() && !like_docker_) order.owner = result_.defaults.user;
  change_disk({"COPY", step.files, order.source, order.destination, order.owner, order.mode}, [&](Workbench& guest) {
    const auto archive = uploads_.find(step.files);
    if (!archive) throw Error(Fault::not_found, "the files with the hash " + step.files + " have not been uploaded");
    copy_into_guest(guest, *archive, order);
  });
}

void Assembly::set_folder(const std::string& folder) {
  std::string whole = (std::filesystem::path("/") / result_.defaults.folder / folder).lexically_normal();
  if (whole.size() > 1 && whole.ends_with('/')) whole.pop_back();
  change_disk({"WORKDIR", whole}, [&](Workbench& guest) {
    try {
      guest.ask(wire::MakeFolder{{result_.defaults.user}, whole});
    } catch (const wire::Refusal& refusal) {
      if (refusal.problem() != wire::Problem::exists) throw;
    }
  });
  result_.defaults.folder = whole;
}

// E2B makes a user who is missing, and Docker does not.
void Assembly::set_user(const std::string& user, bool with_sudo) {
  const std::string name = user.substr(0, user.find(':'));
  const auto is_fit = [](unsigned char letter) { return letter > ' ' && letter != '/' && letter != ','; };
  if (name.find_first_not_of('.') == std::string::npos || !std::ranges::all_of(name, is_fit))
    throw Error(Fault::invalid, in_quotes(user) + " cannot name a user");
  if (!like_docker_)
    change_disk({"USER", name, with_sudo ? "sudo" : ""},
                [&](Workbench& guest) { guest.ask(wire::AddUser{name, with_sudo}); });
  result_.defaults.user = user;
}

}  // namespace tercet::sandbox
