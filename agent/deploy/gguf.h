#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tercet::agent {

struct GgufFacts {
  std::int64_t context_tokens = 0;  // 0 if the file does not say
  bool knows_tools = false;         // its chat template has a place for them
};

// Reads the file's header. Fault::invalid if it is not GGUF, or is cut short there.
GgufFacts read_gguf_facts(const std::filesystem::path& file);

// Every part of NAME-00001-of-0000N.gguf, the first first. Any other name is its own only part.
std::vector<std::string> gguf_parts(const std::string& first);

}  // namespace tercet::agent
