#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>

#include "plan/balance.h"
#include "plan/held_copies.h"

// Balancing for ranks that are not all alike, cheapest copies first: those that are held already, then as few between
// nodes as level the nodes, then those within each node. One group of lanes works it out.

namespace tercet::ep {

inline constexpr int kMaxShare = 1 << 20;

struct Cluster {
  int nodes;
  const int* node_starts;  ///< [nodes + 1]: a node is a run of ranks
  const int* shares;       ///< [ranks], from 1 to kMaxShare: each rank's pairs are in this proportion
  int held_slots;          ///< at most homed
  const int* held;         ///< [ranks, held_slots]: the distinct foreign experts that each rank has a copy of, or -1
};

template <class Team>
class ClusterBalance {
 public:
  TERCET_PORTABLE static std::int64_t scratch_ints(const Geometry& g) {
    return 8 * std::int64_t{g.ranks} + 13 * slots(g);
  }

  TERCET_PORTABLE ClusterBalance(const Geometry& geometry, Counts counts, Cluster cluster, int* scratch)
      : g_(geometry), counts_(counts), cluster_(cluster), unused_(scratch) {}

  /// Writes `load`, [ranks, experts], unless every attempt runs out of slots. Only balance() is sure to find a plan.
  TERCET_PORTABLE bool solve(int* load) {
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

  TERCET_PORTABLE static std::int64_t slots(const Geometry& g) { return std::int64_t{g.ranks} * g.homed(); }

  template <class T>
  TERCET_PORTABLE T* take(std::int64_t count) {
    T* part = reinterpret_cast<T*>(unused_);
    unused_ += count * static_cast<std::int64_t>(sizeof(T) / alignof(int));
    return part;
  }

  TERCET_PORTABLE int home_load(int rank) const {
    int sum = 0;
    for (int e = rank * homed_; e < (rank + 1) * homed_; ++e) sum += totals_[e];
    return sum;
  }

  /// With a tolerance they are upper limits. Without, they add up to the pairs, and the fullest ranks round up.
  TERCET_PORTABLE void set_targets() const {
    each_lane<Team>(g_.ranks * homed_, [&](int expert) {
      int total = 0;
      for (int rank = 0; rank < g_.ranks && expert < g_.experts; ++rank) total += counts_(rank, expert);
      totals_[expert] = total;
    });
    const std::int64_t pairs = add_up<Team>(0, g_.experts, [&](int expert) { return totals_[expert]; });
    const std::int64_t whole = add_up<Team>(0, g_.ranks, [&](int rank) { return cluster_.shares[rank]; });
    const auto least = [&](int rank) { return static_cast<int>(pairs * cluster_.shares[rank] / whole); };
    const std::int64_t odd = pairs - add_up<Team>(0, g_.ranks, least);
    each_lane<Team>(g_.ranks, [&](int rank) {
      const bool has_fraction = pairs * cluster_.shares[rank] % whole != 0;
      surplus_[rank] = has_fraction ? home_load(rank) - least(rank) : kIneligible;
    });
    each_lane<Team>(g_.ranks, [&](int rank) {
      const int own = surplus_[rank];
      int fuller = 0;
      for (int other = 0; other < g_.ranks; ++other) {
        fuller += surplus_[other] > own || (surplus_[other] == own && other < rank) ? 1 : 0;
      }
      const std::int64_t exact = least(rank) + (fuller < odd ? 1 : 0);
      const std::int64_t tolerated = least(rank) * (kMillion + g_.tolerance) / kMillion;
      // The cap keeps the sum of any ranks' room within an int.
      targets_[rank] = static_cast<int>(std::max(exact, std::min(tolerated, exact + (INT_MAX - pairs) / g_.ranks)));
    });
  }

  TERCET_PORTABLE bool attempt(bool uses_held, Way way) {
    way_ = way;
    copies_ = 0;
    each_lane<Team>(g_.ranks * homed_, [&](int expert) { left_[expert] = totals_[expert]; });
    each_lane<Team>(g_.ranks, [&](int rank) {
      surplus_[rank] = home_load(rank) - targets_[rank];
      slots_used_[rank] = 0;
    });
    if (uses_held) use_held_copies();
    if (!level_nodes()) return false;
    for (int node = 0; node < nodes(); ++node) {
      if (!level_ranks(node)) return false;
    }
    return true;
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
      moves_[copies_] = move;
      left_[move.expert] -= move.pairs;
      ++slots_used_[move.rank];
    });
    ++copies_;
  }

