#include <gtest/gtest.h>

#include <atomic>

#include "cpu/threads.h"

// This program has an OpenMP runtime, as one that has imported PyTorch does. The tests of threads_test.cpp run in it
// too.

// From omp.h, which clang-tidy does not ship.
extern "C" int omp_get_level();

namespace tercet::kda::tests {
namespace {

TEST(OpenMp, TheHostsThreadsDoTheWork) {
  std::atomic<int> inside = 0;
  cpu::parallel_for({.workers = 2, .threads = 2}, 10,
                    [&](int /*worker*/, cpu::Index /*item*/) { inside += omp_get_level(); });
  EXPECT_EQ(inside, 10);
}

}  // namespace
}  // namespace tercet::kda::tests
