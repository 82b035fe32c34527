#include "loop/mending.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "loop/pattern.h"

namespace tercet::agent {
namespace {

// Discarded if it is not JSON.
Json json_or_discarded(std::string_view text) {
  try {
    return parse_json(text, kMaxArgumentDepth);
  } catch (const Error&) {
    return Json::value_t::discarded;
  }
}

bool is_word_character(char character) {
  return std::isalnum(static_cast<unsigned char>(character)) != 0 || character == '_';
}

// Copies the string that starts at `at` in JSON's spelling, and returns the place of its closing quote.
std::size_t respell_string(std::string_view text, std::size_t at, std::string& json) {
  const char quote = text[at];
  json += '"';
  for (++at; at < text.size() && text[at] != quote; ++at) {
    if (text[at] == '\\' && at + 1 < text.size()) {
      ++at;
      json += text[at] == '\'' ? std::string("'") : std::string{'\\', text[at]};
    } else if (const std::size_t special = std::string_view("\"\n\r\t").find(text[at]); special != std::string::npos) {
      json += {'\\', std::string_view("\"nrt")[special]};
    } else {
      json += text[at];
    }
  }
  json += '"';
  return at;
}

std::string respelt_word(const std::string& word, std::string_view rest) {
  if (trim_space(rest).starts_with(':')) return '"' + word + '"';
  if (word == "None") return "null";
  return word == "True" || word == "False" ? lower_case(word) : word;
}

// Takes the first balanced object off the front of `text`, in JSON's spelling.
std::optional<std::string> take_object(std::string_view& text) {
  std::string json;
  int depth = 0;
  for (std::size_t at = text.find('{'); at < text.size(); ++at) {
    const char character = text[at];
    if (character == '"' || character == '\'') {
      at = respell_string(text, at, json);
    } else if (is_word_character(character)) {
      std::string word;
      for (; at < text.size() && is_word_character(text[at]); ++at) word += text[at];
      json += respelt_word(word, text.substr(at--, 16));
    } else if (character == '}' || character == ']') {
      json.erase(json.find_last_not_of(" \t\r\n") + 1);
      if (json.ends_with(',')) json.pop_back();
      json += character;
      if (--depth > 0) continue;
      text.remove_prefix(at + 1);
      return json;
    } else {
      depth += character == '{' || character == '[' ? 1 : 0;
      json += character;
    }
  }
  return std::nullopt;
}

// The type names of a schema, and of its alternatives.
std::vector<std::string> types_of(const Json& schema) {
  std::vector<const Json*> choices{&schema};
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (!schema.contains(keyword)) continue;
    for (const Json& choice : schema[keyword]) choices.push_back(&choice);
  }
  std::vector<std::string> types;
  for (const Json* choice : choices) {
    if (!choice->contains("type")) continue;
    for (const Json& type : (*choice)["type"]) {
      if (type.is_string()) types.push_back(type.get<std::string>());
    }
  }
  return types;
}

void coerce_type(const Json& schema, Json& value) {
  const std::vector<std::string> types = types_of(schema);
  const auto allows = [&types](std::string_view type) { return std::ranges::find(types, type) != types.end(); };
  const auto fits = [&](const Json& candidate) {
    return allows(candidate.type_name()) || (candidate.is_number_integer() && allows("integer"));
  };
  if (types.empty() || fits(value)) return;
  if (value.is_string()) {
    const std::string text = value.get<std::string>();
    Json parsed = json_or_discarded(text == "True" || text == "False" ? lower_case(text) : text);
    if (fits(parsed)) value = std::move(parsed);
  } else if (value.is_number_integer() && allows("string")) {
    value = value.dump();
  }
  if (!fits(value) && !value.is_null() && allows("array")) value = Json::array({value});
}

void coerce_spelling(const Json& schema, Json& value) {
  if (!value.is_string() || !schema.contains("enum")) return;
  std::vector<Json> matches;
  for (const Json& choice : schema["enum"]) {
    if (choice.is_string() && equal_in_any_case(choice.get<std::string>(), value.get<std::string>())) {
      matches.push_back(choice);
    }
  }
  if (matches.size() == 1) value = matches[0];
}

void coerce(const Json& schema, Json& value, int depth) {  // NOLINT(misc-no-recursion): the depth is bounded
  if (!schema.is_object() || depth > kMaxArgumentDepth) return;
  coerce_type(schema, value);
  coerce_spelling(schema, value);
  if (value.is_array() && schema.contains("items")) {
    for (Json& item : value) coerce(schema["items"], item, depth + 1);
  }
  if (!value.is_object() || !schema.contains("properties")) return;
  const Json required = schema.value("required", Json::array());
  for (const auto& [name, property] : schema["properties"].items()) {
    if (!value.contains(name)) continue;
    const std::vector<std::string> types = types_of(property);
    const bool optional = std::ranges::count(required, Json(name)) == 0;
    if (value[name].is_null() && optional && !types.empty() && std::ranges::count(types, "null") == 0) {
      value.erase(name);
    } else {
      coerce(property, value[name], depth + 1);
    }
  }
}

std::string letters_of(std::string_view name) {
  if (name.starts_with("functions.")) name.remove_prefix(name.find('.') + 1);
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char character) { return character == '_' || character == '-' || character == ' '; });
  return letters;
}

