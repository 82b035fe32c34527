#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "link/http_client.h"
#include "link/links.h"
#include "loop/decider.h"
#include "model/model_client.h"

namespace tercet::agent {

// Ends a run's turn without an error. The run can be resumed.
struct Halt : std::exception {
  Halt(RunStatus status, std::string reason) : stopped{status, std::move(reason)} {}
  Stopped stopped;
};

// A deployment's models: the first whose link allows it answers. Threads may share it.
class Models {
 public:
  // A function stands in for every server.
  Models(const Config& config, const NetworkPolicy& network, Links& links, ModelFunction function);

  std::int64_t largest_prompt() const;

  // Throws Halt if it is stopped, or if no model answers within the links' patience.
  Consulted ask(const WorkingMemory& memory, const Question& question, const std::string& key,
                const RunOptions& options);

 private:
  struct Model {
    ModelConfig config;
    std::string link;
    std::unique_ptr<HttpClient> http;
    std::unique_ptr<ModelClient> client;
    std::atomic<double> correction = 1;  // the server's count of tokens over our estimate
    std::atomic<Deadline> not_before{};  // as the server asked
  };

  struct Sized {
    ModelRequest request;
    std::int64_t tokens;
  };

  static Sized request_for(const Model& model, const WorkingMemory& memory, const Question& question);
  ModelReply ask_one(Model& model, const WorkingMemory& memory, const Question& question, const std::string& key,
                     const RunOptions& options);

  Links& links_;
  Milliseconds patience_;
  ModelFunction function_;
  std::vector<std::unique_ptr<Model>> models_;
};

}  // namespace tercet::agent
