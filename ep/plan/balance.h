#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "plan/geometry.h"
#include "plan/team.h"

// Which experts to copy where. The fewest copies is a bin-packing problem, so several greedy rules each make a
// candidate, side by side on a GPU, and the best one wins.

namespace tercet::ep {

/// [ranks, experts], with rows `stride` apart.
struct Counts {
  const int* data;
  int stride;
  TERCET_PORTABLE int operator()(int rank, int expert) const { return data[rank * stride + expert]; }
};

/// One copy of an expert, and the pairs that it takes from the expert's home.
struct Move {
  int expert;
  int rank;
  int pairs;
};

struct Score {
  int copies;      ///< INT_MAX for a candidate that ran out of slots, or was not run
  int kept_local;  ///< how many more pairs stay on their own rank than with no copies
};

struct Rule {
  enum class Giver : std::uint8_t { fullest, least_full };
  enum class Receiver : std::uint8_t { emptiest, emptiest_that_one_copy_fills, most_local };
  enum class Expert : std::uint8_t { largest, smallest_that_suffices, most_local };
  Giver giver;
  Receiver receiver;
  Expert expert;
};

inline constexpr int kRules = 7;
/// MoonEP's rule, then each of ours for exact balance, then each of ours within the tolerance.
inline constexpr int kCandidates = 1 + 2 * kRules;

TERCET_PORTABLE Rule rule(int index) {
  using G = Rule::Giver;
  using R = Rule::Receiver;
  using E = Rule::Expert;
  switch (index) {
    case 0:
      return {G::fullest, R::emptiest_that_one_copy_fills, E::smallest_that_suffices};
    case 1:
      return {G::fullest, R::emptiest_that_one_copy_fills, E::most_local};
    case 2:
      return {G::fullest, R::emptiest, E::most_local};
    case 3:
      return {G::fullest, R::most_local, E::most_local};
    case 4:
      return {G::least_full, R::emptiest, E::largest};
    case 5:
      return {G::least_full, R::emptiest_that_one_copy_fills, E::largest};
    default:
      return {G::least_full, R::emptiest_that_one_copy_fills, E::most_local};
  }
}

/// A move uses up an expert or settles a rank.
TERCET_PORTABLE int most_moves(const Geometry& geometry) { return geometry.experts + geometry.ranks; }

/// One candidate, which a group of lanes works out. It starts with every expert at home.
template <class Team>
class Candidate {
 public:
  /// `left` is each expert's pairs at home, `surplus` each rank's pairs over its target, and `spare` 2 * ranks zeros.
  TERCET_PORTABLE Candidate(const Geometry& geometry, Counts counts, int* left, int* surplus, int* spare, Move* moves)
      : geometry_(geometry), counts_(counts), left_(left), surplus_(surplus), spare_(spare), moves_(moves) {}

  /// The fullest rank gives the emptiest all that it lacks. So each rank copies from one home, and slots never run out.
  TERCET_PORTABLE Score follow_moonep() {
    int* quota = spare_;
    int* giver_of = spare_ + geometry_.ranks;
    for (Choice giver = fullest(); giver.key > 0; giver = fullest()) {
      const Choice receiver = emptiest();
      update<Team>([&] {
        quota[receiver.index] = receiver.key;
        giver_of[receiver.index] = giver.index;
        surplus_[giver.index] -= receiver.key;
        surplus_[receiver.index] = 0;
      });
    }
    for (;;) {
      const Choice receiver = best_rank([&](int rank) { return quota[rank]; });
      if (receiver.key == 0) return score_;
      const int giver = giver_of[receiver.index];
      const Choice expert = best_expert(giver, [&](int e) { return left_[e]; });
      const Move move{expert.index, receiver.index, std::min(expert.key, receiver.key)};
      make(giver, move, [&] { quota[move.rank] -= move.pairs; });
    }
  }

