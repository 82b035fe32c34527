#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "image/image_store.h"

namespace tercet::sandbox {

// Whose conventions a recipe follows, where E2B's builder and Docker's differ. docs/sandbox-templates.md lists them.
enum class Dialect : std::uint8_t { e2b, docker };

struct Step {
  std::string verb;  // RUN, COPY, ENV, ARG, WORKDIR or USER; or FROM, which begins another stage
  std::vector<std::string> arguments;
  std::string files;                 // for COPY, the hash of an uploaded archive
  std::string text;                  // or a word that expands to its one file's contents
  std::optional<std::size_t> stage;  // or the earlier stage that it, or a FROM, reads; the recipe begins with 0
  bool force = false;                // from here on, the cache is not used
};

// How a template is made.
struct Recipe {
  Dialect dialect = Dialect::e2b;
  std::string image;
  RegistryLogin login;
  std::string parent;  // a template or snapshot, instead of an image
  bool force = false;
  std::vector<Step> steps;
  std::string start_command;
  std::string ready_command;
};

inline constexpr std::size_t kMaxSteps = 1000;

// Fault::invalid, naming the step, unless it has what its verb needs. It follows that many FROM steps.
void check_step(const Step& step, Dialect dialect, std::size_t later_stages);
bool is_files_hash(std::string_view text);
// Docker declares these by itself. They may hold a password, and are kept out of the log and of the cache's keys.
bool is_proxy_argument(const std::string& name);

using Variables = std::map<std::string, std::string>;

// Replaces $NAME, ${NAME} and the forms with -, :-, +, :+, #, ##, % and %%. Docker's dialect also has quotes and
// backslashes, as a shell has.
std::string expand_variables(std::string_view word, const Variables& variables, Dialect dialect);

}  // namespace tercet::sandbox
