#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>

#include "plan/balance.h"
#include "plan/held_copies.h"

// Balancing for ranks that are not all alike, cheapest copies first: those that are held already, then as few between
// nodes as level the nodes, then those within each node. One group of lanes levels the nodes,
// and then there is a group for each node and rule.

namespace tercet::ep {

inline constexpr int kMaxShare = 1 << 20;

struct Cluster {
  int nodes;
  const int* node_starts;  ///< [nodes + 1]: a node is a run of ranks
  const int* shares;       ///< [ranks], from 1 to kMaxShare: each rank's pairs are in this proportion
  int held_slots;          ///< at most homed
  const int* held;         ///< [ranks, held_slots]: the distinct foreign experts that each rank has a copy of, or -1
};

/// What ClusterBalance works in. Arrays of experts go on to the end of the last rank's, with zeros.
struct ClusterScratch {
  int ranks;
  int slots;
  int* hot;
  int* cold;  ///< only for moves that inner loops never read

  TERCET_PORTABLE static int hot_ints(const Geometry& g) {
    return 4 + (7 + 4 * kRules) * g.ranks + (12 + kRules) * g.ranks * g.homed();
  }
  TERCET_PORTABLE static int move_ints(const Geometry& g) { return 3 * kRules * g.ranks * g.homed(); }

  TERCET_PORTABLE ClusterScratch(const Geometry& g, int* hot_memory, int* cold_memory)
      : ranks(g.ranks), slots(g.ranks * g.homed()), hot(hot_memory), cold(cold_memory) {}

  TERCET_PORTABLE int* targets() const { return hot; }
  TERCET_PORTABLE int* home_loads() const { return targets() + ranks; }
  TERCET_PORTABLE int* surplus() const { return home_loads() + ranks; }
  TERCET_PORTABLE int* node_surplus() const { return surplus() + ranks; }
  TERCET_PORTABLE int* slots_used() const { return node_surplus() + ranks; }
  TERCET_PORTABLE int* totals() const { return slots_used() + ranks; }
  TERCET_PORTABLE int* left() const { return totals() + slots; }  ///< each expert's pairs at home
  TERCET_PORTABLE int* for_search() const { return left() + slots; }
  TERCET_PORTABLE Move* holdings() const { return reinterpret_cast<Move*>(for_search() + 2 + ranks + ranks + slots); }
  TERCET_PORTABLE Move* moves() const { return holdings() + slots + slots; }  ///< each takes a slot
  /// Of moves, or -1 if the nodes could not be levelled.
  TERCET_PORTABLE int* recorded() const { return reinterpret_cast<int*>(moves() + slots); }

  TERCET_PORTABLE int* holding_count() const { return recorded() + 1; }

  // Each rule has its own of these, and each node a part.
  TERCET_PORTABLE int* trial_left(int rule) const {
    return holding_count() + 1 + std::int64_t{rule} * (slots + 4 * ranks);
  }
  TERCET_PORTABLE int* trial_surplus(int rule) const { return trial_left(rule) + slots; }
  TERCET_PORTABLE int* trial_slots_used(int rule) const { return trial_surplus(rule) + ranks; }
  TERCET_PORTABLE Score* scores(int rule) const { return reinterpret_cast<Score*>(trial_slots_used(rule) + ranks); }
  TERCET_PORTABLE Move* trial_moves(int rule) const {
    return reinterpret_cast<Move*>(cold) + std::int64_t{rule} * slots;
  }
};

template <class Team>
class ClusterBalance {
 public:
  TERCET_PORTABLE ClusterBalance(const Geometry& geometry, Counts counts, Cluster cluster, ClusterScratch scratch)
      : g_(geometry), counts_(counts), cluster_(cluster), scratch_(scratch) {}

