#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "loop/config.h"
#include "loop/types.h"
#include "model/model_error.h"

namespace tercet::agent {

class HttpClient;

// Speaks to one OpenAI-compatible server. It never retries: the caller owns the link's state and its backoff.
class ModelClient {
 public:
  using OnText = std::function<void(std::string_view piece)>;

  // `http` holds the boundary, and must outlive this.
  ModelClient(ModelConfig config, HttpClient& http);

  // Throws ModelError, or the boundary's refusal as it is. A reply is returned only if it is whole.
  ModelReply complete(const ModelRequest& request, const OnText& on_text = {});

 private:
  const std::string& model_name();

  ModelConfig config_;
  HttpClient& http_;
  std::optional<std::string> name_;
};

}  // namespace tercet::agent
