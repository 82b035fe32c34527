#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "loop/config.h"
#include "loop/types.h"
#include "model/model_error.h"

namespace tercet::agent {

class HttpClient;
class ModelProcess;
struct HttpCall;

// Speaks to one OpenAI-compatible server, and starts it if nothing answers and the configuration has a command.
// It does not retry: the caller owns the link's state and its backoff. Threads may share a client.
class ModelClient {
 public:
  using OnText = std::function<void(std::string_view piece)>;
  using Cancelled = std::function<bool()>;

  // `http` holds the boundary, and must outlive this.
  ModelClient(ModelConfig config, HttpClient& http);

  // Throws ModelError, or the boundary's refusal as it is. A reply is returned only if it is whole.
  ModelReply complete(const ModelRequest& request, const OnText& on_text = {}, const Cancelled& cancelled = {});

 private:
  ModelReply ask_or_start(const ModelRequest& request, const OnText& on_text, const Cancelled& cancelled);
  ModelReply ask(const ModelRequest& request, const OnText& on_text, const Cancelled& cancelled);
  HttpCall prepare(std::string_view path, const Cancelled& cancelled) const;
  std::string model_name(const Cancelled& cancelled);
  std::shared_ptr<ModelProcess> start_server();

  ModelConfig config_;
  HttpClient& http_;
  std::mutex mutex_;
  std::optional<std::string> name_;
  std::shared_ptr<ModelProcess> server_;
};

}  // namespace tercet::agent
