#pragma once

#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"

namespace tercet::agent {

// A model server that we started. It ends with this object, or with our process however that dies.
class ModelProcess {
 public:
  // A relative program that has a folder in its name is found from `folder`, where it also runs.
  ModelProcess(const std::vector<std::string>& command, const std::filesystem::path& folder);
  ModelProcess(const ModelProcess&) = delete;
  ModelProcess& operator=(const ModelProcess&) = delete;
  ~ModelProcess();

  // If it ends by the deadline: its status and the last lines that it wrote.
  std::optional<std::string> ending(Deadline deadline) const;

 private:
  Fd stop_;
  std::shared_future<std::string> ending_;
};

}  // namespace tercet::agent
