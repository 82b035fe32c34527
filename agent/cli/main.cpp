#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "cli/commands.h"
#include "cli/printing.h"
#include "common/error.h"

namespace tercet::agent {

void StateOptions::add_to(CLI::App& command) {
  command.add_option("--state", state, "The folder of the log and the memories")->type_name("DIR");
  command.add_option("--config", config_file, "A configuration")->type_name("FILE");
}

Config StateOptions::config(const ConfigFlags& flags) const {
  Config chosen =
      config_file.empty() ? parse_config("", ".", "the command line", flags) : load_config(config_file, flags);
  if (!state.empty()) chosen.state = std::filesystem::absolute(state).lexically_normal();
  return chosen;
}

std::string StateOptions::run_among(const std::vector<std::string>& words) {
  std::string run;
  for (const std::string& word : words) {
    if (word.ends_with(".toml") && config_file.empty()) {
      config_file = word;
    } else if (!std::exchange(run, word).empty()) {
      throw CLI::ExtrasError({word});
    }
  }
  return run;
}

namespace {

constexpr int kUsageStatus = 2;

int run_program(int count, char** arguments) {
  // Otherwise the next file to be opened would take the place of a closed one.
  for (int standard = 0; standard <= STDERR_FILENO; ++standard) {
    if (fcntl(standard, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
  for (const int number : {SIGPIPE, SIGXFSZ}) {
    if (std::signal(number, SIG_IGN) == SIG_ERR) throw_errno("ignore a signal");
  }

  CLI::App program("Runs agents that survive crashes and lost links.", "tercet agent");
  program.set_version_flag("--version", TERCET_VERSION);
  program.require_subcommand(0, 1);
  add_run_commands(program);
  add_inspection_commands(program);
  add_memory_commands(program);
  add_serve_command(program);
  add_bench_command(program);
  add_deployment_commands(program);
  try {
    program.parse(count, arguments);
  } catch (const CLI::RuntimeError& ending) {
    return ending.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : kUsageStatus;
  }
  if (!program.get_subcommands().empty()) return 0;
  std::cerr << program.help();
  return kUsageStatus;
}

}  // namespace
}  // namespace tercet::agent

int main(int count, char** arguments) {
  try {
    return tercet::agent::run_program(count, arguments);
  } catch (const std::exception& failure) {
    tercet::agent::print_remark(std::string("tercet agent: ") + failure.what());
    return 1;
  }
}
