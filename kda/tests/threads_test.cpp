#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <limits>

#include "tests/call.h"
#include "tests/every_target.h"

namespace tercet::kda::tests {
namespace {

/// Enough work for several threads.
Case busy_case() {
  return {.tokens = 300, .key_heads = 2, .value_heads = 4, .cu_seqlens = {0, 20, 20, 300}, .intermediate_states = 3};
}

TEST(Threads, TheirNumberChangesNoBit) {
  const Case one_head{.tokens = 100, .key_size = 64, .value_size = 112, .intermediate_states = 2};
  on_every_target([&] {
    for (const Case& spec : {busy_case(), one_head}) {
      const std::vector<Values> expected = Call(spec).all_results(1);
      for (const int threads : {2, 5, std::numeric_limits<int>::max()}) {
        EXPECT_TRUE(Call(spec).all_results(threads) == expected) << threads << " threads";
      }
    }
  });
}

TEST(Threads, SeveralMayCallAtOnce) {
  const auto run = [] { return Call(busy_case()).all_results(3); };
  const std::vector<Values> expected = run();
  std::array<std::future<std::vector<Values>>, 4> callers;
  std::ranges::generate(callers, [&run] { return std::async(std::launch::async, run); });
  for (auto& caller : callers) {
    EXPECT_TRUE(caller.get() == expected);
  }
}

TEST(Threads, WorkAfterAFork) {
  const std::vector<Values> expected = Call(busy_case()).all_results(3);
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(60);
    _exit(Call(busy_case()).all_results(3) == expected ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tercet::kda::tests