  TERCET_PORTABLE void use_held_copies() {
    int count = 0;
    const auto hold = [&](Move holding) {
      update<Team>([&] { holdings_[count] = holding; });
      ++count;
    };
    each_lane<Team>(g_.experts, [&](int expert) { trial_left_[expert] = 0; });
    for (int i = 0; i < g_.ranks * cluster_.held_slots; ++i) {
      const int expert = cluster_.held[i];
      if (expert < 0) continue;
      if (trial_left_[expert] == 0) hold({expert, g_.home(expert), totals_[expert]});
      update<Team>([&] { trial_left_[expert] = 1; });
      hold({expert, i / cluster_.held_slots, 0});
    }
    HeldCopies<Team>(g_, holdings_, count, surplus_, levels_).carry();
    for (int i = 0; i < count; ++i) {
      if (holdings_[i].pairs > 0 && holdings_[i].rank != g_.home(holdings_[i].expert)) record(holdings_[i]);
    }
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
        surplus_[g_.home(expert)] -= pairs;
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

  TERCET_PORTABLE bool level_ranks(int node) {
    int best = 0;
    Score score{INT_MAX, 0};
    for (int index = 0; index < kRules && score.copies > 0; ++index) {
      const Score other = try_rule(node, index);
      if (other.copies < score.copies || (other.copies == score.copies && other.kept_local > score.kept_local)) {
        score = other;
        best = index;
      }
    }
    if (score.copies == INT_MAX) return false;
    try_rule(node, best);
    for (int i = 0; i < score.copies; ++i) {
      const Move move = moves_[copies_];
      record({move.expert + first_rank(node) * homed_, move.rank + first_rank(node), move.pairs});
    }
    return true;
  }

  /// Plans the node as a group of its own, and leaves the moves after those that are recorded.
  TERCET_PORTABLE Score try_rule(int node, int index) const {
    const int first = first_rank(node);
    const Geometry part{.ranks = ranks_in(node), .experts = ranks_in(node) * homed_};
    each_lane<Team>(part.experts, [&](int expert) { trial_left_[expert] = left_[first * homed_ + expert]; });
    each_lane<Team>(part.ranks, [&](int rank) {
      trial_surplus_[rank] = surplus_[first + rank];
      trial_slots_used_[rank] = slots_used_[first + rank];
    });
    const Counts counts{counts_.data + std::int64_t{first} * counts_.stride + g_.first_expert(first), counts_.stride};
    Candidate<Team> candidate(part, counts, trial_left_, trial_surplus_, trial_slots_used_, moves_ + copies_);
    return candidate.follow(rule(index), g_.tolerance > 0);
  }

  TERCET_PORTABLE void write(int* load) const {
    each_lane<Team>(g_.ranks * g_.experts, [&](int i) { load[i] = 0; });
    each_lane<Team>(g_.experts, [&](int expert) { load[g_.home(expert) * g_.experts + expert] = left_[expert]; });
    update<Team>([&] {
      for (int i = 0; i < copies_; ++i) load[moves_[i].rank * g_.experts + moves_[i].expert] += moves_[i].pairs;
    });
  }

  Geometry g_;
  int homed_ = g_.homed();
  Counts counts_;
  Cluster cluster_;
  Way way_ = Way::node_by_node;
  int copies_ = 0;

  // Arrays of experts go on to the end of the last rank's, with zeros.
  int* unused_;
  int* totals_ = take<int>(slots(g_));
  int* left_ = take<int>(slots(g_));  ///< each expert's pairs at home
  int* trial_left_ = take<int>(slots(g_));
  int* targets_ = take<int>(g_.ranks);
  int* surplus_ = take<int>(g_.ranks);
  int* trial_surplus_ = take<int>(g_.ranks);
  int* node_surplus_ = take<int>(g_.ranks);
  int* slots_used_ = take<int>(g_.ranks);
  int* trial_slots_used_ = take<int>(2 * std::int64_t{g_.ranks});
  int* levels_ = take<int>(g_.ranks + slots(g_));
  Move* holdings_ = take<Move>(2 * slots(g_));
  Move* moves_ = take<Move>(slots(g_));  ///< each takes a slot
};

}  // namespace tercet::ep
