#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "image/recipe.h"

namespace tercet::sandbox {

inline constexpr std::size_t kMaxDockerfileBytes = std::size_t{1} << 20;

struct DockerfileStep {
  Step step;  // a COPY has neither its source nor its files yet
  int line = 0;
  std::vector<std::string> sources;  // of a COPY: patterns in the context
  bool unpacks = false;              // it was an ADD
};

struct Dockerfile {
  std::string image;
  std::vector<DockerfileStep> steps;  // in Docker's dialect
  std::vector<std::string> notes;     // on what is passed over
};

// Fault::invalid, with the line, for what is wrong or not supported.
Dockerfile parse_dockerfile(std::string_view text, const Variables& build_arguments);

// Without a byte-order mark or line endings. Fault::invalid if it is UTF-16, or larger than a Dockerfile may be.
std::vector<std::string> lines_of_text(std::string_view text);

}  // namespace tercet::sandbox
