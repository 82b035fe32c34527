#pragma once

#include <algorithm>
#include <climits>
#include <utility>

#include "plan/geometry.h"

// The planner runs on a team: one thread on the CPU, or a block on the GPU (cuda/block_team.cuh). A team is made of
// groups of kLanes lanes, and a group's lanes run in step.

namespace tercet::ep {

struct OneThread {
  static constexpr int kLanes = 1;

  /// Calls `body` for each index on one lane, or on all lanes of one group. Both end by synchronising the team.
  template <class Body>
  static void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }
  template <class Body>
  static void each_in_a_group(int count, Body body) {
    each(count, body);
  }

  static int lane() { return 0; }
  static int max(int value) { return value; }
  static int min(int value) { return value; }
  static int sum(int value) { return value; }
  static int sum_of_earlier_lanes(int /*value*/) { return 0; }
  static int count_of_earlier_lanes(bool /*counts*/) { return 0; }
  static void sync_lanes() {}
  // Others may change the same place at the same time.
  /// Returns what was there.
  static int lower(int& least, int value) { return std::exchange(least, std::min(least, value)); }
  static void add(int& sum, int term) { sum += term; }
};

inline constexpr int kIneligible = INT_MIN;

struct Choice {
  int index;
  int key;
  TERCET_PORTABLE bool exists() const { return key != kIneligible; }
};

/// The index with the largest key, and the lowest of several.
template <class Team, class Key>
TERCET_PORTABLE Choice choose(int first, int count, Key key_of) {
  Choice best{INT_MAX, kIneligible};
  for (int i = first + Team::lane(); i < first + count; i += Team::kLanes) {
    const int key = key_of(i);
    if (key > best.key) best = {i, key};
  }
  const int key = Team::max(best.key);
  return {Team::min(best.key == key ? best.index : INT_MAX), key};
}

template <class Team, class Term>
TERCET_PORTABLE int add_up(int first, int count, Term term) {
  int sum = 0;
  TERCET_UNROLL_LOADS
  for (int i = first + Team::lane(); i < first + count; i += Team::kLanes) sum += term(i);
  return Team::sum(sum);
}

/// Shares the indices among one group's lanes.
template <class Team, class Body>
TERCET_PORTABLE void each_lane(int count, Body body) {
  Team::sync_lanes();
  for (int i = Team::lane(); i < count; i += Team::kLanes) body(i);
  Team::sync_lanes();
}

/// Calls `place(index, position)` for the indices that pass the test, numbered in order, and returns their number.
template <class Team, class Test, class Place>
TERCET_PORTABLE int list_where(int count, Test test, Place place) {
  int listed = 0;
  Team::sync_lanes();
  for (int batch = 0; batch < count; batch += Team::kLanes) {
    const int i = batch + Team::lane();
    const bool passes = i < count && test(i);
    const int position = listed + Team::count_of_earlier_lanes(passes);
    if (passes) place(i, position);
    listed += Team::sum(passes ? 1 : 0);
  }
  Team::sync_lanes();
  return listed;
}

/// Lets one lane change what all of them have been reading.
template <class Team, class Change>
TERCET_PORTABLE void update(Change change) {
  Team::sync_lanes();
  if (Team::lane() == 0) change();
  Team::sync_lanes();
}

}  // namespace tercet::ep
