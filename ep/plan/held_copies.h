#pragma once

#include <algorithm>

#include "plan/balance.h"

// Copies that ranks hold already cost nothing, so they carry all that they can before any new one is made. That is a
// maximum flow from the ranks over their targets to those under them. A path may pass through other ranks: one that
// holds a copy takes more of it, and hands on as much of another expert.

namespace tercet::ep {

template <class Team>
class HeldCopies {
 public:
  /// `holdings` has an entry for each held copy, and one for the home of each expert that is held. `levels` has room
  /// for the ranks and the experts.
  TERCET_PORTABLE HeldCopies(const Geometry& geometry, Move* holdings, int count, int* surplus, int* levels)
      : ranks_(geometry.ranks),
        holdings_(holdings),
        count_(count),
        surplus_(surplus),
        rank_levels_(levels),
        expert_levels_(levels + geometry.ranks) {}

  /// A rank that is still over its target afterwards has taken nothing.
  TERCET_PORTABLE void carry() const {
    for (Choice sink = nearest_room(); sink.exists(); sink = nearest_room()) {
      int pairs = sink.key;
      const int source = walk_back(sink.index, [&](Move& from, Move& /*to*/) { pairs = std::min(pairs, from.pairs); });
      pairs = std::min(pairs, surplus_[source]);
      walk_back(sink.index, [&](Move& from, Move& to) {
        update<Team>([&] {
          from.pairs -= pairs;
          to.pairs += pairs;
        });
      });
      update<Team>([&] {
        surplus_[source] -= pairs;
        surplus_[sink.index] += pairs;
      });
    }
  }

 private:
  static constexpr int kUnreached = -1;

  /// A search by breadth. Lanes that write the same place write the same value, so their order does not matter.
  TERCET_PORTABLE Choice nearest_room() const {
    each_lane<Team>(ranks_, [&](int rank) { rank_levels_[rank] = surplus_[rank] > 0 ? 0 : kUnreached; });
    each_lane<Team>(count_, [&](int i) { expert_levels_[holdings_[i].expert] = kUnreached; });
    for (int level = 0;; ++level) {
      each_lane<Team>(count_, [&](int i) {
        const Move& from = holdings_[i];
        if (from.pairs > 0 && rank_levels_[from.rank] == level) reach(expert_levels_[from.expert], level);
      });
      each_lane<Team>(count_, [&](int i) {
        if (expert_levels_[holdings_[i].expert] == level) reach(rank_levels_[holdings_[i].rank], level + 1);
      });
      const Choice emptiest = choose<Team>(
          0, ranks_, [&](int rank) { return rank_levels_[rank] == level + 1 ? -surplus_[rank] : kIneligible; });
      if (!emptiest.exists() || emptiest.key > 0) return emptiest;
    }
  }

  /// Visits each hand-over on a path to `rank`, last first, and returns the rank where the path starts.
  template <class Visit>
  TERCET_PORTABLE int walk_back(int rank, Visit visit) const {
    for (int level = rank_levels_[rank] - 1; level >= 0; --level) {
      Move& to = first([&](const Move& m) { return m.rank == rank && expert_levels_[m.expert] == level; });
      Move& from =
          first([&](const Move& m) { return m.expert == to.expert && m.pairs > 0 && rank_levels_[m.rank] == level; });
      visit(from, to);
      rank = from.rank;
    }
    return rank;
  }

  template <class Test>
  TERCET_PORTABLE Move& first(Test test) const {
    return holdings_[choose<Team>(0, count_, [&](int i) { return test(holdings_[i]) ? 1 : 0; }).index];
  }

  TERCET_PORTABLE static void reach(int& entry, int level) {
    if (entry == kUnreached) entry = level;
  }

  int ranks_;
  Move* holdings_;
  int count_;
  int* surplus_;
  int* rank_levels_;
  int* expert_levels_;
};

}  // namespace tercet::ep
