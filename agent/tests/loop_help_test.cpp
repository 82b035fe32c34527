#include <gtest/gtest.h>

#include <random>

#include "loop/guidance.h"
#include "loop/mending.h"

namespace tercet::agent {
namespace {

TEST(Mending, ReadsSlipsThatHaveOneMeaning) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "{}"},
      {R"({"b": 1, "a": 2})", R"({"a":2,"b":1})"},
      {"```json\n{\"a\": [1, 2,],}\n```", R"({"a":[1,2]})"},
      {R"({'a': 'it\'s "so", }', b: True, c: None, d: -1e2})",
       R"({"a":"it's \"so\", }","b":true,"c":null,"d":-100.0})"},
      {R"("{\"a\": 1}")", R"({"a":1})"},
      {"{\"a\": \"two\nlines\"}", R"({"a":"two\nlines"})"},
  };
  for (const auto& [written, meant] : cases) EXPECT_EQ(mended_object(written).value_or("nothing"), meant) << written;
}

TEST(Mending, MakesNothingUp) {
  for (const char* text : {R"({"path": "/tmp/a)", R"({"a": 1)", R"({"a": 1} {"a": 2})", R"({"a": word})", "[1]", "7"}) {
    EXPECT_FALSE(mended_object(text)) << text;
  }
  EXPECT_FALSE(mended_object(R"({"a":)" + std::string(100'000, '[') + std::string(100'000, ']') + "}"));
}

TEST(Mending, AnyTextGivesAnObjectOrNothing) {
  std::mt19937 random(2);  // NOLINT(*-random-generator-seed,*-msc*): a failure must repeat
  const std::vector<std::string> pieces{"{",  "{", "}", "}", "[", "]", "'",    "\"",
                                        "\\", ",", ":", "a", "1", " ", "\xC3", "a:1"};
  int mended = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text;
    for (auto length = random() % 9; length > 0; --length) text += pieces[random() % pieces.size()];
    const auto object = mended_object(text);
    EXPECT_TRUE(!object || is_json_object(*object)) << text;
    EXPECT_TRUE(calls_in_text(text, {{.name = "a"}}).empty());
    mended += object && *object != "{}" ? 1 : 0;
  }
  EXPECT_GT(mended, 0);
}

TEST(Mending, CoercesOnlyWithoutLoss) {
  const std::string schema = R"({"properties": {"n": {"type": "integer"}, "s": {"type": "string"},
    "list": {"type": "array", "items": {"type": "number"}}, "e": {"enum": ["On", "Off"]},
    "maybe": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}}})";
  EXPECT_EQ(coerced_arguments(schema, R"({"n":"3","s":7,"list":"2.5","e":"on","maybe":"True"})"),
            R"({"e":"On","list":[2.5],"maybe":true,"n":3,"s":"7"})");
  EXPECT_EQ(coerced_arguments(schema, R"({"n":null,"maybe":null})"), R"({"maybe":null})");
  for (const char* kept : {R"({"n":"3.5"})", R"({"n":"3 or 4"})", R"({"n":"010"})", R"({"s":"007"})", R"({"s":1.5})"}) {
    EXPECT_EQ(coerced_arguments(schema, kept), kept);
  }
}

TEST(Mending, AQuotedCallIsNotMade) {
  const std::vector<ToolDescription> tools{{.name = "open_valve"}};
  const std::string call = R"({"name": "OpenValve", "arguments": {"id": 1}})";
  EXPECT_EQ(calls_in_text("[" + call + ", " + call + "]", tools).size(), 2);
  EXPECT_EQ(calls_in_text("I will.\n<tool_call>" + call + "</tool_call>", tools).size(), 1);
  EXPECT_TRUE(calls_in_text("Never send " + call, tools).empty());
  EXPECT_TRUE(calls_in_text(call + " is what I would send.", tools).empty());
  EXPECT_EQ(tool_meant("getx", {{.name = "get_x"}, {.name = "getX"}}), nullptr);
}

TEST(Templates, KeepCapturedTextAsText) {
  const Captures values{{"1", "a'; b"}, {"x", "$1\""}};
  EXPECT_EQ(fill_template("cat ${1:shell} ${x} $$1 $HOME $", values), R"(cat 'a'\''; b' $1" $1 $HOME $)");
  EXPECT_EQ(fill_json(R"({"a": ["${x}", 1]})", values), R"({"a":["$1\"",1]})");
}

TEST(LoopDetector, SeesCyclesAndNotProgress) {
  const ToolCall a{.name = "a"};
  const ToolCall b{.name = "b"};
  LoopDetector cycle;
  LoopDetector polling;
  for (int round = 0; round < 3; ++round) {
    EXPECT_FALSE(cycle.continues_loop(a, 3));
    cycle.add(a, "same");
    cycle.add(b, "same");
    polling.add(a, std::to_string(round));
  }
  EXPECT_TRUE(cycle.continues_loop(a, 3));
  EXPECT_FALSE(cycle.continues_loop({.name = "a", .arguments = "other"}, 3));
  EXPECT_FALSE(cycle.continues_loop(a, 0));
  EXPECT_FALSE(polling.continues_loop(a, 3));
}

TEST(Guidance, GroundsNumbersHoweverTheyAreWritten) {
  RunState state(1000);
  state.apply(Started{.task = "Line 03 made 1200.50 parts; the row is 7,250,9"}, {});
  const Guidance guidance({.grounded = true});
  EXPECT_EQ(guidance.distrust(state, "On line 3: 1,200.5, then 250."), "");
  EXPECT_NE(guidance.distrust(state, "120").find("120 is in neither"), std::string::npos);
}

}  // namespace
}  // namespace tercet::agent