  /// Writes `load`, [ranks, experts], unless every attempt runs out of slots. Only balance() is sure to find a plan.
  TERCET_PORTABLE bool solve(int* load) {
    Team::each(scratch_.slots, [&](int e) { totals_[e] = e < g_.experts ? open_column(g_, counts_, e, load) : 0; });
    set_targets();
    for (int uses_held = cluster_.held_slots > 0 ? 1 : 0; uses_held >= 0; --uses_held) {
      for (int way = 0; way < kWays; ++way) {
        if (attempt(uses_held == 1, static_cast<Way>(way))) {
          write(load);
          return true;
        }
      }
    }
    return false;
  }

 private:
  /// From the fewest crossings to the fewest slots on the rank that needs most.
  enum class Way : std::uint8_t { node_by_node, rank_by_rank, as_one_node, as_a_node_each };
  static constexpr int kWays = 4;

  /// With a tolerance they are upper limits. Without, they add up to the pairs, and the fullest ranks round up.
  TERCET_PORTABLE void set_targets() const {
    int* home_loads = scratch_.home_loads();
    int* targets = scratch_.targets();
    Team::each_in_a_group(g_.ranks, [&](int rank) {
      const int sum = add_up<Team>(rank * homed_, homed_, [&](int expert) { return totals_[expert]; });
      update<Team>([&] { home_loads[rank] = sum; });
    });
    const std::int64_t pairs = add_up<Team>(0, g_.ranks, [&](int rank) { return home_loads[rank]; });
    const std::int64_t whole = add_up<Team>(0, g_.ranks, [&](int rank) { return cluster_.shares[rank]; });
    int* least = slots_used_;
    Team::each(g_.ranks, [&](int rank) {
      const std::int64_t due = pairs * cluster_.shares[rank];
      least[rank] = static_cast<int>(due / whole);
      surplus_[rank] = least[rank] * whole != due ? home_loads[rank] - least[rank] : kIneligible;
    });
    const std::int64_t odd = pairs - add_up<Team>(0, g_.ranks, [&](int rank) { return least[rank]; });
    Team::each(g_.ranks, [&](int rank) {
      const int own = surplus_[rank];
      int fuller = 0;
      for (int other = 0; other < g_.ranks; ++other) {
        fuller += surplus_[other] > own || (surplus_[other] == own && other < rank) ? 1 : 0;
      }
      const std::int64_t exact = least[rank] + (fuller < odd ? 1 : 0);
      const std::int64_t tolerated = least[rank] * (kMillion + g_.tolerance) / kMillion;
      // The cap keeps the sum of any ranks' room within an int.
      const int spare = static_cast<int>(INT_MAX - pairs) / g_.ranks;
      targets[rank] = static_cast<int>(std::max(exact, std::min(tolerated, exact + spare)));
    });
  }

  TERCET_PORTABLE bool attempt(bool uses_held, Way way) {
    way_ = way;
    Team::each(scratch_.slots, [&](int i) {
      left_[i] = totals_[i];
      if (i >= g_.ranks) return;
      surplus_[i] = scratch_.home_loads()[i] - scratch_.targets()[i];
      slots_used_[i] = 0;
    });
    if (uses_held) {
      list_holdings();
      HeldCopies<Team>(g_, scratch_.holdings(), *scratch_.holding_count(), surplus_, scratch_.for_search()).carry();
    }
    Team::each_in_a_group(1, [&](int /*only*/) {
      copies_ = uses_held ? record_holdings() : 0;
      const bool is_level = level_nodes();
      update<Team>([&] { *scratch_.recorded() = is_level ? copies_ : -1; });
    });
    if (*scratch_.recorded() < 0) return false;
    Team::each_in_a_group(nodes() * kRules, [&](int task) { try_rule(task / kRules, task % kRules); });
    const auto is_stuck = [&](int node) { return scratch_.scores(best_rule(node))[node].copies == INT_MAX ? 1 : 0; };
    return add_up<Team>(0, nodes(), is_stuck) == 0;
  }

  TERCET_PORTABLE int nodes() const {
    if (way_ == Way::as_one_node) return 1;
    return way_ == Way::as_a_node_each ? g_.ranks : cluster_.nodes;
  }
  TERCET_PORTABLE int first_rank(int node) const {
    if (way_ == Way::as_one_node) return node * g_.ranks;
    return way_ == Way::as_a_node_each ? node : cluster_.node_starts[node];
  }
  TERCET_PORTABLE int ranks_in(int node) const { return first_rank(node + 1) - first_rank(node); }

