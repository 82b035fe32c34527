#include <fcntl.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "api/requests.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cluster/watchdog.h"

namespace tercet::sandbox {
namespace {

// Apart from any status that a command in the sandbox is likely to have. Docker uses the same.
constexpr int kOwnFailure = 125;

void add_label_option(CLI::App& command, const std::string& flags, Labels& labels, const std::string& help) {
  const auto store = [&labels, flags](const std::vector<std::string>& entries) {
    for (const std::string& entry : entries) {
      const std::size_t equals = entry.find('=');
      if (equals == std::string::npos || equals == 0) throw CLI::ValidationError(flags, "give NAME=VALUE: " + entry);
      labels[entry.substr(0, equals)] = entry.substr(equals + 1);
    }
    return true;
  };
  command.add_option(flags, store, help)->type_name("NAME=VALUE")->take_all();
}

CLI::Option* add_number_option(CLI::App& command, const std::string& flag, int least, int most,
                               const std::function<void(const int&)>& store, const std::string& help) {
  return command.add_option_function<int>(flag, store, help)->check(CLI::Range(least, most).description(""));
}

template <class Sizes>
void add_shape_options(CLI::App& command, Sizes& sizes) {
  add_number_option(command, "--cpus", 1, 255, [&sizes](int count) { sizes.cpus = count; }, "A guest's CPUs");
  add_number_option(command, "--memory", 1, 1 << 22, [&sizes](int mib) { sizes.memory_mib = mib; }, "Memory, in MiB");
  add_number_option(
      command, "--disk", 1, 1 << 24, [&sizes](int mib) { sizes.disk_mib = mib; }, "Writable disk, in MiB");
}

void add_machine_options(CLI::App& command, ManagerOptions& options) {
  add_shape_options(command, options.shape);
  command.add_option("--hypervisor", options.hypervisor, "auto takes Firecracker, which is unverified, where it works")
      ->check(CLI::IsMember({"auto", "qemu", "firecracker"}));
  command.add_option("--accelerator", options.accelerator, "auto takes KVM if a trial boot works")
      ->check(CLI::IsMember({"auto", "kvm", "tcg"}));
  command.add_option("--network", options.network.mode, "auto takes namespaces where it has the rights")
      ->check(CLI::IsMember({"auto", "namespaces", "user"}));
  command.add_flag_callback(
      "--no-outbound", [&options] { options.network.outbound = false; }, "Let no guest reach the outside");
  add_number_option(
      command, "--host-port", 1, 65535, [&options](int port) { options.network.host_ports.push_back(port); },
      "A port on this host's loopback that guests may reach; repeat it for more")
      ->trigger_on_parse();
}

std::vector<std::string> login_shell() {
  return {"/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec /bin/sh -l"};
}

// The command line, and what each subcommand does with it.
class Program {
 public:
  Program() {
    app_.require_subcommand(1);
    app_.set_help_flag("-h,--help", "Show this help");
    add_flag(app_, "--json", json_, "Print the result as JSON");
    add_serve();
    add_up();
    add_process_commands();
    add_listing_commands();
    add_lifecycle_commands();
    add_fleet_commands();
  }

  int run(int count, char** arguments) {
    try {
      const CLI::App* chosen = parse({arguments, arguments + count});
      if (chosen->get_option_no_throw("--workdir") != nullptr) status_ = kOwnFailure;
      actions_.at(chosen)();
      return status_;
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    } catch (const std::exception& failure) {
      print_failure(failure.what(), json_);
      return status_ == kOwnFailure ? kOwnFailure : 1;
    }
  }

 private:
  // What follows `--` is the guest's command, whatever it looks like. Returns the subcommand.
  const CLI::App* parse(std::span<char*> words) {
    auto rest = std::ranges::find(words, std::string_view("--"));
    app_.parse(static_cast<int>(rest - words.begin()), words.data());
    const CLI::App* chosen = app_.get_subcommands().front();
    std::vector<std::string>& command = command_.arguments = chosen->remaining();
    if (!command.empty() && command.front().starts_with('-')) throw CLI::ExtrasError({command.front()});
    if (command.empty() && rest != words.end()) ++rest;
    command.insert(command.end(), rest, words.end());
    if (!command.empty() && !chosen->get_prefix_command()) throw CLI::ExtrasError(command);
    return chosen;
  }

