#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "common/tests/expect_fault.h"
#include "model/chat_wire.h"

namespace tercet::agent {
namespace {

ModelReply assemble(const std::vector<std::string>& chunks) {
  ReplyAssembler assembler;
  for (const std::string& chunk : chunks) assembler.add(chunk);
  assembler.mark_done();
  return std::move(assembler).finish();
}

std::string call_chunk(const std::string& pieces) {
  return R"({"choices":[{"delta":{"tool_calls":[)" + pieces + "]}}]}";
}

std::string listed_calls(const ModelReply& reply) {
  std::string listed;
  for (const ToolCall& call : reply.calls) listed += call.name + call.arguments + ";";
  return listed;
}

TEST(ModelEndpoint, TakesEveryUsualSpelling) {
  for (const char* url :
       {"http://h:1", "http://h:1/", "http://h:1/v1", "http://h:1/v1/", "http://h:1/v1/chat/completions"})
    EXPECT_EQ(model_endpoint(url, "models"), "http://h:1/v1/models") << url;
  EXPECT_EQ(model_endpoint("https://h/llm/?v=a/b", "chat/completions"), "https://h/llm/chat/completions?v=a/b");
  EXPECT_EQ(model_endpoint("http://h/chat/completions", "chat/completions"), "http://h/chat/completions");
}

TEST(ChatRequest, PairsCallsWithResultsAndHidesGarbledArguments) {
  const ModelRequest request{
      .messages = {{Role::user, "caf\xE9"},
                   {Role::assistant, "", {{"run:1", "a", R"({"x":1})"}, {"run:2", "b", "{oops"}}},
                   {Role::tool, "two", {}, "run:2"},
                   {Role::tool, "one", {}, "run:1"}},
      .tools = {{"a", "does a", "{}"}}};
  const Json body = parse_json(encode_chat_request(request, {}, "m"));
  const Json& calls = body["messages"][1]["tool_calls"];
  EXPECT_EQ(body["messages"][0]["content"], "caf\uFFFD");
  EXPECT_EQ(calls[0]["id"], "c00000001");
  EXPECT_EQ(calls[0]["id"], body["messages"][3]["tool_call_id"]);
  EXPECT_EQ(calls[1]["id"], body["messages"][2]["tool_call_id"]);
  EXPECT_EQ(calls[0]["function"]["arguments"], R"({"x":1})");
  EXPECT_EQ(calls[1]["function"]["arguments"], "{}");
  EXPECT_EQ(body["tools"][0]["function"]["parameters"].dump(), R"({"properties":{},"type":"object"})");
}

TEST(ChatRequest, KeepsTheOrderOfASchemaAndLeavesOutWhatIsUnused) {
  const std::string schema = R"({"properties":{"why":{},"answer":{}}})";
  const std::string body = encode_chat_request({.reply_schema = schema}, {.stream = false}, "m");
  EXPECT_NE(body.find(schema), std::string::npos);
  EXPECT_EQ(body.find("tools"), std::string::npos);
  EXPECT_EQ(body.find("stream_options"), std::string::npos);
  expect_fault(Fault::invalid, "schema of the tool \"t\"",
               [] { encode_chat_request({.tools = {{"t", "", "["}}}, {}, "m"); });
}

TEST(ChatReply, ReadsEachServersWayOfStreamingCalls) {
  const std::vector<std::vector<std::string>> ways{
      {R"({"index":0,"id":"1","function":{"name":"a"}})", R"({"index":1,"id":"2","function":{"name":"b"}})",
       R"({"index":0,"function":{"arguments":"{\"x\":1}"}})"},
      {R"({"index":0,"id":"1","function":{"name":"a","arguments":"{\"x\":1}"}})",
       R"({"index":0,"id":"2","function":{"name":"b","arguments":"{}"}})"},
      {R"({"index":0,"function":{"name":"a","arguments":"{\"x\":1}"}})",
       R"({"index":0,"function":{"name":"a","arguments":""}})",
       R"({"index":0,"function":{"name":"b","arguments":"{}"}})"},
      {R"({"function":{"name":"a","arguments":"{\"x\""}})", R"({"function":{"arguments":":1}"}})",
       R"({"function":{"name":"b","arguments":null}})"},
      {R"({"index":0,"id":"1","function":{"name":"a","arguments":"{\"x\""}})",
       R"({"index":0,"id":"1","function":{"name":"a","arguments":":1}"}},{"index":9999999999,"function":{"name":"b"}})"},
      {R"({"index":0,"id":"1","function":{"name":"a","arguments":"{\"x\""}})",
       R"({"index":0,"id":"2","function":{"name":"","arguments":":1}"}})", R"({"index":1,"function":{"name":"b"}})"},
      {R"({"index":0,"function":{"name":"a","arguments":{"x":1}}},{"index":1,"function":{"name":"b","arguments":{}}})"}};
  for (std::vector<std::string> way : ways) {
    for (std::string& pieces : way) pieces = call_chunk(pieces);
    EXPECT_EQ(listed_calls(assemble(way)), R"(a{"x":1};b{};)") << way.front();
  }
}

