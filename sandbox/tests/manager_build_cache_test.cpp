#include <gtest/gtest.h>

#include "common/scratch_folder.h"
#include "manager/records.h"
#include "manager/step_budget.h"
#include "manager/uploads.h"

namespace tercet::sandbox {
namespace {

TEST(BuildCache, StepsPastTheBudgetGoAndSharedLayersCountOnce) {
  const std::string step(1, kCachedStepPrefix);
  const std::vector<std::pair<std::string, LayerSizes>> newest_first{
      {step + "second", {{"image", 1000}, {"a", 40}, {"b", 40}}},
      {step + "first", {{"image", 1000}, {"a", 40}}},
      {step + "large", {{"other image", 1000}}},
      {step + "fits", {{"c", 20}}},
      {step + "oldest", {{"d", 1}}},
      {"template", {{"image", 1000}, {"memory", 500}}}};
  std::vector<SourceRecord> sources;
  sources.reserve(newest_first.size());
  for (const auto& [id, layers] : newest_first) sources.push_back({.info = {.id = id}, .snapshot = id});
  std::size_t measured = 0;
  StepBudget budget(100, [&](const std::string& snapshot) {
    ++measured;
    return std::map(newest_first.begin(), newest_first.end()).at(snapshot);
  });
  EXPECT_EQ(budget.excess(sources), (std::vector{step + "large", step + "oldest"}));
  sources.pop_back();
  EXPECT_EQ(budget.excess(sources), (std::vector{step + "second", step + "first", step + "large"}));
  EXPECT_EQ(measured, newest_first.size());
}

TEST(BuildCache, TheOldestUploadsPastTheBudgetGo) {
  const ScratchFolder folder(testing::TempDir());
  const auto path = [&](int hours) { return folder.path / std::string(64, static_cast<char>('0' + hours)); };
  const auto remaining = [&](int hours, std::uint64_t bytes) {
    Uploads(folder.path, folder.path).remove_unused(std::chrono::hours(hours), bytes);
    std::string ages;
    for (int age = 0; age < 10; ++age) ages += exists(path(age)) ? std::to_string(age) : "";
    return ages;
  };
  for (const int hours : {0, 2, 4, 6}) {
    replace_file(path(hours), "ten bytes.");
    last_write_time(path(hours), last_write_time(path(hours)) - std::chrono::hours(hours));
  }
  EXPECT_EQ(remaining(5, 100), "024");
  EXPECT_EQ(remaining(5, 25), "02");
  EXPECT_EQ(remaining(5, 0), "0");
}

}  // namespace
}  // namespace tercet::sandbox
