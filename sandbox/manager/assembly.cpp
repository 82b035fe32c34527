#include "manager/assembly.h"

#include <algorithm>
#include <array>

#include "common/sha256.h"
#include "common/text.h"
#include "image/text.h"
#include "manager/copy_step.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMaxVariablesBytes = std::size_t{512} << 10;

bool is_in_memory(const std::string& path) {
  return std::ranges::any_of(std::array{"/run/", "/var/run/", "/dev/", "/etc/hosts/", "/etc/hostname/",
                                        "/etc/machine-id/", "/etc/resolv.conf/"},
                             [&](const char* place) { return (path + '/').starts_with(place); });
}

}  // namespace

Assembly::Assembly(Services& services, Templates& templates, const Uploads& uploads, const Recipe& recipe,
                   SnapshotInfo wanted, Onlooker onlooker)
    : services_(services),
      templates_(templates),
      uploads_(uploads),
      recipe_(recipe),
      onlooker_(std::move(onlooker)),
      wanted_(std::move(wanted)) {
  wanted_.build.start_command = recipe.start_command;
  wanted_.build.ready_command = recipe.ready_command;
  stage_.record.info = wanted_;
}

void Assembly::begin() {
  recipe_.parent.empty() ? begin_from_image(recipe_.image) : begin_from_template(recipe_.parent);
}

void Assembly::begin_next_stage(const Step& step) {
  bench_.reset();
  earlier_.push_back(std::exchange(stage_, {{.info = wanted_}}));
  if (step.stage)
    stage_ = earlier_[*step.stage];
  else if (step.arguments[0] == "image")
    begin_from_image(step.arguments[1]);
  else
    begin_from_template(step.arguments[1]);
}

void Assembly::begin_from_image(const std::string& reference) {
  // Another image's registry must not see the password.
  stage_.image =
      templates_.fetch(reference, onlooker_.progress, reference == recipe_.image ? recipe_.login : RegistryLogin());
  stage_.record.info.image = reference;
  stage_.disk_identity = stage_.image.digest + ' ' + std::to_string(stage_.record.info.shape.disk_mib);
  stage_.record.defaults.environment = stage_.image.environment;
  if (like_docker_) {
    stage_.record.defaults.user = stage_.image.user;
    stage_.record.defaults.folder = stage_.image.folder.empty() ? "/" : stage_.image.folder;
  } else {
    set_user("user", true);
  }
}

void Assembly::begin_from_template(const std::string& name) {
  const SourceRecord parent = templates_.resolve(name);
  Snapshot whole = services_.catalog.open(parent.snapshot, services_.store).contents;
  // Some of a sandbox's files may be in its memory only.
  if (!parent.is_template() && whole.has_memory()) whole = Workbench(services_, whole, onlooker_).save_disk().contents;
  stage_.disk = whole.without_memory();
  stage_.disk_identity = parent.snapshot;
  stage_.record.info.image = parent.info.image;
  if (const int size = parent.info.shape.disk_mib; std::exchange(stage_.record.info.shape.disk_mib, size) != size)
    onlooker_.progress("the disk stays as large as that of " + name + ": " + std::to_string(size) + " MiB");
  stage_.record.defaults = parent.defaults;
  stage_.record.info.build.variables = parent.info.build.variables;
  if (like_docker_ && parent.defaults.folder.empty()) stage_.record.defaults.folder = "/";
  if (!recipe_.ready_command.empty()) {
    if (recipe_.start_command.empty() && !parent.info.build.start_command.empty())
      onlooker_.progress("the start command of " + name +
                         " is not run, since this template has a ready command of its own");
    return;
  }
  stage_.record.info.build.start_command = parent.info.build.start_command;
  stage_.record.info.build.ready_command = parent.info.build.ready_command;
}