  /// A rank gives only its surplus, and may receive from several. With `slack`, the targets are upper limits.
  TERCET_PORTABLE Score follow(Rule rule, bool slack) {
    int* slots_used = spare_;
    for (Choice giver = pick_giver(rule); giver.exists(); giver = pick_giver(rule)) {
      const int surplus = surplus_[giver.index];
      const Choice largest = best_expert(giver.index, [&](int e) { return left_[e]; });
      const Choice receiver = pick_receiver(rule, largest, slots_used);
      if (!receiver.exists()) return {INT_MAX, 0};
      const int room = -surplus_[receiver.index];
      // A copy costs the same whatever it carries, so with room to spare it levels the two ranks.
      const int wanted = slack && room > surplus ? surplus + (room - surplus) / 2 : std::min(surplus, room);
      const int pairs = std::min(wanted, largest.key);
      const int expert = pick_expert(rule, giver.index, receiver.index, pairs, largest.index);
      make(giver.index, {expert, receiver.index, pairs}, [&] {
        surplus_[giver.index] -= pairs;
        surplus_[receiver.index] += pairs;
        ++slots_used[receiver.index];
      });
    }
    return score_;
  }

 private:
  template <class Key>
  TERCET_PORTABLE Choice best_rank(Key key) const {
    return choose<Team>(0, geometry_.ranks, key);
  }
  template <class Key>
  TERCET_PORTABLE Choice best_expert(int home, Key key) const {
    return choose<Team>(home * homed_, std::min(homed_, geometry_.experts - home * homed_), key);
  }
  TERCET_PORTABLE Choice fullest() const {
    return best_rank([&](int rank) { return surplus_[rank]; });
  }
  TERCET_PORTABLE Choice emptiest() const {
    return best_rank([&](int rank) { return -surplus_[rank]; });
  }

  TERCET_PORTABLE Choice pick_giver(Rule rule) const {
    const int sign = rule.giver == Rule::Giver::fullest ? 1 : -1;
    return best_rank([&](int rank) { return surplus_[rank] > 0 ? sign * surplus_[rank] : kIneligible; });
  }

  TERCET_PORTABLE Choice pick_receiver(Rule rule, Choice largest, const int* slots_used) const {
    return best_rank([&](int rank) {
      const int room = -surplus_[rank];
      if (room <= 0 || slots_used[rank] == homed_) return kIneligible;
      if (rule.receiver == Rule::Receiver::most_local) return std::min(room, counts_(rank, largest.index));
      const bool is_passed_over = rule.receiver == Rule::Receiver::emptiest_that_one_copy_fills && room > largest.key;
      return is_passed_over ? kIneligible + room : room;
    });
  }

  TERCET_PORTABLE int pick_expert(Rule rule, int giver, int receiver, int pairs, int largest) const {
    if (rule.expert == Rule::Expert::largest) return largest;
    const auto key = [&](int expert) {
      if (left_[expert] < pairs) return kIneligible;
      return rule.expert == Rule::Expert::most_local ? local_gain(giver, {expert, receiver, pairs}) : -left_[expert];
    };
    return best_expert(giver, key).index;
  }

  TERCET_PORTABLE int local_gain(int giver, Move move) const {
    const int at_home = counts_(giver, move.expert);
    const int left = left_[move.expert];
    const int lost = std::min(at_home, left) - std::min(at_home, left - move.pairs);
    return std::min(counts_(move.rank, move.expert), move.pairs) - lost;
  }

  template <class Bookkeeping>
  TERCET_PORTABLE void make(int giver, Move move, Bookkeeping bookkeeping) {
    score_.kept_local += local_gain(giver, move);
    update<Team>([&] {
      moves_[score_.copies] = move;
      left_[move.expert] -= move.pairs;
      bookkeeping();
    });
    ++score_.copies;
  }

  Geometry geometry_;
  int homed_ = geometry_.homed();
  Counts counts_;
  int* left_;
  int* surplus_;
  int* spare_;
  Move* moves_;
  Score score_{0, 0};
};

/// What balance() works in. All but `moves` is read in its inner loops, so a GPU keeps it in shared memory.
struct BalanceScratch {
  int* totals;      ///< [experts]
  int* home_loads;  ///< [ranks]
  int* shares;      ///< [ranks]
  Score* scores;    ///< [kCandidates]
  int* states;      ///< [kCandidates, state_size]
  Move* moves;      ///< [kCandidates, most_moves]

  TERCET_PORTABLE static int state_size(const Geometry& g) { return g.experts + 3 * g.ranks; }
  TERCET_PORTABLE static int hot_ints(const Geometry& g) {
    return g.experts + 2 * g.ranks + kCandidates * (2 + state_size(g));
  }
  TERCET_PORTABLE static int move_ints(const Geometry& g) { return kCandidates * most_moves(g) * 3; }