  static CLI::Option* add_flag(CLI::App& command, const std::string& flags, bool& value, const std::string& help) {
    return command.add_flag_callback(flags, [&value] { value = true; }, help);
  }

  CLI::App& add(const std::string& name, const std::string& help, std::function<void()> action) {
    CLI::App* command = app_.add_subcommand(name, help);
    add_flag(*command, "--json", json_, "Print the result as JSON");
    actions_[command] = std::move(action);
    return *command;
  }

  CLI::App& with_id(CLI::App& command) {
    command.add_option("id", id_, "The sandbox")->required();
    return command;
  }

  CLI::App& with_timeout(CLI::App& command) {
    add_number_option(
        command, "--timeout", 0, kMaxSeconds, [this](int seconds) { timeout_ = seconds; },
        "Seconds until the sandbox times out (300)");
    return command;
  }

  CLI::App& with_process_options(CLI::App& command) {
    add_label_option(command, "-e,--env", command_.environment, "Set a variable");
    command.add_option("-u,--user", command_.user, "The user (the image's own)");
    command.add_option("-w,--workdir", command_.folder, "The working folder");
    return command;
  }

  void add_guest_command(CLI::App& command) {
    add_flag(with_process_options(command), "-t,--tty", command_.terminal, "Give the command a terminal");
    command.prefix_command()->footer("The program and its arguments come last, best after --. Without one, a shell.");
  }

  // With no command, a shell.
  const RemoteCommand& guest_command() {
    if (command_.arguments.empty()) {
      command_.arguments = login_shell();
      command_.terminal |= isatty(STDIN_FILENO) != 0;
    }
    return command_;
  }

  void add_serve() {
    CLI::App& serve = add("serve", "Serve the E2B API", [this] { serve_command(serve_, json_); });
    ManagerOptions& manager = serve_.manager;
    serve.add_option("--listen", serve_.listen, "HOST:PORT; port 0 picks a free one")->capture_default_str();
    serve
        .add_option_function<std::string>(
            "--state", [&manager](const std::string& folder) { manager.state = folder; },
            "The folder for sandboxes, snapshots and the API key")
        ->required();
    CLI::Option* certificates = serve.add_option_function<std::string>(
        "--tls-cert", [this](const std::string& file) { serve_.tls_certificates = file; },
        "Serve HTTPS with this certificate and chain, in PEM");
    certificates->needs(serve.add_option("--tls-key", serve_.tls_key, "Its key, in PEM")->needs(certificates));
    add_machine_options(serve, manager);
    add_number_option(
        serve, "--spare-machines", 0, 1024, [&manager](int count) { manager.spare_machines = count; },
        "VMM processes to start ahead");
    add_number_option(
        serve, "--memory-budget", 128, 1 << 30, [&manager](int mib) { manager.memory_budget_mib = mib; },
        "MiB that running guests may take together (what the host can spare)");
    add_number_option(
        serve, "--admission-wait", 0, 3600,
        [&manager](int seconds) { manager.admission_wait = std::chrono::seconds(seconds); },
        "Seconds that a request waits for memory before it gets 429 (12)");
    add_number_option(
        serve, "--build-cache", 0, 1 << 30, [&manager](int mib) { manager.build_cache_mib = mib; },
        "MiB for cached build steps, and as many for uploaded files (20480)");
    serve.add_option("--image-metadata-key", manager.image_metadata_key, "A metadata key whose value names the image");
    add_flag(serve, "--local-images", manager.local_images, "Let clients name images by paths on this host");
    serve.add_option("--domain", serve_.api.domain, "A guest's port is at PORT-ID.DOMAIN (localhost:PORT)");
    add_number_option(
        serve, "--pause-when-idle", 0, kMaxSeconds,
        [this](int seconds) { serve_.api.pause_when_idle = std::chrono::seconds(seconds); },
        "Pause a sandbox after this many seconds without a request");
    add_number_option(
        serve, "--snapshot-every", 0, kMaxSeconds,
        [this](int seconds) { serve_.api.snapshot_every = std::chrono::seconds(seconds); },
        "Save each running sandbox this often, in seconds, to recover from a crash");
    add_fleet_options(serve);
  }

  FleetOptions& fleet() { return serve_.fleet ? *serve_.fleet : serve_.fleet.emplace(); }