void Assembly::apply(const Step& step) {
  forced_ |= step.force;
  if (step.verb == "FROM")
    begin_next_stage(step);
  else if (step.verb == "RUN")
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
  donor_.reset();
  onlooker_.progress("booting " + stage_.record.info.build.name);
  // An unknown user would otherwise show only in each sandbox.
  bench().ask(wire::StatPath{{stage_.record.defaults.user}, "/"});
  if (!like_docker_)
    for (const char* folder : {"/usr/local", "/code"}) bench().ask(wire::ShareFolder{folder});
  const auto usage = GuestCall::as<wire::Usage>(bench().ask(wire::ReportUsage{}));
  if (const std::uint64_t free = (usage.disk_total - usage.disk_used) / kMiB; std::cmp_less(free, least_free_mib))
    onlooker_.progress("only " + std::to_string(free) + " MiB of the disk are free, which is less than was asked for");
  return bench().finish(stage_.record);
}

Workbench& Assembly::boot(Stage& stage, std::optional<Workbench>& bench) {
  if (bench) return *bench;
  Snapshot disk = stage.disk ? *stage.disk : templates_.unpack(stage.image, stage.record, onlooker_.progress);
  disk.shape = stage.record.info.shape;  // a cached step serves any CPUs and memory
  return bench.emplace(services_, disk, onlooker_);
}

void Assembly::change_disk(const Words& description, const std::function<void(Workbench&)>& change) {
  Sha256 key;
  const auto add = [&](const std::string& word) { key.add({word.c_str(), word.size() + 1}); };
  for (const std::string& word : {stage_.disk_identity, stage_.record.defaults.user, stage_.record.defaults.folder})
    add(word);
  for (const std::string& word : description) add(word);
  const std::string name = "\tstep " + key.finish();  // no user's name has a tab

  std::optional<Templates::Turn> turn;  // so that builds at the same time run a common step once
  if (!forced_) turn.emplace(templates_, name, onlooker_.check);
  onlooker_.check();
  if (!forced_ && take_from_cache(name)) return;
  change(bench());
  bench().ask(wire::KeepRunFolders{});
  put_in_cache(name, bench().save_disk());
}

bool Assembly::take_from_cache(const std::string& name) try {
  const std::optional<SourceRecord> cached = services_.catalog.find_source(name);
  if (!cached) return false;
  StoredSnapshot disk = services_.catalog.open(cached->snapshot, services_.store);
  stage_.record.image_digest = cached->image_digest;
  stage_.record.image_layer = cached->image_layer;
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
                                   .build = {stage_.record.info.build.template_id}},
                          .image_digest = stage_.record.image_digest,
                          .image_layer = stage_.record.image_layer}},
                        disk);
  stage_.disk_identity = disk.id;  // so whatever follows a step that has run again runs again too
  stage_.disk = std::move(disk.contents);
}

Variables Assembly::variables() const {
  Variables all = stage_.record.info.build.variables;
  all.insert(stage_.record.defaults.environment.begin(), stage_.record.defaults.environment.end());
  for (const auto& [name, value] : stage_.arguments) all[name] = value;
  return all;
}

std::string Assembly::expand(const std::string& word) const {
  Variables known = variables();
  known.emplace("PATH", wire::kDefaultPath);
  if (!like_docker_) known.emplace("HOME", "/root");  // E2B asks root's shell
  return expand_variables(word, known, recipe_.dialect);
}

void Assembly::set_variables(const Step& step) {
  Variables& for_builds = stage_.record.info.build.variables;
  Variables& for_docker = step.verb == "ARG" ? stage_.arguments : stage_.record.defaults.environment;
  Variables& changed = like_docker_ ? for_docker : for_builds;
  Variables next = changed;  // each value sees the variables as they were before the step
  std::size_t bytes = 0;
  for (const auto& [name, value] : variables()) bytes += name.size() + value.size();
  for (std::size_t index = 0; index < step.arguments.size(); index += 2) {
    const std::string& name = step.arguments[index];
    bytes += name.size() + (next[name] = expand(step.arguments[index + 1])).size();
    if (bytes > kMaxVariablesBytes) throw Error(Fault::invalid, "the variables come to more than 512 KiB");
  }
  changed = std::move(next);
  if (!like_docker_ || step.verb == "ARG") return;
  for (std::size_t index = 0; index < step.arguments.size(); index += 2) {  // or these would hide it
    for_builds.erase(step.arguments[index]);
    stage_.arguments.erase(step.arguments[index]);
  }
}

