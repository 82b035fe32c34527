#include "tools/schema.h"

#include <algorithm>
#include <set>

#include "common/encoding.h"
#include "common/error.h"
#include "tools/json_fields.h"
#include "tools/schema_scalars.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxViolations = 8;
// A schema may refer to itself without end, or branch so often that a full check would take years.
constexpr int kMaxSchemaDepth = 256;
constexpr int kMaxSchemaVisits = 200'000;

// What one schema says of one value.
struct Verdict {
  std::vector<std::string> violations;
  bool undecided = false;       // something could not be checked, so "no violations" is not "valid"
  std::set<const Json*> known;  // the value's members or items that a keyword has dealt with

  bool passes() const { return violations.empty(); }
  bool surely_passes() const { return passes() && !undecided; }

  void add(const std::string& path, const std::string& problem) {
    if (!problem.empty() && violations.size() < kMaxViolations)
      violations.push_back(path.empty() ? problem : path + ": " + problem);
  }
  void take_child(const Verdict& child) {
    for (const std::string& violation : child.violations) add("", violation);
    undecided |= child.undecided;
  }
  void take(Verdict same_value) {
    take_child(same_value);
    known.merge(same_value.known);
  }
};

// Where a value is, and which schema its "#" stands for.
struct Place {
  const Json* resource;
  std::string path{};
  int depth = 0;

  Place member(const std::string& name) const {
    const std::string shown = name.size() > 80 ? brief_json(name) : name;
    return {resource, path.empty() ? shown : path + '.' + shown, depth};
  }
  Place item(std::size_t index) const { return {resource, path + '[' + std::to_string(index) + ']', depth}; }
};

bool starts_resource(const Json& schema) {
  const std::string id = text_of(schema, "$id");
  return !id.empty() && !id.starts_with('#');
}

// NOLINTBEGIN(misc-no-recursion): schemas nest, and the depth is bounded
const Json* find_anchor(const Json& schema, const std::string& name) {
  if (text_of(schema, "$anchor") == name || text_of(schema, "$id") == '#' + name) return &schema;
  if (!schema.is_structured()) return nullptr;
  for (const auto& [key, child] : schema.items()) {
    if (key == "const" || key == "enum" || starts_resource(child)) continue;
    if (const Json* found = find_anchor(child, name)) return found;
  }
  return nullptr;
}

