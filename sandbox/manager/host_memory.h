#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace tercet::sandbox {

// The memory that this process and its children can have: the machine's, within every control group above them.
class HostMemory {
 public:
  explicit HostMemory(std::filesystem::path proc = "/proc");

  struct Reading {
    std::uint64_t total = 0;
    std::uint64_t available = 0;  // page cache counts as available, and swap does not
  };
  Reading read() const;

 private:
  struct Group {
    std::filesystem::path folder;
    bool unified = false;  // cgroup v2
  };

  std::filesystem::path proc_;
  std::vector<Group> groups_;
};

}  // namespace tercet::sandbox