  TERCET_PORTABLE void record(Move move) {
    update<Team>([&] {
      scratch_.moves()[copies_] = move;
      left_[move.expert] -= move.pairs;
      ++slots_used_[move.rank];
    });
    ++copies_;
  }

  /// Each held copy, followed by its expert's home if it is that expert's first.
  TERCET_PORTABLE void list_holdings() const {
    const int entries = g_.ranks * cluster_.held_slots;
    int* held = scratch_.trial_left(0);
    int* first_entries = scratch_.trial_left(1);
    Team::each(scratch_.slots, [&](int i) {
      held[i] = i < entries ? cluster_.held[i] : -1;
      first_entries[i] = INT_MAX;
    });
    Team::each(entries, [&](int i) {
      if (held[i] >= 0) Team::lower(first_entries[held[i]], i);
    });
    Team::each_in_a_group(1, [&](int /*only*/) {
      const auto exists = [&](int i) {
        return held[i / 2] >= 0 && (i % 2 == 0 || first_entries[held[i / 2]] == i / 2);
      };
      const int count = list_where<Team>(2 * entries, exists, [&](int i, int at) {
        const int expert = held[i / 2];
        scratch_.holdings()[at] =
            i % 2 == 0 ? Move{expert, i / 2 / cluster_.held_slots, 0} : Move{expert, expert / homed_, totals_[expert]};
      });
      update<Team>([&] { *scratch_.holding_count() = count; });
    });
  }

  TERCET_PORTABLE int record_holdings() const {
    const Move* holdings = scratch_.holdings();
    const auto is_used_copy = [&](int i) {
      return holdings[i].pairs > 0 && holdings[i].rank != holdings[i].expert / homed_;
    };
    return list_where<Team>(*scratch_.holding_count(), is_used_copy, [&](int i, int at) {
      scratch_.moves()[at] = holdings[i];
      Team::add(left_[holdings[i].expert], -holdings[i].pairs);
      Team::add(slots_used_[holdings[i].rank], 1);
    });
  }

  TERCET_PORTABLE bool level_nodes() {
    each_lane<Team>(nodes(), [&](int node) {
      node_surplus_[node] = 0;
      for (int rank = first_rank(node); rank < first_rank(node + 1); ++rank) node_surplus_[node] += surplus_[rank];
    });
    for (;;) {
      const Choice giver = choose<Team>(0, nodes(), [&](int node) { return node_surplus_[node]; });
      if (giver.key <= 0) return true;
      const Choice receiver = choose<Team>(0, nodes(), [&](int node) { return -node_surplus_[node]; });
      if (!hand_over(giver.index, receiver.index, quota(giver.key, receiver))) return false;
    }
  }

  /// A node that gives more than its surplus is filled up later. That takes more copies, but larger ones.
  TERCET_PORTABLE int quota(int surplus, Choice receiver) const {
    const int room = receiver.key;
    if (way_ != Way::node_by_node) return std::min(room, std::max(emptiest_in(receiver.index).key, 1));
    return g_.tolerance > 0 && room > surplus ? surplus + (room - surplus) / 2 : std::min(surplus, room);
  }

  TERCET_PORTABLE Choice emptiest_in(int node) const {
    return choose<Team>(first_rank(node), ranks_in(node), [&](int rank) {
      return surplus_[rank] < 0 && slots_used_[rank] < homed_ ? -surplus_[rank] : kIneligible;
    });
  }

