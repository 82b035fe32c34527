#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/fd.h"
#include "tools/schema.h"

namespace tercet::agent {
namespace {

struct SchemaCase {
  const char* schema;
  const char* arguments;
  const char* problems;
};

constexpr const char* kOrderSchema = R"({
  "$defs": {"Line": {"type": "object", "required": ["part"], "additionalProperties": false,
                     "properties": {"part": {"type": "string", "pattern": "^[A-Z]\\u002d\\d+$"},
                                    "count": {"type": "integer", "exclusiveMinimum": 0}}}},
  "type": "object", "required": ["lines"],
  "properties": {"lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "minItems": 1},
                 "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
                 "speed": {"enum": ["slow", "fast"]},
                 "at": {"type": "array", "prefixItems": [{"type": "number", "multipleOf": 0.1}], "items": false}}})";

TEST(Schema, SaysWhatIsWrongAndWhere) {
  const std::vector<SchemaCase> cases{
      {kOrderSchema, R"({"lines":[{"part":"A-1","count":2.0}],"note":"éé","at":[0.3]})", ""},
      {kOrderSchema, "{}", "lines: is required, and missing"},
      {kOrderSchema, R"({"lines":[{"part":"A-1","count":"3"}]})",
       R"(lines[0].count: expected integer, got string "3")"},
      {kOrderSchema, R"({"lines":[{"part":"A-1","count":0,"qty":1}]})",
       "lines[0].count: must be more than 0\n"
       R"(lines[0].qty: is not allowed; the known names are ["count","part"])"},
      {kOrderSchema, R"({"lines":[{"part":"a"}]})", R"(lines[0].part: must match the pattern "^[A-Z]\\u002d\\d+$")"},
      {kOrderSchema, R"({"lines":[],"speed":"now","at":[1,2]})",
       "at[1]: is not allowed\nlines: must have at least 1 items, and has 0\n"
       R"(speed: must be one of ["slow","fast"], got "now")"},
      {kOrderSchema, "[1]", "the arguments must be a JSON object, got [1]"},
      {R"({"allOf":[{"properties":{"a":true}}],"unevaluatedProperties":false})", R"({"a":1,"b":2})",
       "b: is not allowed"},
      {R"({"dependentRequired":{"a":["b"]}})", R"({"a":1})", "b: is required, and missing"},
      {R"({"$ref":"#n","required":["b"],"$defs":{"x":{"$anchor":"n","required":["a"]}}})", "{}",
       "b: is required, and missing\na: is required, and missing"},
  };
  for (const auto& [schema, arguments, problems] : cases) EXPECT_EQ(argument_problems(schema, arguments), problems);
}

TEST(Schema, LeavesToTheToolWhatItCannotDecide) {
  for (const char* schema : {R"({"properties":{"a":{"pattern":"^(?!x)y"}}})", R"({"$ref":"other.json"})",
                             R"({"properties":{"a":{"not":{"pattern":"^(?!x)y"}}}})", R"({"$ref":"#"})",
                             R"({"oneOf":[{"$ref":"#"},{"$ref":"#"},{"$ref":"#"}]})",
                             R"({"type":[3],"required":7,"properties":[],"enum":1,"minProperties":"2","not":false})"})
    EXPECT_EQ(argument_problems(schema, R"({"a":"x"})"), "") << schema;
}

// Debian's copy ends at draft 7. TERCET_SCHEMA_SUITE may name a later draft's folder.
TEST(Schema, AgreesWithTheStandardsTestSuite) {
  const char* chosen = std::getenv("TERCET_SCHEMA_SUITE");  // NOLINT(concurrency-mt-unsafe)
  const std::filesystem::path folder = chosen != nullptr ? chosen : "/usr/share/json-schema-test-suite/tests/draft7";
  if (!exists(folder)) GTEST_SKIP() << "json-schema-test-suite is not installed";
  int agreed = 0;
  int undecided = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".json" || file.path().stem() == "vocabulary") continue;
    for (const Json& group : Json::parse(read_file(file.path()))) {
      if (group["description"] == "ref overrides any sibling keywords") continue;  // no longer, since 2019
      const std::string text = group["schema"].dump();
      const bool may_leave =
          text.find("$dynamicRef") != std::string::npos ||
          (text.find(R"("$ref":")") != std::string::npos &&
           (text.find(R"("$ref":"#)") == std::string::npos || text.find("$id") != std::string::npos));
      for (const Json& test : group["tests"]) {
        const bool accepted = schema_violations(group["schema"], test["data"]).empty();
        if (accepted == test["valid"])
          ++agreed;
        else if (accepted && may_leave)
          ++undecided;
        else
          ADD_FAILURE() << file.path() << ' ' << group["description"] << ' ' << test["description"];
      }
    }
  }
  EXPECT_GT(agreed, 400);
  RecordProperty("agreed", agreed);
  RecordProperty("undecided", undecided);
}

}  // namespace
}  // namespace tercet::agent
