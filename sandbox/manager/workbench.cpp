#include "manager/workbench.h"

#include <spdlog/spdlog.h>

#include <csignal>
#include <thread>

#include "image/image_store.h"
#include "manager/ready_checks.h"

namespace tercet::sandbox {
namespace {

// What the guest is still tidying away when it is saved, every sandbox would have to finish.
constexpr std::chrono::milliseconds kSettling{300};
// A kernel reports its free memory in two passes, two seconds apart, and the template is then smaller by that.
constexpr std::chrono::milliseconds kReportingFreeMemory{4300};
constexpr std::chrono::milliseconds kCheckInterval{100};
constexpr std::chrono::milliseconds kReadyInterval{500};
constexpr std::chrono::minutes kReadyLimit{10};
constexpr std::chrono::seconds kAnswerLimit{60};
constexpr std::size_t kLongestLine = 2048;
constexpr const char* kTemplateAddress = "198.18.0.3";

// The SDK runs every command in a login shell. Reading that from the disk once, here, spares each sandbox doing so.
void warm_up(GuestLink& link, const std::string& user) {
  try {
    run_in_guest(link, {.caller = {user}, .command = in_login_shell(":")}, Clock::now() + std::chrono::seconds(10));
  } catch (const Error& error) {
    spdlog::debug("no shell to warm up: {}", error.what());
  }
}

}  // namespace

wire::Command in_login_shell(const std::string& script) { return {"/bin/bash", {"-l", "-c", script}}; }

// A command in the guest, which lives on without this.
class Workbench::Process {
 public:
  Process(Workbench& bench, const wire::Command& command, const ProcessDefaults& defaults, Progress output)
      : call_(bench.call(wire::StartProcess{
            {defaults.user, defaults.folder}, command, {defaults.environment.begin(), defaults.environment.end()}})),
        shown_(command.arguments.empty() ? command.program : command.arguments.back().substr(0, kLongestLine)),
        output_(std::move(output)) {
    try {
      GuestCall::as<wire::Started>(bench.reply(call_));
    } catch (const wire::Refusal& refusal) {  // in E2B's words, which its tests look for
      const bool is_stranger = refusal.problem() == wire::Problem::unknown_user;
      fail(std::string("command failed: ") + (is_stranger ? "unauthenticated: " : "") + refusal.what());
    }
  }

  // Passes its output on until then, or until it ends.
  std::optional<int> status(Deadline until) {
    while (!status_) {
      if (std::optional<wire::Reply> reply = call_.poll(until)) take(std::move(*reply));
      if (Clock::now() >= until) break;
    }
    return status_;
  }

  void require_no_failure(Deadline until) {
    const int code = status(until).value_or(0);
    if (code != 0)
      fail("exit status " + std::to_string(code) +
           (code == 128 + SIGKILL ? " (killed, as when the guest has too little memory)" : ""));
  }

  [[noreturn]] void fail(const std::string& why) const {
    throw Error(Fault::invalid, "failed to run command '" + shown_ + "': " + why + last_lines_);
  }

 private:
  void take(wire::Reply reply) {
    if (const auto* ended = std::get_if<wire::Ended>(&reply)) {
      status_ = ended->signal == 0 ? ended->code : 128 + ended->signal;
      end_line();
      return;
    }
    for (const char letter : GuestCall::as<wire::Output>(std::move(reply)).bytes) {
      if (letter == '\n' || letter == '\r' || line_.size() == kLongestLine) end_line();
      if (letter != '\n' && letter != '\r') line_ += letter;
    }
  }

  void end_line() {
    if (line_.empty()) return;
    output_(line_);
    last_lines_.append("\n").append(std::exchange(line_, {}));
    while (last_lines_.size() > kLongestLine + 1) last_lines_.erase(0, last_lines_.find('\n', 1));
  }