  void add_fleet_options(CLI::App& serve) {
    const auto add_text = [&](const char* flag, std::string FleetOptions::* field, const char* help) {
      return serve.add_option_function<std::string>(
          flag, [this, field](const std::string& text) { fleet().*field = text; }, help);
    };
    CLI::Option* etcd = add_text("--etcd", &FleetOptions::etcd, "Join the fleet in this etcd; commas between its URLs");
    etcd->needs(
        add_text("--s3", &FleetOptions::s3, "The fleet's bucket: s3://BUCKET or http://HOST/BUCKET")->needs(etcd));
    add_text("--advertise", &FleetOptions::advertise, "HOST[:PORT] at which the other members reach this one")
        ->needs(etcd);
    add_number_option(
        serve, "--cache-size", 1, 1 << 30, [this](int mib) { serve_.manager.cache_mib = mib; },
        "MiB of this disk for the bucket's layers (half of it)")
        ->needs(etcd);
    add_number_option(
        serve, "--lease", 3, 15, [this](int seconds) { fleet().lease = std::chrono::seconds(seconds); },
        "Seconds of silence after which the others take this member's sandboxes (15)")
        ->needs(etcd);
    add_number_option(
        serve, "--collect-every", 1, kMaxSeconds,
        [this](int seconds) { fleet().collect_every = std::chrono::seconds(seconds); },
        "Seconds between looks for unreferenced objects in the bucket (300)")
        ->needs(etcd);
  }

  void add_fleet_commands() {
    add("members", "List the members of the fleet", [this] { list_members_command(json_); });
    CLI::App& drain = add("drain", "Move a member's sandboxes to the others", [this] { drain_command(drain_, json_); });
    drain.add_option("member", drain_.member, "Its id, host name or URL")->required();
    add_flag(drain, "--undo", drain_.undo, "Let it take sandboxes again");
    add_flag(drain, "--no-wait", drain_.no_wait, "Return before it is empty");
    // A member starts this itself. An empty group keeps it out of the help.
    add("watchdog", "", [this] { run_watchdog(source_); }).group("")->add_option("state", source_)->required();
  }

  void add_up() {
    add("up", "Start a fleet on a Ray cluster (in the Python package)", [] {}).preparse_callback([](std::size_t) {
      throw Error(Fault::invalid,
                  "`up` is part of the Python package: install it with Ray, and run `tercet sandbox up`. "
                  "See docs/sandbox-deployment.md");
    });
  }

  void add_process_commands() {
    CLI::App& run = add("run", "Run a command in a new sandbox, with no server",
                        [this] { status_ = run_command(run_, guest_command(), json_); });
    run.add_option("image", run_.image, "base, a registry's image, an OCI layout or a docker save archive")->required();
    add_guest_command(run);
    add_machine_options(run, run_.manager);
    add_flag(run, "--pull", run_.pull, "Fetch the image again");

    const auto exec = [this] { status_ = exec_command(id_, guest_command(), json_); };
    add_guest_command(with_id(add("exec", "Run a command in a sandbox", exec)));
    with_process_options(with_id(add("shell", "Open a shell in a sandbox", exec)));

    CLI::App& copy = add("cp", "Copy a file or folder to or from a sandbox",
                         [this] { copy_command(source_, destination_, command_.user, json_); });
    copy.add_option("source", source_, "PATH or ID:PATH")->required();
    copy.add_option("destination", destination_, "ID:PATH or PATH")->required();
    copy.add_option("-u,--user", command_.user, "The user in the sandbox (the image's own)");
  }

  void add_listing_commands() {
    CLI::App& list = add("ls", "List sandboxes", [this] { list_(json_); });
    CLI::Option* snapshots =
        list.add_flag_callback("--snapshots", [this] { list_ = list_snapshots_command; }, "List snapshots instead");
    list.add_flag_callback(
            "--templates", [this] { list_ = list_templates_command; }, "List templates instead")
        ->excludes(snapshots);

    CLI::App& pull = add("pull", "Make a template from an image", [this] { pull_command(pull_, json_); });
    pull.add_option("image", pull_.image, "The image")->required();
    pull.add_option("--name", pull_.name, "The template's name (the image's)");
    add_shape_options(pull, pull_);

    CLI::App& build = add("build", "Make a template from a Dockerfile", [this] { build_command(build_, json_); });
    build.add_option("context", build_.context, "The folder that COPY reads (this one)");
    build.add_option("-t,--name", build_.name, "The template's NAME, or NAME:TAG")->required();
    build.add_option("-f,--file", build_.dockerfile, "The Dockerfile (the one in the context)");
    build.add_option("--target", build_.target, "The stage that becomes the template (the last)");
    add_label_option(build, "--build-arg", build_.build_arguments, "Give an ARG its value");
    CLI::Option* ready = build.add_option("--ready", build_.ready_command, "A command that succeeds once it is ready");
    build.add_option("--start", build_.start_command, "A command that is running in each new sandbox")->needs(ready);
    add_flag(build, "--no-cache", build_.no_cache, "Run every step");
    add_shape_options(build, build_);
  }

