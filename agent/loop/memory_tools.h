#pragma once

#include <memory>
#include <string>
#include <vector>

#include "link/links.h"
#include "loop/config.h"
#include "loop/types.h"
#include "memory/long_term_memory.h"

namespace tercet::agent {

inline constexpr const char* kEmbedderLink = "embedder";

// Long-term memory as a run uses it: the tools `remember` and `recall`, and the notes that come with a task.
class MemoryTools {
 public:
  MemoryTools(const EmbedderConfig& embedder, const BoundaryConfig& boundary, Links& links, Store& store);

  static std::vector<ToolDescription> describe();
  ToolResult call(const ToolCall& call);

  // Fault::unavailable while a served embedder cannot be reached.
  std::vector<std::string> recall(const std::string& query, std::size_t count);

 private:
  Links& links_;
  bool served_;
  std::unique_ptr<LongTermMemory> memory_;
};

}  // namespace tercet::agent