void Assembly::run(const Words& words) {
  ProcessDefaults context{variables(), stage_.record.defaults.user, stage_.record.defaults.folder};
  if (!like_docker_ && words.size() > 1 && !words[1].empty()) context.user = words[1];
  const wire::Command command =
      like_docker_ ? wire::Command{words[0], {words.begin() + 1, words.end()}} : in_login_shell(words[0]);
  Words description{"RUN", context.user, std::to_string(command.arguments.size()), command.program};
  description.insert(description.end(), command.arguments.begin(), command.arguments.end());
  for (const auto& [name, value] : context.environment)
    if (!is_proxy_argument(name) || !stage_.arguments.contains(name))
      description.insert(description.end(), {name, value});
  change_disk(description, [&](Workbench& guest) { guest.run(command, context); });
  if (like_docker_) bench_.reset();  // what it left running ends with it
}

void Assembly::copy(const Step& step) {
  Words words = step.arguments;
  words.resize(4);
  CopyOrder order{.source = step.stage ? expand(words[0]) : words[0],
                  .destination = expand(words[1]),
                  .caller = {stage_.record.defaults.user},
                  .owner = expand(words[2]),
                  .mode = expand(words[3]),
                  .most_bytes = stage_.record.info.shape.disk_mib * kMiB,
                  .renews_folders = like_docker_};
  if (!like_docker_ && !step.files.empty()) order.source = before_wildcards(order.source);
  if (order.destination.empty()) throw Error(Fault::invalid, "the destination comes to nothing");
  // This leaves a slash at the end of "a/." and "a/b/..", which name folders too.
  order.destination = (std::filesystem::path(stage_.record.defaults.folder) / order.destination).lexically_normal();
  if (is_in_memory(order.destination))
    onlooker_.progress("files copied to " + order.destination + " are not kept: each boot makes it afresh");
  if (parse_integer(order.owner)) order.owner += ':' + order.owner;
  if (order.owner.empty() && !like_docker_) order.owner = order.caller.user.empty() ? "root" : order.caller.user;

  const auto describe = [&](const char* kind, const std::string& contents) {
    return Words{"COPY", kind, contents, order.source, order.destination, order.owner, order.mode};
  };
  if (step.stage) {
    const std::size_t number = *step.stage;
    change_disk(describe("stage", earlier_[number].disk_identity), [&](Workbench& guest) {
      if (std::exchange(donor_stage_, number) != number) donor_.reset();
      copy_between_guests(guest, boot(earlier_[number], donor_), order);
    });
  } else if (step.files.empty()) {
    const std::string text = expand(step.text);
    change_disk(describe("text", text), [&](Workbench& guest) { write_into_guest(guest, text, order); });
  } else {
    change_disk(describe(like_docker_ ? "files and folders" : "files", step.files), [&](Workbench& guest) {
      const auto archive = uploads_.find(step.files);
      if (!archive) throw Error(Fault::not_found, "the files with the hash " + step.files + " have not been uploaded");
      copy_into_guest(guest, *archive, order);
    });
  }
}

void Assembly::set_folder(const std::string& folder) {
  std::string whole = (std::filesystem::path("/") / stage_.record.defaults.folder / folder).lexically_normal();
  if (whole.size() > 1 && whole.ends_with('/')) whole.pop_back();
  change_disk({"WORKDIR", whole}, [&](Workbench& guest) {
    try {
      guest.ask(wire::MakeFolder{{stage_.record.defaults.user}, whole});
    } catch (const wire::Refusal& refusal) {
      if (refusal.problem() != wire::Problem::exists) throw;
    }
  });
  stage_.record.defaults.folder = whole;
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
  stage_.record.defaults.user = user;
}

}  // namespace tercet::sandbox
