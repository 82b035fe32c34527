#include <CLI/CLI.hpp>
#include <iostream>
#include <memory>

#include "cli/commands.h"
#include "deploy/bundle.h"
#include "deploy/init.h"

namespace tercet::agent {
namespace {

void report_deployment_step(std::string_view line) { std::cerr << line << '\n'; }

void add_init_command(CLI::App& program) {
  auto options = std::make_shared<InitOptions>();
  CLI::App& command = *program.add_subcommand("init", "Write a configuration around llama.cpp and a small open model");
  command.add_option("folder", options->folder, "Where agent.toml and the models go")->capture_default_str();
  command.add_option("--model", options->model, "A GGUF file, or OWNER/REPOSITORY/FILE.gguf on Hugging Face")
      ->capture_default_str();
  command.add_option("--embedder", options->embedder, "An ONNX model's folder, OWNER/REPOSITORY, or none")
      ->capture_default_str();
  command.add_option("--server", options->server, "llama.cpp's llama-server (default: the one that is installed)");
  command.add_option("--port", options->port, "The model server's port (default: a free one)")
      ->check(CLI::Range(1, 65535));
  command.callback([options] {
    const std::filesystem::path file = init_deployment(*options, report_deployment_step);
    std::cout << "Wrote " << file.string() << ". Try: tercet agent run " << file << " \"Say hello\"\n";
  });
}

void add_bundle_command(CLI::App& program) {
  auto options = std::make_shared<BundleOptions>();
  CLI::App& command = *program.add_subcommand("bundle", "Pack the programs, libraries and models for an air gap");
  command.add_option("config", options->config, "The configuration file")->required();
  command.add_option("archive", options->archive, "NAME.tar, .tar.gz, .tar.xz or .tar.zst")->required();
  command.add_option("--include", options->include, "Also pack this file or folder, from the configuration's folder")
      ->allow_extra_args(false);
  command.add_option("--on-target", options->on_target, "Leave out this program, which the other machine has")
      ->allow_extra_args(false);
  command.callback([options] {
    const std::vector<std::string> needs = make_bundle(*options, report_deployment_step);
    std::cout << "Wrote " << options->archive.string() << " ("
              << std::filesystem::file_size(options->archive) / 1'000'000 << " MB).\n";
    for (const std::string& need : needs) std::cout << "The other machine must supply " << need << '\n';
  });
}

}  // namespace

void add_deployment_commands(CLI::App& program) {
  add_init_command(program);
  add_bundle_command(program);
}

}  // namespace tercet::agent
