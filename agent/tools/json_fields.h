#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "common/json.h"

// Reads what a peer sent. A field that is missing, or of another type, reads as empty.
namespace tercet::agent {

inline constexpr int kMaxPeerJsonDepth = 128;

inline const Json& field_of(const Json& object, std::string_view name) {
  static const Json nothing;
  const auto found = object.find(name);
  return found != object.end() ? *found : nothing;
}

inline std::string text_of(const Json& object, std::string_view name) {
  const Json& value = field_of(object, name);
  return value.is_string() ? value.get<std::string>() : "";
}

inline const Json::array_t& list_of(const Json& object, std::string_view name) {
  static const Json::array_t none;
  const Json& value = field_of(object, name);
  return value.is_array() ? value.get_ref<const Json::array_t&>() : none;
}

inline const Json::object_t& members_of(const Json& object, std::string_view name) {
  static const Json::object_t none;
  const Json& value = field_of(object, name);
  return value.is_object() ? value.get_ref<const Json::object_t&>() : none;
}

Json json_or_null(std::string_view text);
std::string as_utf8(std::string bytes);  // what is not UTF-8 becomes U+FFFD
// Adds `piece` on a line of its own, unless it is empty.
void add_line(std::string& text, std::string_view piece);

}  // namespace tercet::agent
