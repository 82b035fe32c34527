#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "memory/store.h"
#include "tests/mock_server.h"
#include "tools/json_fields.h"
#include "tools/tool_source.h"
#include "tools/toolbox.h"

// Servers that misbehave in ways that the official SDK, which the end-to-end tests use, cannot be made to.
namespace tercet::agent {
namespace {

// A handshake-era server as a shell script. `on_probe` and `on_call` may use `reply JSON`.
McpConfig shell_server(const std::string& on_call, const std::string& on_probe = R"(reply '{}')") {
  const std::string script = R"sh(
    reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\r\n' "$id" "$1"; }
    say() { reply "{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }
    echo 'starting up'
    while read -r line; do
      id=${line#*:}; id=${id%%,*}
      case $line in
        *server/discover*) )sh" +
                             on_probe + R"sh( ;;
        *'"initialize"'*) reply '{"protocolVersion":"2024-11-05"}' ;;
        *tools/list*'"cursor"'*) reply '{"tools":[{"name":"read.file"}]}' ;;
        *tools/list*) reply '{"tools":[{"name":"act"}],"nextCursor":"2"}' ;;
        *tools/call*) )sh" + on_call +
                             " ;;\n esac\n done";
  return {.name = "script", .command = {"sh", "-c", script}};
}

ToolResult act(ToolSource& source, const std::string& arguments = "{}") {
  return source.call({"run:1", "act", arguments}, {});
}

TEST(McpStdio, ReachesOldServersThatEndOrSayNothingAtTheProbe) {
  for (const char* on_probe : {"exit 1", ":"}) {
    const auto source = make_mcp_source(shell_server("say fine", on_probe), {});
    EXPECT_EQ(source->list().size(), 2);
    EXPECT_EQ(act(*source).content, "fine");
  }
}

TEST(McpStdio, AServerThatDiesLeavesTheCallInDoubtAndIsStartedAgain) {
  // Its child keeps the output open until the input closes.
  const auto source =
      make_mcp_source(shell_server("case $line in *die*) exec 3<&0; cat <&3 & exit 7 ;; *) say alive ;; esac"), {});
  const ToolResult result = act(*source, R"({"die":true})");
  EXPECT_EQ(result.outcome, Outcome::in_doubt);
  EXPECT_EQ(result.content, "the MCP server \"script\" ended with status 7 before it answered");
  EXPECT_EQ(act(*source).content, "alive");
}

TEST(McpStdio, ALateAnswerIsNeverTakenForTheNextCalls) {
  McpConfig config = shell_server("case $line in *slow*) read -r cancelled; say late ;; *) say prompt ;; esac");
  config.timeout = std::chrono::seconds(2);
  const auto source = make_mcp_source(config, {});
  EXPECT_EQ(act(*source, R"({"slow":true})").outcome, Outcome::in_doubt);
  EXPECT_EQ(act(*source).content, "prompt");
}

TEST(McpStdio, AServerOutlivesTheThreadThatStartedIt) {
  const auto source = make_mcp_source(shell_server("say $$"), {});
  const std::string first = std::async(std::launch::async, [&] { return act(*source).content; }).get();
  EXPECT_EQ(act(*source).content, first);
}

TEST(McpStdio, AProgramThatCannotServeIsTheConfigurationsFault) {
  const auto list = [](std::vector<std::string> command) {
    return [config = McpConfig{.name = "x", .command = std::move(command)}] { make_mcp_source(config, {})->list(); };
  };
  expect_fault(Fault::invalid, "no program \"tercet-no-such-server\"", list({"tercet-no-such-server"}));
  expect_fault(Fault::invalid, "ended with status 3", list({"sh", "-c", "exit 3"}));
}

HttpServer::Handler stateless_server(HttpServer::Handler on_call) {
  return [on_call = std::move(on_call)](HttpExchange& exchange) {
    if (exchange.request().headers.get("Mcp-Method") == "tools/call") {
      on_call(exchange);
      return;
    }
    const Json result = {{"supportedVersions", {"2026-07-28"}}, {"tools", {{{"name", "act"}}}}};
    const Json id = field_of(json_or_null(exchange.read_whole_body(9999)), "id");
    exchange.respond_json(200, dump_json({{"id", id}, {"result", result}}));
  };
}

TEST(McpHttp, OnlyARefusalMakesACallSafeToRepeat) {
  for (const auto& [status, outcome] : {std::pair{429, Outcome::not_sent},
                                        {400, Outcome::failed},
                                        {200, Outcome::in_doubt},
                                        {500, Outcome::in_doubt},
                                        {503, Outcome::in_doubt},
                                        {504, Outcome::in_doubt}}) {
    const MockServer server(stateless_server([code = status](HttpExchange& exchange) { exchange.respond(code, {}); }));
    EXPECT_EQ(act(*make_mcp_source({.name = "x", .url = server.url}, {})).outcome, outcome) << status;
  }
}

TEST(McpHttp, TakesUpAStreamWhereItBrokeOff) {
  std::atomic<int> calls = 0;
  const MockServer server(stateless_server([&](HttpExchange& exchange) {
    exchange.begin_response(200, {{"Content-Type", "text/event-stream"}});
    if (exchange.request().method == "POST") ++calls;
    exchange.write_body(exchange.request().headers.get("Last-Event-ID") == "first"
                            ? R"(data: {"id":3,"result":{"structuredContent":{"n":1}}})"
                              "\n\n"
                            : "id: first\ndata:\n\n");
  }));
  EXPECT_EQ(act(*make_mcp_source({.name = "x", .url = server.url}, {})).content, R"({"n":1})");
  EXPECT_EQ(calls, 1);
}

class ToolboxTest : public testing::Test {
 protected:
  std::string offered(const Config& config) {
    Links links({}, store);
    std::string names;
    for (const ToolDescription& tool : Toolbox(config, {}, links, store).describe())
      names += tool.name + (tool.idempotent ? "* " : " ");
    return names;
  }

  ScratchFolder folder{std::filesystem::temp_directory_path()};
  Store store{folder.path};
};

TEST_F(ToolboxTest, ANameStaysWithTheToolThatFirstHadIt) {
  std::atomic<bool> up = false;
  const MockServer server([&](HttpExchange& exchange) {
    if (up) stateless_server({})(exchange);
  });
  Config config{.mcp = {{.name = "far", .url = server.url}, shell_server("say near")}};
  config.mcp[1].idempotent = {"read.file"};
  EXPECT_EQ(offered(config), "act read_file* ");
  up = true;
  EXPECT_EQ(offered(config), "far_act act read_file* ");
  up = false;
  EXPECT_EQ(offered(config), "far_act act read_file* ");

  Links links({}, store);
  Toolbox toolbox(config, {}, links, store);
  EXPECT_EQ(toolbox.call({"1", "far_act", "{}"}).outcome, Outcome::not_sent);
  EXPECT_EQ(toolbox.call({"2", "act", "{}"}).content, "near");
}

TEST_F(ToolboxTest, RefusesAMisspeltDeclaration) {
  Config config{.mcp = {shell_server(":")}};
  config.mcp[0].idempotent = {"akt"};
  expect_fault(Fault::invalid, "no such tool. It has: act, read.file", [&] { offered(config); });
}

}  // namespace
}  // namespace tercet::agent
