#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace re2 {
class RE2;
}

namespace tercet::agent {

using Captures = std::map<std::string, std::string>;

// A regular expression that runs in linear time on any text. The empty one matches everything.
class Pattern {
 public:
  explicit Pattern(const std::string& expression);

  // The groups of the first match, by number and by name.
  std::optional<Captures> search(std::string_view text) const;
  std::vector<std::string> find_all(std::string_view text) const;  // the first group of every match
  Captures groups() const;                                         // the keys that `search` gives

 private:
  std::shared_ptr<const re2::RE2> expression_;
};

// Replaces $1, ${name} and ${name:shell}, which quotes for a shell. $$ is a dollar sign. What is put in is not read
// again. Fault::invalid for a name that has no value.
std::string fill_template(std::string_view text, const Captures& values);

// The same for every string of a JSON value, so that no value can change the structure.
std::string fill_json(const std::string& json, const Captures& values);

}  // namespace tercet::agent
