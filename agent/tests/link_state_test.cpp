#include "link/link_state.h"

#include <gtest/gtest.h>

#include <set>

#include "common/scratch_folder.h"
#include "link/links.h"
#include "memory/store.h"

namespace tercet::agent {
namespace {

// Plays outcomes (+ or -) that come `gap` apart, and gives the state after each: online is '.'.
std::string states_after(std::string_view outcomes, Milliseconds gap) {
  LinkMonitor monitor({}, 1);
  Deadline now{};
  std::string states;
  for (const char outcome : outcomes) {
    now += gap;
    outcome == '+' ? monitor.succeeded(now) : monitor.failed(now);
    states += monitor.state() == LinkState::online ? '.' : to_string(monitor.state())[0];
  }
  return states;
}

TEST(LinkMonitor, DebouncesEachChange) {
  EXPECT_EQ(states_after("+-++", Milliseconds(1000)), "....");
  EXPECT_EQ(states_after("---++", Milliseconds(1000)), ".dot.");
  EXPECT_EQ(states_after("---+-+++", Milliseconds(500)), ".dotott.");
  EXPECT_EQ(states_after("-+-+-+-+", Milliseconds(1000)), "..dddddd");
  EXPECT_EQ(states_after("--------++++", Milliseconds(10)), ".ddddddddddd");  // a burst is one event
}

TEST(LinkMonitor, KeepsToItsEdgesAndItsBackoff) {
  using enum LinkState;
  const std::set<std::pair<LinkState, LinkState>> edges{{online, degraded},       {degraded, online},
                                                        {degraded, offline},      {offline, transitioning},
                                                        {transitioning, offline}, {transitioning, online}};
  std::set<std::pair<LinkState, LinkState>> taken;
  const LinkConfig config;
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    LinkMonitor monitor(config, seed);
    Deadline now{};
    for (int attempt = 0; attempt < 300; ++attempt) {
      now += Milliseconds(random() % 900);
      const LinkState before = monitor.state();
      const bool success = random() % 50 < seed;
      const auto change = success ? monitor.succeeded(now) : monitor.failed(now);
      ASSERT_EQ(change.has_value(), monitor.state() != before);
      if (change) taken.emplace(before, *change);
      ASSERT_GE(monitor.next_attempt(), success ? now : now + config.first_backoff / 2);
      ASSERT_LE(monitor.next_attempt(), success ? now : now + config.longest_backoff);
    }
  }
  EXPECT_EQ(taken, edges);
}

TEST(LinkMonitor, DoublesItsBackoffWithJitter) {
  std::set<Deadline> returns;
  for (unsigned seed = 0; seed < 100; ++seed) {
    LinkMonitor monitor({}, seed);
    for (const int ceiling : {250, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000}) {
      monitor.failed({});
      ASSERT_GE(monitor.next_attempt(), Deadline(Milliseconds(ceiling / 2)));
      ASSERT_LE(monitor.next_attempt(), Deadline(Milliseconds(ceiling)));
    }
    returns.insert(monitor.next_attempt());
  }
  EXPECT_GT(returns.size(), 90);
}

TEST(Links, TellAnotherProcessWhatTheyFound) {
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  Store store(folder.path);
  const LinkConfig config{.debounce = {}, .first_backoff = Milliseconds(20'000)};
  std::string changes;
  Links links(config, store, [&](const LinkReport& report) { changes.append(to_string(report.state)) += ' '; });
  const auto commits = store.durable_commits();
  for (int attempt = 0; attempt < 5; ++attempt) links.failed("model", "no route");
  EXPECT_EQ(changes, "degraded offline ");
  EXPECT_FALSE(links.wait_until_due("model", Clock::now() + std::chrono::seconds(1)));
  EXPECT_TRUE(links.due("other"));
  EXPECT_EQ(store.durable_commits(), commits);

  Links later(config, store);
  later.failed("model", "no route");
  ASSERT_EQ(stored_links(store).size(), 1);
  EXPECT_EQ(stored_links(store)[0].state, LinkState::offline);
  EXPECT_EQ(stored_links(store)[0].cause, "no route");
}

}  // namespace
}  // namespace tercet::agent