  /// An expert crosses to a node once however many of its ranks copy it, so one is used for as long as it lasts.
  TERCET_PORTABLE bool hand_over(int giver, int receiver, int quota) {
    for (int expert = -1; quota > 0;) {
      const Choice rank = emptiest_in(receiver);
      if (!rank.exists()) return false;
      const int wanted = std::min(quota, rank.key);
      const bool is_last_slot = slots_used_[rank.index] == homed_ - 1;
      if (expert < 0 || left_[expert] == 0 || (is_last_slot && left_[expert] < wanted)) expert = pick(giver, quota);
      const int pairs = std::min(wanted, left_[expert]);
      if (pairs == 0) break;
      record({expert, rank.index, pairs});
      update<Team>([&] {
        surplus_[expert / homed_] -= pairs;
        surplus_[rank.index] += pairs;
        node_surplus_[giver] -= pairs;
        node_surplus_[receiver] += pairs;
      });
      quota -= pairs;
    }
    return true;
  }

  /// Of the node's experts that go furthest towards the quota, the one on the fullest rank.
  TERCET_PORTABLE int pick(int node, int quota) const {
    const int first = first_rank(node) * homed_;
    const int count = ranks_in(node) * homed_;
    const int enough = std::min(quota, choose<Team>(first, count, [&](int expert) { return left_[expert]; }).key);
    const auto key = [&](int expert) { return left_[expert] >= enough ? surplus_[expert / homed_] : kIneligible; };
    return choose<Team>(first, count, key).index;
  }

  /// Plans the node as a group of its own.
  TERCET_PORTABLE void try_rule(int node, int index) const {
    const int first = first_rank(node);
    const int first_expert = first * homed_;
    const Geometry part{.ranks = ranks_in(node), .experts = ranks_in(node) * homed_};
    int* left = scratch_.trial_left(index) + first_expert;
    int* surplus = scratch_.trial_surplus(index) + first;
    int* slots_used = scratch_.trial_slots_used(index) + first;
    each_lane<Team>(part.experts, [&](int i) {
      left[i] = left_[first_expert + i];
      if (i >= part.ranks) return;
      surplus[i] = surplus_[first + i];
      slots_used[i] = slots_used_[first + i];
    });
    const Counts counts{counts_.data + std::int64_t{first} * counts_.stride + g_.first_expert(first), counts_.stride};
    Candidate<Team> candidate(part, counts, left, surplus, slots_used, scratch_.trial_moves(index) + first_expert);
    const Score score = candidate.follow(rule(index), g_.tolerance > 0);
    update<Team>([&] { scratch_.scores(index)[node] = score; });
  }

  TERCET_PORTABLE int best_rule(int node) const {
    int best = 0;
    for (int index = 1; index < kRules; ++index) {
      const Score score = scratch_.scores(best)[node];
      const Score other = scratch_.scores(index)[node];
      if (other.copies < score.copies || (other.copies == score.copies && other.kept_local > score.kept_local)) {
        best = index;
      }
    }
    return best;
  }

  /// The load is all zeros before. A copy may have several moves.
  TERCET_PORTABLE void write(int* load) const {
    const auto add = [&](Move move) { Team::add(load[move.rank * g_.experts + move.expert], move.pairs); };
    Team::each(*scratch_.recorded(), [&](int i) { add(scratch_.moves()[i]); });
    Team::each_in_a_group(nodes(), [&](int node) {
      const int best = best_rule(node);
      const int first = first_rank(node);
      each_lane<Team>(g_.first_expert(first + ranks_in(node)) - g_.first_expert(first), [&](int i) {
        const int expert = first * homed_ + i;
        add({expert, expert / homed_, scratch_.trial_left(best)[expert]});
      });
      each_lane<Team>(scratch_.scores(best)[node].copies, [&](int i) {
        const Move move = scratch_.trial_moves(best)[first * homed_ + i];
        add({move.expert + first * homed_, move.rank + first, move.pairs});
      });
    });
  }

  Geometry g_;
  int homed_ = g_.homed();
  Counts counts_;
  Cluster cluster_;
  ClusterScratch scratch_;
  Way way_ = Way::node_by_node;
  int copies_ = 0;  ///< only the group that records moves knows it
  int* totals_ = scratch_.totals();
  int* left_ = scratch_.left();
  int* surplus_ = scratch_.surplus();
  int* node_surplus_ = scratch_.node_surplus();
  int* slots_used_ = scratch_.slots_used();
};

}  // namespace tercet::ep