  TERCET_PORTABLE BalanceScratch(const Geometry& g, int* hot, int* cold)
      : totals(hot),
        home_loads(totals + g.experts),
        shares(home_loads + g.ranks),
        scores(reinterpret_cast<Score*>(shares + g.ranks)),
        states(reinterpret_cast<int*>(scores + kCandidates)),
        moves(reinterpret_cast<Move*>(cold)) {}
};

/// The fewest copies; then exact balance; then the most pairs that stay where they are.
TERCET_PORTABLE int best_candidate(const Score* scores) {
  int best = 0;
  for (int i = 1; i < kCandidates; ++i) {
    const bool is_tie = scores[i].copies == scores[best].copies && (i > kRules) == (best > kRules);
    if (scores[i].copies < scores[best].copies || (is_tie && scores[i].kept_local > scores[best].kept_local)) best = i;
  }
  return best;
}

/// Returns an expert's pairs, and zeroes its load.
TERCET_PORTABLE int open_column(const Geometry& g, Counts counts, int expert, int* load) {
  int total = 0;
  TERCET_UNROLL_LOADS
  for (int rank = 0; rank < g.ranks; ++rank) total += counts(rank, expert);
  for (int rank = 0; rank < g.ranks; ++rank) load[rank * g.experts + expert] = 0;
  return total;
}

/// Writes `load`, [ranks, experts], and returns the number of copies.
template <class Team>
TERCET_PORTABLE int balance(const Geometry& g, Counts counts, const BalanceScratch& scratch, int* load) {
  Team::each(g.experts, [&](int expert) { scratch.totals[expert] = open_column(g, counts, expert, load); });
  Team::each_in_a_group(g.ranks, [&](int rank) {
    const int sum = add_up<Team>(g.first_expert(rank), g.own_experts(rank), [&](int e) { return scratch.totals[e]; });
    update<Team>([&] { scratch.home_loads[rank] = sum; });
  });
  const int pairs = add_up<Team>(0, g.ranks, [&](int rank) { return scratch.home_loads[rank]; });
  // Where the total does not divide, the fullest ranks keep the odd pairs.
  Team::each(g.ranks, [&](int rank) {
    int fuller = 0;
    for (int other = 0; other < g.ranks; ++other) {
      const int lead = scratch.home_loads[other] - scratch.home_loads[rank];
      fuller += lead > 0 || (lead == 0 && other < rank) ? 1 : 0;
    }
    scratch.shares[rank] = pairs / g.ranks + (fuller < pairs % g.ranks ? 1 : 0);
  });

  const auto state_of = [&](int index) { return scratch.states + std::int64_t{index} * BalanceScratch::state_size(g); };
  const auto moves_of = [&](int index) { return scratch.moves + std::int64_t{index} * most_moves(g); };
  Team::each_in_a_group(kCandidates, [&](int index) {
    const bool slack = index > kRules;
    Score score{INT_MAX, 0};
    if (!slack || g.tolerance > 0) {
      int* left = state_of(index);
      int* surplus = left + g.experts;
      int* spare = surplus + g.ranks;
      const int limit = slack ? static_cast<int>(g.limit(pairs)) : 0;
      for (int e = Team::lane(); e < g.experts; e += Team::kLanes) left[e] = scratch.totals[e];
      for (int rank = Team::lane(); rank < g.ranks; rank += Team::kLanes) {
        surplus[rank] = scratch.home_loads[rank] - (slack ? limit : scratch.shares[rank]);
        spare[rank] = spare[g.ranks + rank] = 0;
      }
      Team::sync_lanes();
      Candidate<Team> candidate(g, counts, left, surplus, spare, moves_of(index));
      score = index == 0 ? candidate.follow_moonep() : candidate.follow(rule((index - 1) % kRules), slack);
    }
    update<Team>([&] { scratch.scores[index] = score; });
  });

  const int best = best_candidate(scratch.scores);
  const int copies = scratch.scores[best].copies;
  Team::each(g.experts + copies, [&](int i) {
    const Move move = i < g.experts ? Move{i, g.home(i), state_of(best)[i]} : moves_of(best)[i - g.experts];
    load[move.rank * g.experts + move.expert] = move.pairs;
  });
  return copies;
}

}  // namespace tercet::ep
