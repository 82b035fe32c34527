#include "image/recipe.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "common/encoding.h"
#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMaxWordBytes = std::size_t{127} << 10;  // Linux takes 128 KiB for an argument or a variable
constexpr int kMaxExpansionDepth = 32;

std::string without_match(const std::string& value, const std::string& pattern, bool at_start, bool longest) {
  for (std::size_t tried = 0; tried <= value.size(); ++tried) {
    const std::size_t cut = longest ? value.size() - tried : tried;
    const std::size_t kept = value.size() - cut;
    if (fnmatch(pattern.c_str(), value.substr(at_start ? 0 : kept, cut).c_str(), 0) == 0)
      return value.substr(at_start ? cut : 0, kept);
  }
  return value;
}

// NOLINTBEGIN(misc-no-recursion): no deeper than kMaxExpansionDepth
struct Expansion {
  std::string_view word;
  const Variables& variables;
  bool has_quotes;
  std::string_view rest = word;

  [[noreturn]] void fail(const std::string& why) const { throw Error(Fault::invalid, in_quotes(word) + ' ' + why); }

  bool skip(char letter) {
    if (!rest.starts_with(letter)) return false;
    rest.remove_prefix(1);
    return true;
  }

  char take() {
    if (rest.empty()) fail("has a quote or a ${ that is not closed");
    return std::exchange(rest, rest.substr(1)).front();
  }

  // Inside braces, up to the closing one.
  std::string text(int depth) {
    std::string result;
    for (char quote = 0; !rest.empty() || quote != 0 || depth > 0;) {
      const char letter = take();
      const bool escapes = has_quotes && letter == '\\' && quote != '\'' && !rest.empty() &&
                           (quote == 0 || rest.find_first_of("\"$\\") == 0);
      if (letter == '}' && depth > 0 && quote == 0) break;
      if (has_quotes && (quote == 0 ? letter == '"' || letter == '\'' : letter == quote))
        quote = quote == 0 ? letter : '\0';
      else if (letter == '$' && quote != '\'')
        result += variable(depth + 1);
      else
        result += escapes ? take() : letter;
      if (result.size() > kMaxWordBytes) fail("comes to more than 127 KiB");
    }
    return result;
  }

  std::string variable(int depth) {
    if (depth > kMaxExpansionDepth) fail("has variables nested more than 32 deep");
    const bool braced = skip('{');
    const std::string name(rest.begin(), std::ranges::find_if(rest, [](unsigned char letter) {
                             return std::isalnum(letter) == 0 && letter != '_';
                           }));
    if (!braced && (name.empty() || name[0] <= '9')) return "$";
    rest.remove_prefix(name.size());
    const auto found = variables.find(name);
    std::string value = found != variables.end() ? found->second : "";
    if (!braced || (!name.empty() && skip('}'))) return value;

    const bool colon = skip(':');
    const bool is_set = colon ? !value.empty() : found != variables.end();
    const char sign = take();
    if (name.empty() || std::string_view(colon ? "-+" : "-+#%").find(sign) == std::string_view::npos)
      fail("has a kind of ${...} that is not supported");
    if (sign == '#' || sign == '%') {
      const bool longest = skip(sign);
      if (value.size() > 4096) fail("cuts a value of more than 4 KiB");  // the search is quadratic
      return without_match(value, text(depth), sign == '#', longest);
    }
    std::string other = text(depth);
    if (sign == '+') return is_set ? other : "";
    return is_set ? value : other;
  }
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::string expand_variables(std::string_view word, const Variables& variables, Dialect dialect) {
  return Expansion{word, variables, dialect == Dialect::docker}.text(0);
}

bool is_files_hash(std::string_view text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_proxy_argument(const std::string& name) {
  return std::ranges::count(std::array{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"},
                            lower_case(name)) > 0;
}

void check_step(const Step& step, Dialect dialect, std::size_t later_stages) {
  const std::vector<std::string>& words = step.arguments;
  const auto require = [&](bool holds, const char* what) {
    if (!holds) throw Error(Fault::invalid, step.verb + " needs " + what);
  };
  if (step.verb == "RUN") {
    require(!words.empty() && (dialect == Dialect::docker || words.size() <= 2), "a command");
  } else if (step.verb == "COPY") {
    require(words.size() >= 2 && words.size() <= 4 && !words[1].empty(), "a source and a destination");
    require(step.files.empty() ? step.stage.has_value() == step.text.empty()
                               : is_files_hash(step.files) && !step.stage && step.text.empty(),
            "a filesHash of 64 lower-case hex digits, or else one of fromStage and text");
    require(!step.stage || *step.stage < later_stages, "an earlier stage");
    require(step.text.size() <= kMaxWordBytes, "a text of at most 127 KiB");
  } else if (step.verb == "FROM") {
    require(step.stage ? words.empty() && *step.stage <= later_stages
                       : words.size() == 2 && (words[0] == "image" || words[0] == "template") && !words[1].empty(),
            R"(an earlier stage, or "image" or "template" and a name)");
  } else if (step.verb == "ENV" || step.verb == "ARG") {
    require(!words.empty() && words.size() % 2 == 0, "names, each with a value");
    for (std::size_t index = 0; index < words.size(); index += 2)
      require(!words[index].empty() && words[index].find('=') == std::string::npos, "names, without '=' in them");
  } else if (step.verb == "WORKDIR" || step.verb == "USER") {
    require(words.size() == 1 && !words[0].empty(), "one argument");
  } else {
    throw Error(Fault::invalid, in_quotes(step.verb) + " is not one of FROM, RUN, COPY, ENV, ARG, WORKDIR and USER");
  }
  for (const std::string& word : words)
    require(word.size() <= kMaxWordBytes && word.find('\0') == std::string::npos,
            "arguments of at most 127 KiB, without NUL bytes");
}

}  // namespace tercet::sandbox
