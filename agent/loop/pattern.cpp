#include "loop/pattern.h"

#include <re2/re2.h>

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

std::string placeholder_value(std::string_view placeholder, const Captures& values) {
  constexpr std::string_view kShell = ":shell";
  const bool quote = placeholder.ends_with(kShell);
  if (quote) placeholder.remove_suffix(kShell.size());
  const auto value = values.find(std::string(placeholder));
  if (value == values.end()) {
    throw Error(Fault::invalid,
                "uses ${" + std::string(placeholder) + "}, which no pattern captures; write $$ for a dollar sign");
  }
  return quote ? shell_word(value->second) : value->second;
}

}  // namespace

Pattern::Pattern(const std::string& expression) : expression_(std::make_shared<RE2>(expression, RE2::Quiet)) {
  if (!expression_->ok()) throw Error(Fault::invalid, "is not a regular expression: " + expression_->error());
}

std::optional<Captures> Pattern::search(std::string_view text) const {
  const int count = expression_->NumberOfCapturingGroups() + 1;
  std::vector<re2::StringPiece> found(count);
  if (!expression_->Match({text.data(), text.size()}, 0, text.size(), RE2::UNANCHORED, found.data(), count)) {
    return std::nullopt;
  }
  Captures captures;
  for (int group = 1; group < count; ++group) {
    captures[std::to_string(group)] = std::string(found[group].begin(), found[group].end());
  }
  for (const auto& [name, group] : expression_->NamedCapturingGroups()) {
    captures[name] = captures[std::to_string(group)];
  }
  return captures;
}

std::vector<std::string> Pattern::find_all(std::string_view text) const {
  std::vector<std::string> found;
  re2::StringPiece rest(text.data(), text.size());
  for (std::string group; RE2::FindAndConsume(&rest, *expression_, &group) && !group.empty();) found.push_back(group);
  return found;
}

Captures Pattern::groups() const {
  Captures captures;
  for (int group = 1; group <= expression_->NumberOfCapturingGroups(); ++group) captures[std::to_string(group)];
  for (const auto& [name, group] : expression_->NamedCapturingGroups()) captures[name];
  return captures;
}

std::string fill_template(std::string_view text, const Captures& values) {
  std::string filled;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char next = text[at] == '$' && at + 1 < text.size() ? text[at + 1] : '\0';
    const std::size_t close = next == '{' ? text.find('}', at) : std::string_view::npos;
    if (close != std::string_view::npos) {
      filled += placeholder_value(text.substr(at + 2, close - at - 2), values);
      at = close;
    } else if (next >= '1' && next <= '9') {
      filled += placeholder_value(text.substr(++at, 1), values);
    } else {
      filled += text[at];
      at += next == '$' ? 1 : 0;
    }
  }
  return filled;
}

std::string fill_json(const std::string& json, const Captures& values) {
  Json filled = parse_json(json);
  for (std::vector<Json*> open{&filled}; !open.empty();) {
    Json& value = *open.back();
    open.pop_back();
    if (value.is_string()) value = fill_template(value.get_ref<const std::string&>(), values);
    if (!value.is_structured()) continue;
    for (Json& member : value) open.push_back(&member);
  }
  return dump_json(filled);
}

}  // namespace tercet::agent
