#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "image/recipe.h"

namespace tercet::sandbox {

struct DockerfileStep {
  Step step;
  int line = 0;
  std::vector<std::string> sources;  // patterns in the context, for a COPY that has neither source nor files yet
  bool unpacks = false;              // it was an ADD
  bool makes_folder = false;         // a COPY of nothing
};

struct Dockerfile {
  std::vector<DockerfileStep> steps;  // in Docker's dialect; the first is a FROM of an image
  std::vector<std::string> notes;     // on what is passed over
};

// Leaves out the stages that the target, by default the last stage, does not need. Fault::invalid, with the line, for
// what is wrong or not supported.
Dockerfile parse_dockerfile(std::string_view text, const Variables& build_arguments, const std::string& target = "");

inline std::string place_of_line(int line) { return "line " + std::to_string(line) + ": "; }

}  // namespace tercet::sandbox
