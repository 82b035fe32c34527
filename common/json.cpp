#include "common/json.h"

#include <nlohmann/json.hpp>

#include "common/error.h"

namespace tercet {
namespace {

// Copying or printing a value recurses, so depth is bounded before anything is built.
void check_json_depth(std::string_view text, int max_depth) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
    } else if (text[at] == ']' || text[at] == '}') {
      --depth;
    } else if ((text[at] == '[' || text[at] == '{') && ++depth > max_depth) {
      throw Error(Fault::invalid, "the JSON is nested more than " + std::to_string(max_depth) + " deep");
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, int max_depth) {
  check_json_depth(text, max_depth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw Error(Fault::invalid, "the text is not JSON: " + std::string(message.substr(message.find(']') + 2, 200)));
  }
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string error_json(const HttpError& error) {
  Json body = {{"code", error.status()}, {"message", error.what()}};
  if (!error.kind().empty()) body["error_code"] = error.kind();
  return dump_json(body);
}

}  // namespace tercet
