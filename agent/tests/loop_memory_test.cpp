#include <gtest/gtest.h>

#include <random>

#include "common/tests/expect_fault.h"
#include "loop/tokens.h"
#include "loop/working_memory.h"
#include "memory/decoding.h"

namespace tercet::agent {
namespace {

void add_step(WorkingMemory& memory, int step, const std::vector<std::string>& results, const std::string& arguments) {
  Message decision{.role = Role::assistant};
  for (std::size_t index = 0; index < results.size(); ++index) {
    decision.calls.push_back({std::to_string(step) + "." + std::to_string(index), "tool", arguments});
  }
  memory.begin_turn(decision);
  for (std::size_t index = 0; index < results.size(); ++index) {
    memory.add({.role = Role::tool, .content = results[index], .call_id = decision.calls[index].id}, step + 1);
  }
}

void expect_whole(const std::vector<Message>& messages) {
  std::vector<std::string> calls;
  std::vector<std::string> answers;
  for (const Message& message : messages) {
    for (const ToolCall& call : message.calls) calls.push_back(call.id);
    if (message.role == Role::tool) answers.push_back(message.call_id);
    EXPECT_EQ(valid_utf8(message.content), message.content);
  }
  EXPECT_EQ(calls, answers);
}

TEST(WorkingMemory, NeverPassesItsBudgetNorSplitsATurnOrACharacter) {
  std::mt19937 random(3);  // NOLINT(*-random-generator-seed,*-msc*): a failure must repeat
  const auto text = [&random](std::size_t most) {
    const std::vector<std::string> words{"word ", "1234", "温度", "🙂", "\n", "{}"};
    std::string made;
    for (auto count = random() % most; count > 0; --count) made += words[random() % words.size()];
    return made;
  };
  for (int trial = 0; trial < 20; ++trial) {
    const auto capacity = static_cast<std::int64_t>(300 + random() % 3000);
    WorkingMemory memory(capacity);
    for (int step = 0; step < 40; ++step) {
      std::vector<std::string> results(random() % 10 == 0 ? 30 : 1 + random() % 2);
      for (std::string& result : results) result = text(random() % 8 == 0 ? 2000 : 20);
      add_step(memory, step, results, text(random() % 10 == 0 ? 1000 : 5));
      const Frame frame{"Be brief.", "the task", text(200), {{.content = text(200)}}, random() % 2 == 0};
      const auto budget = capacity - static_cast<std::int64_t>(random() % (capacity / 2));
      const Prompt prompt = memory.render(frame, budget);
      const ModelRequest request{prompt.messages};
      ASSERT_EQ(estimate_tokens(request), prompt.tokens);
      ASSERT_LE(estimate_tokens(request), budget) << trial << " " << step;
      ASSERT_TRUE(request.messages[1].content.starts_with("the task"));
      expect_whole(request.messages);
    }
  }
}

TEST(WorkingMemory, KeepsTheNewestAndMovesItsStartRarely) {
  WorkingMemory memory(2000);
  std::string start;
  int moves = 0;
  for (int step = 0; step < 400; ++step) {
    add_step(memory, step, {"result " + std::to_string(step)}, "{}");
    const std::vector<Message> messages = memory.render({.task = "task", .standing = "the plan"}, 2000).messages;
    ASSERT_EQ(messages.back().content, "result " + std::to_string(step));
    moves += std::exchange(start, messages[0].content) != messages[0].content ? 1 : 0;
  }
  EXPECT_LT(moves, 400 / 6);
  EXPECT_NE(start.find("the plan"), std::string::npos);
  EXPECT_NE(start.find("tool {} gave result 3"), std::string::npos);
  EXPECT_LT(memory.evidence().size(), 100);
}

TEST(WorkingMemory, ATaskThatCannotFitIsRefused) {
  expect_fault(Fault::invalid, "raise context_tokens",
               [] { WorkingMemory(500).render({.task = std::string(2000, 'a')}, 500); });
}

}  // namespace
}  // namespace tercet::agent
