#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "loop/history.h"
#include "loop/runtime.h"
#include "tercet/agent.h"

namespace tercet::agent {
namespace {

// Calls `write` three times, and answers with all the results.
ModelReply write_thrice(const ModelRequest& request) {
  std::string seen;
  for (const Message& message : request.messages) seen += message.role == Role::tool ? message.content : "";
  if (seen.size() >= 3) return {.content = seen};
  return {.calls = {{.name = "write", .arguments = R"({"n":)" + std::to_string(seen.size()) + "}"}}};
}

class AgentRun : public testing::Test {
 protected:
  Agent make(const ToolFunction& after = {}) const {
    Agent agent = Agent::from_toml("state = 'state'", folder_.path);
    agent.set_model(write_thrice);
    agent.add_tool({.name = "write"}, [this, after](const ToolCall& call) {
      const std::string digit = call.arguments.substr(5, 1);
      std::ofstream(folder_.path / "effects", std::ios::app) << digit;
      return after ? after(call) : ToolResult{Outcome::done, digit};
    });
    return agent;
  }

  std::string effects() const { return read_file(folder_.path / "effects"); }

  ScratchFolder folder_{testing::TempDir()};
};

TEST_F(AgentRun, AKillAfterAnyRecordRepeatsNothing) {
  // One life for each record of an unbroken run: started, configured, three of decided, calling and result, answered.
  for (int records = 1; records <= 12; ++records) {
    replace_file(folder_.path / "effects", "");
    const std::string id = "run" + std::to_string(records);
    const pid_t child = fork();
    if (child == 0) {
      int heard = 0;
      make().run("write", {.id = id, .on_event = [&](const RunEvent&) {
                             if (++heard == records) kill(getpid(), SIGKILL);
                           }});
      _exit(0);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status));
    RunReport report = make().resume(id);
    if (report.status == RunStatus::in_doubt) report = make().resume(id, {.settlement = Settlement{}});
    EXPECT_EQ(report.answer, "012") << records;
    EXPECT_EQ(effects(), "012") << records;
  }
}

TEST_F(AgentRun, AnExceptionFromAToolLeavesItsCallInDoubt) {
  const RunReport stopped =
      make([](const ToolCall&) -> ToolResult { throw std::runtime_error("bus error"); }).run("go");
  EXPECT_EQ(stopped.status, RunStatus::in_doubt);
  EXPECT_EQ(stopped.call_in_doubt.value_or(ToolCall{}).arguments, R"({"n":0})");
  EXPECT_EQ(make().resume(stopped.run).status, RunStatus::in_doubt);
  EXPECT_EQ(make().resume(stopped.run, {.settlement = Settlement{Settlement::Verdict::done, "x"}}).answer, "x12");
  EXPECT_EQ(effects(), "012");
}

TEST_F(AgentRun, ACallThatWasNotSentIsNotInDoubt) {
  const RunReport stopped = make([](const ToolCall&) { return ToolResult{Outcome::not_sent, "no bus"}; }).run("go");
  EXPECT_EQ(stopped.status, RunStatus::waiting);
  EXPECT_EQ(make().resume(stopped.run).answer, "012");
}

TEST_F(AgentRun, ARefusedRetryDoesNotClearAnEarlierDoubt) {
  std::vector<Outcome> outcomes{Outcome::not_sent, Outcome::in_doubt};
  Agent hopeful = Agent::from_toml("state = 'state'", folder_.path);
  hopeful.set_model(write_thrice);
  hopeful.add_tool({.name = "write", .idempotent = true}, [&outcomes](const ToolCall&) {
    const ToolResult result{outcomes.back(), "lost"};
    outcomes.pop_back();
    return result;
  });
  const RunReport stopped = hopeful.run("go");
  EXPECT_EQ(stopped.status, RunStatus::waiting);
  EXPECT_EQ(make().resume(stopped.run).status, RunStatus::in_doubt);
}

TEST_F(AgentRun, ThreadsShareAnAgentAndForksShareAPast) {
  Agent agent = make();
  std::vector<RunReport> reports(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(reports.size());
    for (RunReport& report : reports) threads.emplace_back([&] { report = agent.run("go"); });
  }
  for (const RunReport& report : reports) EXPECT_EQ(report.answer, "012");
  replace_file(folder_.path / "effects", "");
  EXPECT_EQ(agent.resume(agent.fork(reports[0].run, 2)).answer, "012");
  EXPECT_EQ(effects(), "2");
}

TEST_F(AgentRun, AToolStepIsTwoCommits) {
  const LocalTool tool{{"write", "", "{}"}, [](const ToolCall&) { return ToolResult{Outcome::done, "x"}; }};
  Runtime runtime(parse_config("state = 'state'", folder_.path, "test"), {.tools = {tool}, .model = write_thrice});
  const std::int64_t before = runtime.store().durable_commits();
  runtime.run("go");
  EXPECT_EQ(runtime.store().durable_commits() - before, 1 + 3 * 2 + 1);
}

// Every kind of record as the first release wrote it. Add to it, and change none.
TEST_F(AgentRun, ALogOfVersion1Resumes) {
  const std::vector<Entry> entries{
      {0, "started", R"({"agent":"main","recalled":["a note"],"snapshot":"","task":"go","version":1})"},
      {0, "configured", R"({"folder":"/site","state":"/site/state","toml":"[budget]\nsteps = 9"})"},
      {1, "planned", R"({"items":["look"],"tokens":5})"},
      {2, "progressed", R"({"content":"looked","ms":3})"},
      {3, "answered", R"({"answer":"early","by":"model","reason":""})"},
      {3, "forked", R"({"message":"go on","origin":"other"})"},
      {4, "rejected", R"({"calls":[],"content":"","problem":"empty"})"},
      {4, "decided", R"({"by":"model","calls":[{"arguments":"{}","id":"c","name":"write"}],"content":""})"},
      {4, "calling", R"({"id":"c","tool":"write"})"},
      {4, "unsent", R"({"cause":"down","id":"c"})"},
      {4, "stopped", R"({"reason":"down","status":"waiting"})"},
      {4, "resumed", R"({"from":"waiting"})"},
      {4, "calling", R"({"id":"c","tool":"write"})"},
      {4, "result", R"({"content":"a","failed":false,"fallback":"","id":"c","settled":false,"snapshot":"s1"})"}};
  Store store(folder_.path / "state");
  store.create_run({.id = "old", .status = "running"}, {entries});
  const RunState state = replay(store, "old");
  EXPECT_EQ(state.step, 4);
  EXPECT_EQ(state.snapshot, "s1");
  EXPECT_EQ(state.spent.tokens, 5);
  EXPECT_EQ(stored_config(store, "old").agents[0].budget.steps, 9);
  EXPECT_EQ(make().resume("old").answer, "a12");

  store.create_run({.id = "new"}, {{{0, "started", R"({"version":2})"}}});
  expect_fault(Fault::corrupt, "version 2", [this] { make().resume("new"); });
  store.create_run({.id = "odd"}, {{{0, "dreamt", "{}"}}});
  expect_fault(Fault::corrupt, "newer release", [this] { make().resume("odd"); });
}

}  // namespace
}  // namespace tercet::agent
