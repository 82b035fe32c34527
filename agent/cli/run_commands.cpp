// `run`, `resume` and `fork`.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iterator>

#include "cli/commands.h"
#include "cli/printing.h"
#include "common/signal_watcher.h"
#include "loop/history.h"
#include "loop/runtime.h"
#include "memory/configured_memory.h"
#include "memory/decoding.h"

namespace tercet::agent {
namespace {

int exit_status_of(RunStatus status) {
  switch (status) {
    case RunStatus::done:
      return 0;
    case RunStatus::in_doubt:
      return 3;
    case RunStatus::waiting:
      return 4;
    case RunStatus::gave_up:
      return 5;
    case RunStatus::interrupted:
      return 130;
    default:
      return 1;
  }
}

// Shows a run on standard error. A line that names a step is written only once that step is durable.
class RunDisplay {
 public:
  void attach(RunOptions& options) {
    options.on_event = [this](const RunEvent& event) { show(event); };
    if (isatty(STDERR_FILENO) == 0) return;
    options.on_text = [this](std::string_view piece) {
      std::cerr << "\x1b[2m" + without_escapes(piece) + "\x1b[0m";
      line_open_ = true;
    };
  }

 private:
  void show(const RunEvent& event) {
    if (std::exchange(line_open_, false)) std::cerr << '\n';
    if (event.kind == Configured::kKind || event.kind == Calling::kKind || event.kind == Stopped::kKind) return;
    const bool notice = event.kind == "notice";
    print_remark(notice ? event.summary
                        : event.run + " step " + std::to_string(event.step) + " " + event.kind + ": " + event.summary);
  }

  bool line_open_ = false;
};

// What `run` and `resume` share.
struct DriveOptions {
  void add_to(CLI::App& command) {
    place.add_to(command);
    command.add_option("--model-url", flags.model_url, "An OpenAI-compatible server")->type_name("URL");
    command.add_option("--model", flags.model_name, "The model's name there; by default its first")->type_name("NAME");
    command.add_option("--api-key-env", flags.api_key_env, "The variable that holds its key")->type_name("NAME");
    const auto add_list = [&command](const char* flag, std::vector<std::string>& list, const char* type,
                                     const char* help) {
      command.add_option_function<std::string>(
                 flag, [&list](const std::string& one) { list.push_back(one); }, help)
          ->trigger_on_parse()
          ->type_name(type);
    };
    add_list("--mcp", flags.mcp, "COMMAND|URL", "An MCP server; repeat it for more");
    add_list("--idempotent", flags.idempotent, "TOOL", "A tool of that server that is safe to repeat, or *");
    add_list("--allow", flags.allow, "HOST", "A host inside the boundary");
    command.add_option("--context-tokens", flags.context_tokens, "The model's context (8192)")->type_name("N");
    command.add_option("--max-steps", flags.steps, "The budget of steps (250)")->type_name("N");
    command.add_flag("--json", json, "Print a report as JSON, instead of the answer");
    command.add_flag("-q,--quiet", quiet, "Show no progress");
  }

  void drive(const Config& config, RunOptions options,
             const std::function<RunReport(Runtime&, const RunOptions&)>& action) const {
    std::stop_source stop;
    SignalWatcher signals;
    signals.set_handler([&stop](int number) {
      if (number == SIGWINCH) return;
      if (!stop.request_stop()) _exit(128 + number);
      print_remark("stopping; a call that cannot be repeated is finished first");
    });
    Runtime runtime(config, {.on_link_change = [](const LinkReport& link) { print_remark(link_remark(link)); }});
    RunDisplay display;
    if (!quiet) display.attach(options);
    options.stop = stop.get_token();

    const RunReport report = action(runtime, options);
    if (json) print_output(dump_json(report_json(report)));
    if (!json && report.status == RunStatus::done) print_output(report.answer);
    if (report.fallback) print_remark("This is the fallback answer: " + report.reason);
    if (report.status != RunStatus::done) {
      std::string status(to_string(report.status));
      std::ranges::replace(status, '_', ' ');
      print_remark("tercet agent: run " + report.run + " stopped, " + status + ": " + report.reason + "\n" +
                   advice_for(report, config.state));
    }
    if (const std::int64_t left = stop.stop_requested() ? 0 : runtime.flush_outbox(); left > 0) {
      print_remark(std::to_string(left) + " messages wait in the outbox; the next run, resume or serve sends them");
    }
    if (report.status != RunStatus::done) throw CLI::RuntimeError(exit_status_of(report.status));
  }