TEST(ChatReply, TellsTwoCallsOfOneToolApartByTheirArgumentsAlone) {
  const std::string first = call_chunk(R"({"index":0,"function":{"name":"a","arguments":"{\"x\":1}"}})");
  const std::string second = call_chunk(R"({"index":0,"function":{"name":"a","arguments":"{\"x\":2}"}})");
  EXPECT_EQ(listed_calls(assemble({first, second})), R"(a{"x":1};a{"x":2};)");
  EXPECT_EQ(assemble({first, first}).calls.size(), 1);
}

TEST(ChatReply, ReadsTextThatWasCutInsideASurrogatePair) {
  EXPECT_EQ(assemble({R"({"choices":[{"message":{"content":"cut \ud83d"}}]})"}).content, "cut \uFFFD");
}

TEST(ChatReply, ReadsAWholeCompletion) {
  const ModelReply reply = assemble({R"({"choices":[{"finish_reason":"length","message":{"reasoning_content":"hm",
    "content":[{"type":"text","text":"he"},{"type":"text","text":"llo"}],
    "tool_calls":[{"index":0,"function":{"name":"a","arguments":"{}"}},{"index":0,"function":{"name":"a"}}]}}],
    "usage":{"prompt_tokens":7,"completion_tokens":3}})"});
  EXPECT_EQ(reply.content, "hello");
  EXPECT_EQ(listed_calls(reply), "a{};a;");  // a call that was cut short is not made to look whole
  EXPECT_TRUE(reply.truncated);
  EXPECT_EQ(reply.prompt_tokens, 7);
  EXPECT_EQ(reply.reply_tokens, 3);
}

TEST(ChatReply, IsTheSameHoweverCallsAreCutAndInterleaved) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::string> left{R"({"path":"a \"b\""})", R"({"n":[1,2,3]})", "not json"};
    std::vector<std::string> chunks;
    for (const char* name : {"a", "b", "c"})
      chunks.push_back(call_chunk(Json{{"index", chunks.size()}, {"id", name}, {"function", {{"name", name}}}}.dump()));
    while (!(left[0] + left[1] + left[2]).empty()) {
      const std::size_t index = random() % 3;
      const std::string piece = left[index].substr(0, random() % 5);
      left[index].erase(0, piece.size());
      chunks.push_back(call_chunk(Json{{"index", index}, {"function", {{"arguments", piece}}}}.dump()));
    }
    EXPECT_EQ(listed_calls(assemble(chunks)), R"(a{"path":"a \"b\""};b{"n":[1,2,3]};cnot json;)") << seed;
  }
}