const Json* resolve_reference(const Json& resource, std::string reference) {
  if (starts_resource(resource) && reference.starts_with(text_of(resource, "$id")))
    reference.erase(0, text_of(resource, "$id").size());
  if (!reference.empty() && !reference.starts_with('#')) return nullptr;
  const std::string fragment = percent_decode(reference.empty() ? "" : reference.substr(1));
  if (!fragment.empty() && !fragment.starts_with('/')) return find_anchor(resource, fragment);
  try {
    return &resource.at(Json::json_pointer(fragment));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

class SchemaChecker {
 public:
  Verdict check(const Json& schema, const Json& value, Place place) {
    Verdict verdict;
    if (schema == false) verdict.add(place.path, "is not allowed");
    if (!schema.is_object()) return verdict;
    if (++visits_ > kMaxSchemaVisits || ++place.depth > kMaxSchemaDepth) return {.undecided = true};
    if (starts_resource(schema)) place.resource = &schema;

    verdict.add(place.path, type_problem(schema, value));
    if (!verdict.passes()) return verdict;
    verdict.add(place.path, choice_problem(schema, value));
    verdict.add(place.path, bound_problem(schema, value));
    if (value.is_string() && schema.contains("pattern")) {
      const auto matches = matches_pattern(text_of(schema, "pattern"), value.get_ref<const std::string&>());
      verdict.undecided |= !matches;
      if (matches == false) verdict.add(place.path, "must match the pattern " + brief_json(schema["pattern"], 200));
    }
    if (value.is_object()) {
      check_members(schema, value, place, verdict);
      check_dependencies(schema, value, place, verdict);
    }
    if (value.is_array()) {
      check_items(schema, value, place, verdict);
      if (schema.contains("contains")) check_contains(schema, value, place, verdict);
    }
    check_in_place(schema, value, place, verdict);
    check_unevaluated(schema, value, place, verdict);
    return verdict;
  }

 private:
  void check_child(const Json& schema, const Json& child, const Place& place, Verdict& verdict) {
    verdict.take_child(check(schema, child, place));
    verdict.known.insert(&child);
  }

  static void require_members(const Json::array_t& names, const Json& value, const Place& place, Verdict& verdict) {
    for (const Json& name : names)
      if (name.is_string() && !value.contains(name.get<std::string>()))
        verdict.add(place.member(name.get<std::string>()).path, "is required, and missing");
  }

  static std::string unknown_member_problem(const Json& schema) {
    Json names = Json::array();
    for (const auto& [name, property] : members_of(schema, "properties")) names.push_back(name);
    return "is not allowed" + (names.empty() ? "" : "; the known names are " + brief_json(names, 400));
  }

  void check_members(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    require_members(list_of(schema, "required"), value, place, verdict);
    const Json& others = field_of(schema, "additionalProperties");
    for (const auto& [name, member] : value.items()) {
      const Place inner = place.member(name);
      if (const Json& property = field_of(field_of(schema, "properties"), name); !property.is_null())
        check_child(property, member, inner, verdict);
      for (const auto& [pattern, property] : members_of(schema, "patternProperties")) {
        const auto matches = matches_pattern(pattern, name);
        verdict.undecided |= !matches;
        if (matches != false) check_child(matches ? property : Json(true), member, inner, verdict);
      }
      if (others == false && !verdict.known.contains(&member))
        verdict.add(inner.path, unknown_member_problem(schema));
      else if (!others.is_null() && !verdict.known.contains(&member))
        check_child(others, member, inner, verdict);
      if (schema.contains("propertyNames"))
        verdict.take_child(
            check(schema["propertyNames"], name, {place.resource, "the name " + inner.path, place.depth}));
    }
  }

  void check_dependencies(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    for (const char* keyword : {"dependentRequired", "dependentSchemas", "dependencies"}) {
      for (const auto& [name, dependency] : members_of(schema, keyword)) {
        if (!value.contains(name)) continue;
        require_members(list_of(schema[keyword], name), value, place, verdict);
        verdict.take(check(dependency, value, place));
      }
    }
  }

  void check_items(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    const bool before_2020 = field_of(schema, "items").is_array();
    const Json::array_t& first = list_of(schema, before_2020 ? "items" : "prefixItems");
    const Json& rest = field_of(schema, before_2020 ? "additionalItems" : "items");
    for (std::size_t index = 0; index < (rest.is_null() ? std::min(first.size(), value.size()) : value.size()); ++index)
      check_child(index < first.size() ? first[index] : rest, value[index], place.item(index), verdict);
  }

  void check_contains(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    std::size_t possible = 0;
    std::size_t certain = 0;
    for (const Json& item : value) {
      const Verdict fit = check(schema["contains"], item, place);
      if (!fit.passes()) continue;
      ++possible;
      certain += fit.undecided ? 0 : 1;
      verdict.known.insert(&item);
    }
    verdict.undecided |= possible != certain;
    const Json least = field_of(schema, "minContains").is_number() ? schema["minContains"] : Json(1);
    const Json& most = field_of(schema, "maxContains");
    const std::string such = " items that fit " + brief_json(schema["contains"], 200);
    if (Json(possible) < least) verdict.add(place.path, "must hold at least " + dump_json(least) + such);
    if (most.is_number() && Json(certain) > most)
      verdict.add(place.path, "must hold at most " + dump_json(most) + such);
  }

  void check_in_place(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    verdict.undecided |= schema.contains("$dynamicRef") || schema.contains("$recursiveRef");
    if (field_of(schema, "$ref").is_string()) {
      const Json* target = resolve_reference(*place.resource, text_of(schema, "$ref"));
      verdict.take(target != nullptr ? check(*target, value, place) : Verdict{.undecided = true});
    }
    for (const Json& part : list_of(schema, "allOf")) verdict.take(check(part, value, place));
    check_alternatives(list_of(schema, "anyOf"), false, value, place, verdict);
    check_alternatives(list_of(schema, "oneOf"), true, value, place, verdict);
    if (schema.contains("not")) {
      const Verdict excluded = check(schema["not"], value, place);
      if (excluded.surely_passes()) verdict.add(place.path, "must not fit " + brief_json(schema["not"], 200));
      verdict.undecided |= excluded.passes();
    }
    if (schema.contains("if")) {
      Verdict condition = check(schema["if"], value, place);
      if (!condition.passes()) verdict.take(check(field_of(schema, "else"), value, place));
      if (condition.surely_passes()) verdict.take(check(field_of(schema, "then"), value, place));
      if (condition.passes()) verdict.take(std::move(condition));
    }
  }

  void check_alternatives(const Json::array_t& alternatives, bool only_one, const Json& value, const Place& place,
                          Verdict& verdict) {
    std::size_t failed = 0;
    std::size_t certain = 0;
    std::string reasons;
    for (const Json& alternative : alternatives) {
      Verdict fit = check(alternative, value, place);
      certain += fit.surely_passes() ? 1 : 0;
      if (fit.passes())
        verdict.take(std::move(fit));
      else if (++failed <= 4)
        reasons += (reasons.empty() ? "" : "; or ") + as_utf8(fit.violations.front().substr(0, 300));
    }
    if (failed > 0 && failed == alternatives.size())
      verdict.add(place.path, "fits none of the allowed forms (" + reasons + ')');
    if (only_one && certain > 1) verdict.add(place.path, "fits more than one of the forms, and must fit exactly one");
  }

  void check_unevaluated(const Json& schema, const Json& value, const Place& place, Verdict& verdict) {
    const Json& rest = field_of(schema, value.is_object() ? "unevaluatedProperties" : "unevaluatedItems");
    if (rest.is_null() || !value.is_structured() || verdict.undecided) return;
    for (const auto& [name, child] : value.items())
      if (!verdict.known.contains(&child)) check_child(rest, child, place.member(name), verdict);
  }

  int visits_ = 0;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::vector<std::string> schema_violations(const Json& schema, const Json& value) {
  return SchemaChecker().check(schema, value, {&schema}).violations;
}

std::string argument_problems(const std::string& schema, const std::string& arguments) {
  Json value;
  try {
    value = parse_json(arguments, kMaxPeerJsonDepth / 2);
  } catch (const Error& error) {
    return as_utf8(std::string("the arguments must be a JSON object, but ") + error.what());
  }
  if (!value.is_object()) return "the arguments must be a JSON object, got " + brief_json(value);
  std::string problems;
  for (const std::string& violation : schema_violations(parse_json(schema, kMaxPeerJsonDepth), value))
    add_line(problems, violation);
  return problems;
}

}  // namespace tercet::agent
