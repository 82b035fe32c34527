// OpenAI's chat completions as text, with no I/O.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/json.h"
#include "loop/config.h"
#include "loop/types.h"
#include "model/model_error.h"

namespace tercet::agent {

inline constexpr std::size_t kMaxCallsInReply = 128;

// Takes a server's address alone, its base URL, or the URL of its chat completions.
std::string model_endpoint(const std::string& url, std::string_view path);

std::string encode_chat_request(const ModelRequest& request, const ModelConfig& config, const std::string& model);

// Sorts a server's error. `status` is 0 for one that came inside a reply. The message quotes the server's own.
ModelError chat_error(int status, std::string_view body, std::string_view retry_after = {});

// Builds a reply from the chunks of a stream, or from one whole completion. Throws ModelError.
class ReplyAssembler {
 public:
  // Returns the text that this adds to the reply.
  std::string add(std::string_view json);
  void mark_done() { done_ = true; }
  ModelReply finish() &&;

 private:
  std::string add_choice(const Json& choice);
  ToolCall& call_for(const Json& piece, bool whole);

  ModelReply reply_;
  std::vector<std::optional<std::int64_t>> call_indices_;
  bool answered_ = false;
  bool done_ = false;
};

}  // namespace tercet::agent
