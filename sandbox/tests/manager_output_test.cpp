#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "manager/output_log.h"

namespace tercet::sandbox {
namespace {

std::string text_of_excerpt(const OutputExcerpt& excerpt) {
  std::string text;
  for (const OutputEntry& entry : excerpt.entries) text += entry.bytes;
  return text;
}

TEST(OutputLogs, AReaderGetsEachByteOnceOrHearsOfTheGap) {
  OutputBudget budget{.bytes_each = 30'000};
  OutputLog log(budget);
  OutputLog::Recorder recorder(log, 1);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::optional<std::int64_t> last;
  int gaps = 0;
  for (int round = 0; round < 200; ++round) {
    std::string written;
    for (auto pieces = random() % 6; pieces > 0; --pieces) {
      const std::string piece(random() % 20'000, static_cast<char>(random()));
      recorder.add(OutputKind::out, piece);
      written += piece;
    }
    const OutputExcerpt excerpt = log.read(last);
    ASSERT_TRUE(written.ends_with(text_of_excerpt(excerpt)));
    ASSERT_EQ(excerpt.skipped, text_of_excerpt(excerpt) != written);
    gaps += excerpt.skipped ? 1 : 0;
    last = excerpt.last;
  }
  EXPECT_TRUE(gaps > 0 && gaps < 200);
  for (const std::int64_t foreign : {std::int64_t{1}, INT64_MAX})
    EXPECT_EQ(text_of_excerpt(log.read(foreign)), text_of_excerpt(log.read({})));
}

TEST(OutputLogs, AFloodPushesOutOnlyItsOwnOutput) {
  OutputBudget budget;
  OutputLog quiet(budget);
  OutputLog loud(budget);
  OutputLog::Recorder(quiet, 1).add(OutputKind::out, "kept");
  OutputLog::Recorder(loud, 1).add(OutputKind::out, std::string(2 * budget.bytes_in_all, 'y'));
  EXPECT_EQ(text_of_excerpt(quiet.read({})), "kept");
  EXPECT_LE(text_of_excerpt(loud.read({})).size(), budget.bytes_each);
}

TEST(OutputLogs, ThousandsShareOneBudgetAndGiveItBack) {
  OutputBudget budget;
  std::deque<OutputLog> logs;
  const std::string flood(budget.bytes_each, 'y');
  for (int count = 0; count < 2000; ++count)
    OutputLog::Recorder(logs.emplace_back(budget), 1).add(OutputKind::out, flood);
  std::size_t kept = 0;
  for (const OutputLog& log : logs) kept += text_of_excerpt(log.read({})).size();
  EXPECT_LE(kept, budget.bytes_in_all);
  EXPECT_TRUE(logs.front().read({}).entries.empty() && logs.front().read({}).skipped);
  EXPECT_GT(text_of_excerpt(logs.back().read({})).size(), budget.bytes_each / 2);
  logs.clear();
  EXPECT_EQ(budget.used, 0);
  EXPECT_TRUE(budget.by_age.empty());
}

TEST(OutputLogs, TwoClientsOfOneProcessAreRecordedOnce) {
  OutputLog log;
  OutputLog::Recorder second(log, 7);
  {
    OutputLog::Recorder first(log, 7);
    first.add(OutputKind::out, "a");
    second.add(OutputKind::out, "a");
  }
  second.add(OutputKind::out, "b");
  EXPECT_EQ(text_of_excerpt(log.read({})), "ab");
}

}  // namespace
}  // namespace tercet::sandbox
