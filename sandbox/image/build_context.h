#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tercet::sandbox {

// The files that a Dockerfile may copy: a folder, less what its .dockerignore names. Bad input throws Fault::invalid.
class BuildContext {
 public:
  // A DOCKERFILE.dockerignore takes the place of the folder's.
  BuildContext(const std::filesystem::path& folder, const std::filesystem::path& dockerfile);

  // What a source of COPY names, sorted. Only one with wildcards may name nothing.
  std::vector<std::filesystem::path> find(const std::string& pattern) const;
  // Writes a tar file of the folders' contents and of the files. Returns a hash of all in it but the times.
  std::string pack(const std::vector<std::filesystem::path>& sources, const std::filesystem::path& archive) const;

 private:
  struct Rule {
    std::vector<std::string> names;
    bool is_exception;
  };
  bool ignores(const std::filesystem::path& path) const;
  bool has_exception_within(const std::filesystem::path& folder) const;  // others are not read, and may be unreadable
  std::vector<std::filesystem::path> contents(const std::filesystem::path& folder) const;
  std::filesystem::path real_path(const std::filesystem::path& path) const;

  std::filesystem::path folder_;
  std::vector<Rule> rules_;
};

// Whether ADD would unpack it.
bool is_tar_file(const std::filesystem::path& path);

}  // namespace tercet::sandbox
