#pragma once

#include <cstdint>
#include <deque>
#include <string_view>

#include "loop/types.h"

namespace tercet::agent {

// Sees a run go round: the same cycle of up to four calls, with the same results each time.
class LoopDetector {
 public:
  void add(const ToolCall& call, std::string_view result);

  // Whether the calls just made are `repeats` rounds of a cycle, and this call would begin another.
  bool continues_loop(const ToolCall& call, std::int64_t repeats) const;

 private:
  struct Seen {
    std::size_t call;
    std::size_t result;
    bool operator==(const Seen&) const = default;
  };

  std::deque<Seen> seen_;
};

}  // namespace tercet::agent
