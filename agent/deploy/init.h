#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/tool.h"

namespace tercet::agent {

struct InitOptions {
  std::filesystem::path folder = ".";
  std::string model = "ibm-granite/granite-4.0-micro-GGUF/granite-4.0-micro-Q4_K_M.gguf";  // or a file
  std::string embedder = "Xenova/all-MiniLM-L6-v2";                                        // or a folder, or "none"
  std::string server;      // llama-server; if empty, the one beside this program or in PATH
  std::uint16_t port = 0;  // 0 for a free one
};

// Downloads what is not local, then writes FOLDER/agent.toml and returns its path. It never replaces one.
std::filesystem::path init_deployment(const InitOptions& options, const Progress& progress);

}  // namespace tercet::agent
