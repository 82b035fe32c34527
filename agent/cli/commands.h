#pragma once

#include <filesystem>
#include <optional>

#include "loop/config.h"

namespace CLI {
class App;
}

namespace tercet::agent {

// Gives a command `--state DIR` and `--config FILE`. It must stay where it is until the command has run.
class StateOptions {
 public:
  void add_to(CLI::App& command);

  // The file's, or the defaults, with `state` set to the folder that was chosen.
  Config config(const ConfigFlags& flags = {}) const;

  // The run that a command's words name, or empty. A word that ends in .toml is the configuration, as it is for `run`.
  std::string run_among(const std::vector<std::string>& words);

  std::filesystem::path state;
  std::filesystem::path config_file;
};

// A command fails by throwing an Error, or CLI::RuntimeError for another exit status than 1.
void add_run_commands(CLI::App& program);
void add_inspection_commands(CLI::App& program);
void add_memory_commands(CLI::App& program);
void add_bench_command(CLI::App& program);
void add_serve_command(CLI::App& program);
void add_deployment_commands(CLI::App& program);

}  // namespace tercet::agent