  void add_lifecycle_commands() {
    CLI::App& create =
        with_timeout(add("create", "Start a sandbox", [this] { create_command(create_, timeout_, json_); }));
    create.add_option("template", create_.template_name, "A template, a snapshot or an image (base)");
    add_label_option(create, "-e,--env", create_.environment, "Set a variable");
    add_label_option(create, "-m,--metadata", create_.metadata, "Set metadata");
    add_flag(create, "--auto-pause", create_.auto_pause, "Pause it at the timeout, and resume it on the next request");
    add_flag(create, "--no-outbound", create_.no_outbound, "Do not let it reach the outside");
    const auto add_list = [&](const char* flag, std::vector<std::string>& list, const char* type, const char* help) {
      create.add_option(flag, list, help)->type_name(type)->allow_extra_args(false);
    };
    add_list("--allow-out", create_.outbound.allow, "TARGET",
             "Allow an address, a range or a domain, whatever is denied");
    add_list("--deny-out", create_.outbound.deny, "RANGE", "Deny an address or a range");
    add_list("--drive", create_.drives, "FIELDS", "Attach a data disk: path=/data, and image=NAME or size=MIB or both");

    CLI::App& pause = with_id(add("pause", "Pause a sandbox", [this] { pause_command(id_, !no_memory_, json_); }));
    add_flag(pause, "--no-memory", no_memory_, "Keep only the disk, so that it boots afresh");
    with_timeout(with_id(add("resume", "Resume a sandbox", [this] { resume_command(id_, timeout_, json_); })));
    CLI::App& fork = add("fork", "Copy a running sandbox", [this] { fork_command(id_, count_, timeout_, json_); });
    add_number_option(
        with_timeout(with_id(fork)), "-n,--count", 1, kMaxForks, [this](int count) { count_ = count; }, "How many (1)");
    with_id(add("snapshot", "Save a sandbox's memory and disk", [this] {
      snapshot_command(id_, name_, json_);
    })).add_option("--name", name_, "A name to start sandboxes by");
    add("rm", "Remove sandboxes, snapshots or templates", [this] { remove_command(names_, json_); })
        .add_option("names", names_, "Ids or names")
        ->required();
  }

  CLI::App app_{"MicroVM sandboxes that pause, resume, fork and snapshot, behind the E2B API", "tercet sandbox"};
  std::map<const CLI::App*, std::function<void()>> actions_;
  int status_ = 0;

  ServeArguments serve_;
  RunArguments run_;
  CreateArguments create_;
  PullArguments pull_;
  DrainArguments drain_;
  BuildArguments build_;
  RemoteCommand command_;
  void (*list_)(bool) = list_sandboxes_command;
  std::string id_;
  std::string name_;
  std::string source_;
  std::string destination_;
  std::vector<std::string> names_;
  int timeout_ = static_cast<int>(kDefaultTimeout.count());
  int count_ = 1;
  bool json_ = false;
  bool no_memory_ = false;
};

void prepare_process() {
  // Otherwise the next file to be opened would take the place of a closed one.
  for (int standard = 0; standard <= STDERR_FILENO; ++standard) {
    if (fcntl(standard, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
  // A closed pipe or a limit on file sizes is then an error like any other.
  for (const int number : {SIGPIPE, SIGXFSZ}) {
    if (std::signal(number, SIG_IGN) == SIG_ERR) throw_errno("ignore a signal");
  }
  spdlog::set_default_logger(spdlog::stderr_logger_mt("tercet"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
}

}  // namespace
}  // namespace tercet::sandbox

// NOLINTNEXTLINE(bugprone-exception-escape): print_failure throws only in making JSON
int main(int count, char** arguments) {
  try {
    tercet::sandbox::prepare_process();
    return tercet::sandbox::Program().run(count, arguments);
  } catch (const std::exception& failure) {
    tercet::sandbox::print_failure(failure.what(), false);
    return 1;
  }
}
