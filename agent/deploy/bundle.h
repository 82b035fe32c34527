#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/tool.h"

namespace tercet::agent {

struct BundleOptions {
  std::filesystem::path config;
  std::filesystem::path archive;
  std::vector<std::filesystem::path> include;  // more files and folders, from the configuration's folder
  std::vector<std::string> on_target;          // programs that the other machine has
};

// Packs this program, the configuration, and the programs and models that it names. Refuses a program that would not
// run on a bare machine. Returns what the other machine must supply itself.
std::vector<std::string> make_bundle(const BundleOptions& options, const Progress& progress);

}  // namespace tercet::agent