std::optional<ToolCall> call_in_object(const std::string& json, const std::vector<ToolDescription>& tools) {
  Json object = json_or_discarded(json);
  if (object.contains("function") && object["function"].is_object()) object = Json(object["function"]);
  const auto first_of = [&object](std::initializer_list<const char*> keys) {
    const auto* key = std::ranges::find_if(keys, [&object](const char* name) { return object.contains(name); });
    return key == keys.end() ? Json() : object[*key];
  };
  const Json name = first_of({"name", "tool"});
  const Json arguments = first_of({"arguments", "parameters", "args"});
  if (!name.is_string() || arguments.is_null() || tool_meant(name.get<std::string>(), tools) == nullptr) return {};
  return ToolCall{.name = name.get<std::string>(), .arguments = dump_json(arguments)};
}

}  // namespace

bool is_json_object(std::string_view text) { return trim_space(text).starts_with('{') && Json::accept(text); }

std::optional<std::string> canonical_object(std::string_view text) {
  if (trim_space(text).empty()) return "{}";
  const Json value = json_or_discarded(text);
  return value.is_object() ? std::optional(dump_json(value)) : std::nullopt;
}

std::optional<std::string> mended_object(std::string_view text) {
  if (auto whole = canonical_object(text)) return whole;
  const Json encoded = json_or_discarded(text);
  if (encoded.is_string()) text = encoded.get_ref<const std::string&>();
  const auto object = take_object(text);
  // With two objects, which one was meant is a guess.
  return object && text.find('{') == std::string_view::npos ? canonical_object(*object) : std::nullopt;
}

std::string coerced_arguments(const std::string& schema, const std::string& arguments) {
  Json value = json_or_discarded(arguments);
  if (!value.is_object()) return arguments;
  coerce(Json::parse(schema, nullptr, false), value, 0);
  return dump_json(value);
}

const ToolDescription* tool_meant(std::string_view name, const std::vector<ToolDescription>& tools) {
  if (const auto exact = std::ranges::find(tools, name, &ToolDescription::name); exact != tools.end()) return &*exact;
  const auto alike = [letters = letters_of(name)](const ToolDescription& tool) {
    return letters_of(tool.name) == letters;
  };
  return std::ranges::count_if(tools, alike) == 1 ? &*std::ranges::find_if(tools, alike) : nullptr;
}

std::vector<ToolCall> calls_in_text(std::string_view content, const std::vector<ToolDescription>& tools) {
  // An answer that merely quotes a call must not make it.
  static const Pattern wrapping(R"(^(?:[\s\[\],]|```(?:json)?|</?tool_call>|<\|tool_call\|>|\[TOOL_CALLS\])*$)");
  if (const std::size_t tag = content.find("<tool_call>"); tag != std::string_view::npos) content.remove_prefix(tag);
  std::vector<ToolCall> calls;
  while (wrapping.search(content.substr(0, content.find('{')))) {
    if (content.find('{') == std::string_view::npos) return calls;
    const auto object = take_object(content);
    auto call = object ? call_in_object(*object, tools) : std::nullopt;
    if (!call) break;
    calls.push_back(std::move(*call));
  }
  return {};
}

std::optional<std::vector<std::string>> plan_in_text(std::string_view content) {
  const Json object = json_or_discarded(mended_object(content).value_or(""));
  if (object.contains("steps") && object["steps"].is_array()) {
    std::vector<std::string> items;
    for (const Json& item : object["steps"])
      items.push_back(item.is_string() ? item.get<std::string>() : dump_json(item));
    return items;
  }
  static const Pattern listed(R"((?m)^[ \t]*(?:\d+[.)]|[-*])[ \t]+([^\r\n]+))");
  std::vector<std::string> items = listed.find_all(content);
  return items.empty() ? std::nullopt : std::optional(items);
}

}  // namespace tercet::agent
