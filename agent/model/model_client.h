#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "agent/model/chat.h"

namespace tercet::agent {

class HttpClient;

struct ModelOptions {
  std::string url;        // http://HOST:PORT, with or without /v1 or /v1/chat/completions
  std::string name{};     // if empty, the first model that the server lists
  std::string api_key{};  // sent as a bearer token
  bool stream = true;
  std::chrono::milliseconds timeout = std::chrono::minutes(10);  // for one whole reply
  std::string extra_body{};  // a JSON object, merged into each request, for a server's own options
};

// Speaks to one OpenAI-compatible server. It never retries: the caller owns the link's state and backoff.
class ModelClient {
 public:
  using OnText = std::function<void(std::string_view piece)>;

  // `http` holds the boundary, and must outlive this.
  ModelClient(HttpClient& http, ModelOptions options);

  // Throws ModelError, or the boundary's refusal as it is. A reply is returned only if it is whole.
  ChatReply complete(const ChatRequest& request, const OnText& on_text = {});

 private:
  const std::string& model_name();

  HttpClient& http_;
  ModelOptions options_;
  bool named_;
};

}  // namespace tercet::agent
