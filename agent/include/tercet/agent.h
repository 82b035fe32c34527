#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "tercet/agent/types.h"

namespace tercet::agent {

// Runs durable agents inside a program. The `tercet agent` commands read the same state folder.
// Failures are std::runtime_error. Add the tools and the model first; after that, threads may share it.
class Agent {
 public:
  static Agent from_file(const std::filesystem::path& configuration);
  // Relative paths in the text start from `folder`.
  static Agent from_toml(std::string_view configuration, const std::filesystem::path& folder = ".");

  Agent(Agent&& other) noexcept;
  Agent& operator=(Agent&& other) noexcept;
  ~Agent();

  // An exception from the function leaves its call in doubt.
  void add_tool(ToolDescription description, ToolFunction function);
  // Takes the place of the configuration's servers.
  void set_model(ModelFunction function);

  RunReport run(const std::string& task, const RunOptions& options = {});
  RunReport resume(const std::string& run, const RunOptions& options = {});
  // Makes a run that goes on from the end of a step, and returns its id for `resume`.
  std::string fork(const std::string& run, std::int64_t step, const std::string& message = {});

 private:
  struct State;
  explicit Agent(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
