#pragma once

#include <filesystem>
#include <string>

#include "common/error.h"
#include "common/fd.h"
#include "common/tool.h"

namespace tercet::sandbox {

// An empty folder in the cache, which one thread of one process holds at a time for a given job. So a job that many
// callers want is done once, and what a killed process left behind is told from work in progress and removed.
class Workspace {
 public:
  Workspace(const std::filesystem::path& cache, const std::string& job, const Progress& progress);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
  Fd lock_;
};

// Moves a finished file or folder to its place. After a crash it is there whole, or not at all.
void publish(const std::filesystem::path& draft, const std::filesystem::path& place);

// Changes whenever the file is replaced or written to.
std::string file_stamp(const std::filesystem::path& file);

Error as_error(const std::filesystem::filesystem_error& error);

inline void report(const Progress& progress, std::string_view line) {
  if (progress) progress(line);
}

}  // namespace tercet::sandbox