TEST(ChatReply, AWrongTypeAnywhereIsAReplyOrAModelError) {
  const Json good = parse_json(R"({"choices":[{"finish_reason":"stop","delta":{"content":"x","tool_calls":[
    {"index":0,"id":"1","function":{"name":"a","arguments":"{}"}}]}}],"usage":{"prompt_tokens":1},"error":null})");
  const Json leaves = good.flatten();
  int refused = 0;
  for (const auto& leaf : leaves.items())
    for (Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back())
      for (const Json& wrong : parse_json(R"([null, true, -1, 1e300, 18446744073709551615, "s", [], [[]], {}])")) {
        Json damaged = good;
        damaged[place] = wrong;
        try {
          EXPECT_GE(assemble({damaged.dump()}).prompt_tokens, 0);
        } catch (const ModelError&) {
          ++refused;
        }
      }
  EXPECT_GT(refused, 0);
}

TEST(ChatReply, RefusesWhatIsNotACompletion) {
  expect_fault(Fault::invalid, "not a chat completion: <html>", [] { assemble({"<html>"}); });
  expect_fault(Fault::invalid, "not a chat completion", [] { assemble({std::string(100000, '[')}); });
  expect_fault(Fault::invalid, "has no message", [] { assemble({R"({"choices":[{"text":"old API"}]})"}); });
  expect_fault(Fault::invalid, "content_filter",
               [] { assemble({R"({"choices":[{"finish_reason":"content_filter"}]})"}); });
  expect_fault(Fault::invalid, "over 128 calls",
               [] { assemble(std::vector(kMaxCallsInReply + 1, call_chunk(R"({"function":{"name":"a"}})"))); });
}

TEST(ChatError, IsSortedByWhatWouldHelp) {
  using enum ModelFailure;
  const std::vector<std::tuple<int, std::string, ModelFailure>> cases{
      {503, R"({"error":{"code":503,"message":"Loading model"}})", busy},
      {502, "<html>Bad Gateway</html>", busy},
      {429, R"({"error":{"message":"slow down, whatever your context length"}})", busy},
      {0, R"({"error":"the runner stopped"})", busy},
      {0, R"({"error":{"code":400,"message":"bad grammar"}})", rejected},
      {401, R"({"error":{"message":"Invalid API Key"}})", rejected},
      {404, R"({"detail":"Not Found"})", rejected},
      {501, "", rejected},
      {500, R"({"error":{"message":"tools param requires --jinja flag"}})", rejected},
      {400, R"({"error":{"message":"too long","type":"exceed_context_size_error"}})", context_overflow},
      {500, R"({"error":{"message":"Context size has been exceeded."}})", context_overflow},
      {400, R"({"error":{"message":"too long","code":"context_length_exceeded"}})", context_overflow},
      {400, R"({"object":"error","message":"This model's maximum context length is 4096 tokens"})", context_overflow},
      {500, R"({"error":{"message":"Failed to parse input at pos 12: </tool_call>"}})", unparsed_output}};
  for (const auto& [status, body, failure] : cases) {
    const ModelError error = chat_error(status, body);
    EXPECT_EQ(error.failure(), failure) << body;
    EXPECT_EQ(error.fault(), failure == busy ? Fault::unavailable : Fault::invalid) << body;
  }
}

TEST(ChatError, QuotesTheServerOnOneShortLine) {
  EXPECT_STREQ(chat_error(404, R"({"error":"no\n\u001b[2Jmodel"})").what(), "answered 404: no  [2Jmodel");
  std::string long_body = "x";
  for (int count = 0; count < 1000; ++count) long_body += "é";
  EXPECT_EQ(chat_error(500, long_body).what(), "answered 500: " + long_body.substr(0, 399) + "...");
  EXPECT_EQ(chat_error(429, "", " 7").retry_after(), std::chrono::seconds(7));
  EXPECT_FALSE(chat_error(429, "", "soon").retry_after());
}

}  // namespace
}  // namespace tercet::agent