  StateOptions place;
  ConfigFlags flags;
  bool json = false;
  bool quiet = false;
};

// With no file, the command line is the configuration: the hosts that it names are the boundary, and the memory is
// what `remember` left in the state folder.
void complete_flags(DriveOptions& options) {
  ConfigFlags& flags = options.flags;
  std::vector<std::string> urls = flags.mcp;
  urls.push_back(flags.model_url);
  for (const std::string& url : urls) {
    if (is_http_url(url)) flags.allow.push_back(Url(url).host);
  }
  const Store store(options.place.config(flags).state);
  if (const auto kept = kept_embedder_settings(store)) flags.embedder = kept->embedder;
}

std::string task_from(const std::string& argument) {
  if (argument != "-") return argument;
  std::string task;
  for (std::array<char, 65536> block{}; task.size() <= kMaxTaskBytes && std::cin;) {
    std::cin.read(block.data(), block.size());
    task.append(block.data(), std::cin.gcount());
  }
  if (task.size() > kMaxTaskBytes) throw Error(Fault::invalid, "the task is longer than 16 MiB");
  const auto decoded = decode_text(task);
  if (!decoded) throw Error(Fault::invalid, "the task on standard input is not text");
  if (!decoded->guess.empty()) print_remark("the task is not UTF-8, and is read as " + decoded->guess);
  return decoded->text;
}

// CLI11 cannot say that the first of two positionals is the optional one.
struct RunHelp : CLI::Formatter {
  std::string make_usage(const CLI::App* /*command*/, std::string name) const override {
    return "Usage: " + std::move(name) + " [OPTIONS] [CONFIG] TASK\n";
  }
};

void add_run(CLI::App& program) {
  struct Options : DriveOptions {
    std::string first;
    std::optional<std::string> second;
    std::string id;
  };
  const auto options = std::make_shared<Options>();
  CLI::App& run = *program.add_subcommand("run", "Give an agent a task");
  run.add_option("CONFIG", options->first, "A TOML file; leave it out to use flags alone")->type_name("");
  run.formatter(std::make_shared<RunHelp>());
  run.add_option("TASK", options->second, "The task, in quotes, or - for standard input")->type_name("");
  options->add_to(run);
  run.add_option("--strategy", options->flags.strategy, "react (the default) or plan");
  run.add_option("--id", options->id, "Name the run. The same command again resumes it, and repeats nothing");
  run.callback([options] {
    if (options->first.empty()) throw CLI::ValidationError("give a task");
    if (options->second) {
      std::error_code unreadable;
      const bool is_word = options->first.find_first_of("./") == std::string::npos &&
                           !std::filesystem::exists(options->first, unreadable);
      if (is_word || !options->place.config_file.empty()) {
        throw CLI::ValidationError("put the task in quotes, as one argument");
      }
      options->place.config_file = options->first;
    } else if (options->first.ends_with(".toml") && options->first.find(' ') == std::string::npos) {
      throw CLI::ValidationError("give a task after " + options->first);
    }
    if (options->place.config_file.empty()) {
      if (options->flags.model_url.empty()) throw CLI::ValidationError("give a configuration file, or --model-url");
      complete_flags(*options);
    }
    const std::string task = task_from(options->second.value_or(options->first));
    options->drive(options->place.config(options->flags), {.id = options->id},
                   [&task](Runtime& runtime, const RunOptions& how) { return runtime.run(task, how); });
  });
}

void add_resume(CLI::App& program) {
  struct Options : DriveOptions {
    std::vector<std::string> words;
    std::string verdict;
    std::string result;
  };
  const auto options = std::make_shared<Options>();
  CLI::App& resume = *program.add_subcommand("resume", "Take up a run where it stopped");
  resume.add_option("RUN", options->words, "By default the latest")->type_name("");
  options->add_to(resume);
  resume.add_option("--settle", options->verdict, "What became of the call in doubt")
      ->check(CLI::IsMember({"done", "failed", "retry"}));
  resume.add_option("--result", options->result, "What the model is told of it")->needs("--settle");
  resume.callback([options] {
    const std::string wanted = options->place.run_among(options->words);
    Config config = options->place.config();
    std::string run;
    {
      const Store store(config.state, Store::Open::existing);
      run = root_of(store, choose_run(store, wanted)).id;
      config = options->place.config_file.empty() ? stored_config(store, run, options->flags)
                                                  : options->place.config(options->flags);
    }
    RunOptions how;
    if (!options->verdict.empty()) {
      using enum Settlement::Verdict;
      const auto verdict = options->verdict == "done" ? done : failed;
      how.settlement = {options->verdict == "retry" ? retry : verdict, options->result};
    }
    options->drive(config, how, [&run](Runtime& runtime, const RunOptions& with) { return runtime.resume(run, with); });
  });
}

void add_fork(CLI::App& program) {
  struct Options {
    StateOptions place;
    std::vector<std::string> words;
    std::int64_t step = 0;
    std::string message;
    bool json = false;
  };
  const auto options = std::make_shared<Options>();
  CLI::App& fork = *program.add_subcommand("fork", "Make a run that goes on from an earlier step, and print its id");
  fork.add_option("RUN", options->words, "By default the latest")->type_name("");
  fork.add_option("--at", options->step, "The last step to keep; 0 keeps only the task")->required()->type_name("STEP");
  fork.add_option("-m,--message", options->message, "What the user says next");
  options->place.add_to(fork);
  fork.add_flag("--json", options->json, "Print JSON");
  fork.callback([options] {
    const std::string wanted = options->place.run_among(options->words);
    Store store(options->place.config().state, Store::Open::existing);
    const std::string run = fork_run(store, choose_run(store, wanted).id, options->step, options->message);
    print_output(options->json ? dump_json({{"run", run}}) : run);
    print_remark(advice_for({.run = run}, store.folder()));
  });
}

}  // namespace

void add_run_commands(CLI::App& program) {
  add_run(program);
  add_resume(program);
  add_fork(program);
}

}  // namespace tercet::agent