  GuestCall call_;
  std::string shown_;
  Progress output_;
  std::string line_;
  std::string last_lines_;
  std::optional<int> status_;
};

Workbench::Workbench(Services& services, const Snapshot& snapshot, Onlooker onlooker)
    : services_(services),
      onlooker_(std::move(onlooker)),
      tenancy_(services.admission.enter(
          {.shape = snapshot.shape, .patience = Patience::full, .boots = !snapshot.has_memory(), .evictable = false},
          onlooker_.check)) {
  const GuestIdentity identity{"template", kTemplateAddress};
  if (snapshot.has_memory()) {
    machine_ = services.hypervisor->prepare(snapshot.shape);
    link_.attach(machine_->connect_agent(), identity, GuestLink::Streams::reset);
    machine_->restore(snapshot);
    link_.await_ready(Clock::now() + kAnswerLimit);
  } else {
    machine_ = services.booter.boot(*services.hypervisor, services.booter.with_modules(snapshot), link_, identity);
  }
  tenancy_->move_in(machine_->pid());
}

void Workbench::shed_memory() {
  machine_->hold();
  machine_->rebase(store_snapshot(machine_->capture(Machine::After::run).snapshot, services_.store).contents);
  tenancy_->has_shed();
  machine_->release();
}

Deadline Workbench::check() {
  if (Clock::now() < next_check_) return next_check_;
  onlooker_.check();
  if (const auto cause = machine_->ending()) throw Error(Fault::unavailable, "the guest has crashed: " + *cause);
  if (tenancy_->relief() == Relief::shed) shed_memory();
  return next_check_ = Clock::now() + kCheckInterval;
}

GuestCall Workbench::call(const wire::Request& request) { return {link_, request, Clock::now() + kAnswerLimit}; }

void Workbench::write(GuestCall& call, std::string_view bytes) {
  while (!bytes.empty()) bytes.remove_prefix(call.write_some(bytes, check()));
}

wire::Reply Workbench::reply(GuestCall& call) {
  for (;;)
    if (std::optional<wire::Reply> answer = call.poll(check())) return std::move(*answer);
}

wire::Reply Workbench::ask(const wire::Request& request) {
  GuestCall asked = call(request);
  return reply(asked);
}

void Workbench::run(const wire::Command& command, const ProcessDefaults& defaults) {
  machine_->network().set_outbound(true);  // as far as the operator allows
  Process process(*this, command, defaults, onlooker_.output);
  while (!process.status(check())) continue;
  process.require_no_failure(Clock::now());
}

StoredSnapshot Workbench::save_disk() {
  ask(wire::SyncDisk{});
  StoredSnapshot stored = store_snapshot(machine_->capture_disk(), services_.store);
  machine_->rebase(stored.contents);
  machine_->release();
  return stored;
}

void Workbench::start_up(const BuildMark& build, ProcessDefaults defaults) {
  for (const auto& [name, value] : build.variables) defaults.environment[name] = value;
  machine_->network().set_outbound(true);
  std::optional<Process> start;
  if (!build.start_command.empty()) {
    onlooker_.progress("start: " + build.start_command);
    start.emplace(*this, in_login_shell(build.start_command), defaults, onlooker_.output);
  }
  const auto pass_time = [&](Deadline until) {
    do {
      const Deadline next = check();
      if (start) start->require_no_failure(next);
      std::this_thread::sleep_until(next);
    } while (Clock::now() < until);
  };
  onlooker_.progress("ready: " + build.ready_command);
  const Deadline limit = Clock::now() + kReadyLimit;
  for (Progress output = onlooker_.output;; output = [](std::string_view) {}) {  // each attempt would say the same
    Process probe(*this, in_login_shell(build.ready_command), defaults, output);
    while (!probe.status(check()) && Clock::now() < limit) pass_time(Clock::now());
    const bool is_ready = probe.status(Clock::now()) == 0 || is_ready_by_own_check(link_, build.ready_command);
    pass_time(Clock::now() + kReadyInterval);  // which also lets a start command that is failing do so
    if (is_ready) return;
    if (Clock::now() >= limit) probe.fail("the template was not ready in 10 minutes");
  }
}

StoredSnapshot Workbench::finish(SourceRecord& source) {
  const Deadline reported = Clock::now() + kReportingFreeMemory;
  if (!source.info.build.ready_command.empty()) start_up(source.info.build, source.defaults);
  warm_up(link_, source.defaults.user);
  link_.sync_disk(Clock::now() + kAnswerLimit);  // or every sandbox would write the same blocks again
  std::this_thread::sleep_for(kSettling);
  // Beside a download the wait is short. Someone who builds, or tries a local image, would feel it each time.
  if (source.automatic && !is_local_image(source.info.image)) std::this_thread::sleep_until(reported);
  StoredSnapshot stored = store_snapshot(machine_->capture(Machine::After::hold).snapshot, services_.store);
  source.snapshot = stored.id;
  source.requirements = stored.contents.kind.requirements();
  return stored;
}

}  // namespace tercet::sandbox
