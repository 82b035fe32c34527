#pragma once

#include <algorithm>
#include <climits>

#include "plan/balance.h"

// Copies that ranks hold already cost nothing, so they carry all that they can before any new one is made. That is a
// maximum flow from the ranks over their targets to those under them. A path may pass through other ranks: one that
// holds a copy takes more of it, and hands on as much of another expert.

namespace tercet::ep {

template <class Team>
class HeldCopies {
 public:
  /// `holdings` has an entry for each held copy, and one for the home of each expert that is held. `scratch` has room
  /// for two ints, two for each rank, and one for each expert.
  TERCET_PORTABLE HeldCopies(const Geometry& geometry, Move* holdings, int count, int* surplus, int* scratch)
      : ranks_(geometry.ranks),
        holdings_(holdings),
        count_(count),
        surplus_(surplus),
        deepest_(scratch),
        has_moved_(scratch + 1),
        sinks_(scratch + 2),
        rank_marks_(sinks_ + ranks_),
        expert_marks_(rank_marks_ + ranks_) {}

  /// A rank that is still over its target afterwards has taken nothing.
  TERCET_PORTABLE void carry() const {
    for (bool has_moved = true; has_moved; has_moved = *has_moved_ != 0) {
      search();
      Team::each_in_a_group(1, [&](int /*only*/) {
        const auto is_sink = [&](int rank) { return surplus_[rank] < 0 && rank_marks_[rank] != kUnreached; };
        const int sinks = list_where<Team>(ranks_, is_sink, [&](int rank, int at) { sinks_[at] = rank; });
        update<Team>([&] {
          *has_moved_ = sinks;
          for (int i = 0; i < sinks; ++i) fill(sinks_[i]);
        });
      });
    }
  }

 private:
  // A mark is a distance from the ranks over their targets, times kStep, plus the lowest holding that leads there.
  static constexpr int kStep = 1 << 16;
  static constexpr int kUnreached = INT_MAX;
  static_assert(2 * (kMaxExperts + kMaxRanks) <= kStep, "a mark has room for any holding");

  /// By breadth, with a holding on each of the team's lanes.
  TERCET_PORTABLE void search() const {
    Team::each(std::max(ranks_, count_), [&](int i) {
      if (i == 0) *deepest_ = 0;
      if (i < ranks_) rank_marks_[i] = surplus_[i] > 0 ? 0 : kUnreached;
      if (i < count_) expert_marks_[holdings_[i].expert] = kUnreached;
    });
    for (int level = 0; level == *deepest_; ++level) {
      Team::each(count_, [&](int i) {
        const Move from = holdings_[i];
        if (from.pairs > 0 && rank_marks_[from.rank] / kStep == level) {
          Team::lower(expert_marks_[from.expert], level * kStep + i);
        }
      });
      Team::each(count_, [&](int i) {
        const Move to = holdings_[i];
        if (expert_marks_[to.expert] / kStep != level) return;
        if (Team::lower(rank_marks_[to.rank], (level + 1) * kStep + i) == kUnreached) *deepest_ = level + 1;
      });
    }
  }

  /// Along the path that the search found, which an earlier rank may have used up.
  TERCET_PORTABLE void fill(int sink) const {
    int pairs = -surplus_[sink];
    const int source = walk_back(sink, [&](Move& from, Move& /*to*/) { pairs = std::min(pairs, from.pairs); });
    pairs = std::min(pairs, surplus_[source]);
    if (pairs == 0) return;
    walk_back(sink, [&](Move& from, Move& to) {
      from.pairs -= pairs;
      to.pairs += pairs;
    });
    surplus_[source] -= pairs;
    surplus_[sink] += pairs;
  }

  /// Visits each hand-over on the path to `rank`, last first, and returns the rank where the path starts.
  template <class Visit>
  TERCET_PORTABLE int walk_back(int rank, Visit visit) const {
    for (int mark = rank_marks_[rank]; mark != 0; mark = rank_marks_[rank]) {
      Move& to = holdings_[mark & (kStep - 1)];
      Move& from = holdings_[expert_marks_[to.expert] & (kStep - 1)];
      rank = from.rank;
      visit(from, to);
    }
    return rank;
  }

  int ranks_;
  Move* holdings_;
  int count_;
  int* surplus_;
  int* deepest_;
  int* has_moved_;
  int* sinks_;
  int* rank_marks_;
  int* expert_marks_;
};

}  // namespace tercet::ep
