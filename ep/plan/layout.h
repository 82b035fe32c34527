#pragma once

#include <algorithm>
#include <array>
#include <climits>

#include "plan/balance.h"
#include "plan/geometry.h"
#include "plan/team.h"

// From the load to rows. A rank that computes an expert takes its own pairs of it first. The other pairs are dealt in
// rank order to the ranks with room left. Within a segment, rows are in order of source rank, then of position.

namespace tercet::ep {

/// A pair's destination is rank * rows + row. It is complemented if an earlier pair of its token has the same rank:
/// the token crosses once, into the first pair's row, which is called the head.
inline constexpr int kNowhere = INT_MIN;
TERCET_PORTABLE int position_of(int destination) { return destination < 0 ? ~destination : destination; }

/// On the receiving rank, each row has a link, which chains the rows of one token from their head.
inline constexpr int kPaddingLink = -1;
TERCET_PORTABLE int make_link(bool is_head, int next_row) { return (next_row + 1) * 2 + (is_head ? 1 : 0); }
TERCET_PORTABLE bool is_head(int link) { return link >= 0 && link % 2 == 1; }
TERCET_PORTABLE int next_row(int link) { return link / 2 - 1; }  ///< -1 at the end

/// One rank's view of a step's plan.
struct PlanTables {
  int* load;             ///< [ranks, experts]
  int* experts_to_copy;  ///< [ranks, homed]: the expert in each slot, ascending, then -1
  int* segment_ends;     ///< [segments], padded
  int* padding_ranges;   ///< [segments, 2]: the first row and the count
  int* copy_counts;      ///< [2]: of others' experts here, and of this rank's elsewhere
};

struct LayoutScratch {
  int* first_rows;    ///< [ranks, experts], where the load is not zero
  int* room_ends;     ///< [ranks, experts]: the room for other ranks' pairs, summed over the ranks up to this one
  int* dealt_before;  ///< [experts]: the pairs that lower ranks do not keep

  TERCET_PORTABLE static int ints(const Geometry& g) { return (2 * g.ranks + 1) * g.experts; }
  TERCET_PORTABLE LayoutScratch(const Geometry& g, int* memory)
      : first_rows(memory),
        room_ends(first_rows + std::int64_t{g.ranks} * g.experts),
        dealt_before(room_ends + std::int64_t{g.ranks} * g.experts) {}
};

struct Place {
  int rank;
  int row;
};

class Layout {
 public:
  TERCET_PORTABLE Layout(const Geometry& geometry, int rank, Counts counts, PlanTables tables, LayoutScratch scratch)
      : g_(geometry), rank_(rank), counts_(counts), tables_(tables), scratch_(scratch) {}

  TERCET_PORTABLE static int tasks(const Geometry& g, int lanes) { return g.ranks + 1 + ceil_div(g.experts, lanes); }

  /// Fills in everything that follows from the load.
  template <class Team>
  TERCET_PORTABLE void build() const {
    Team::each_in_a_group(tasks(g_, Team::kLanes), [&](int task) {
      if (task < g_.ranks) {
        arrange_segments<Team>(task);
      } else if (task == g_.ranks) {
        count_lent<Team>();
      } else if (const int expert = (task - g_.ranks - 1) * Team::kLanes + Team::lane(); expert < g_.experts) {
        deal(expert);
      }
    });
  }

  /// Where this rank's pair goes, if `ordinal` of its pairs with that expert come before it.
  TERCET_PORTABLE Place find(int expert, int ordinal) const {
    const int kept = kept_by(rank_, expert);
    const int dealt_before = scratch_.dealt_before[expert];
    if (ordinal < kept) {
      const int ahead = std::clamp(dealt_before - room_before(rank_, expert), 0, load(rank_, expert) - kept);
      return {rank_, scratch_.first_rows[at(rank_, expert)] + ahead + ordinal};
    }
    const int position = dealt_before + ordinal - kept;
    int rank = 0;
    for (int last = g_.ranks - 1; rank < last;) {
      const int middle = (rank + last) / 2;
      if (scratch_.room_ends[at(middle, expert)] > position) {
        last = middle;
      } else {
        rank = middle + 1;
      }
    }
    const int theirs_ahead = rank < rank_ ? kept_by(rank, expert) : 0;
    return {rank, scratch_.first_rows[at(rank, expert)] + theirs_ahead + position - room_before(rank, expert)};
  }

 private:
  TERCET_PORTABLE int at(int rank, int expert) const { return rank * g_.experts + expert; }
  TERCET_PORTABLE int load(int rank, int expert) const { return tables_.load[at(rank, expert)]; }
  TERCET_PORTABLE int kept_by(int rank, int expert) const {
    return std::min(counts_(rank, expert), load(rank, expert));
  }
  TERCET_PORTABLE int room_before(int rank, int expert) const {
    return rank == 0 ? 0 : scratch_.room_ends[at(rank - 1, expert)];
  }
  TERCET_PORTABLE int padded(int rows) const { return ceil_div(rows, g_.padding) * g_.padding; }

  TERCET_PORTABLE void record_segment(int rank, int segment, int first_row, int rows) const {
    if (rank != rank_) return;
    tables_.segment_ends[segment] = first_row + padded(rows);
    int* range = tables_.padding_ranges + std::int64_t{2} * segment;
    range[0] = first_row + rows;
    range[1] = padded(rows) - rows;
  }

  template <class Team>
  TERCET_PORTABLE void arrange_segments(int rank) const {
    const int homed = g_.homed();
    const int first = g_.first_expert(rank);
    const int own = g_.own_experts(rank);
    int* slots = tables_.experts_to_copy + std::int64_t{rank} * homed;
    int end = 0;
    for (int batch = 0; batch < homed; batch += Team::kLanes) {
      const int i = batch + Team::lane();
      const int rows = i < own ? load(rank, first + i) : 0;
      const int first_row = end + Team::sum_of_earlier_lanes(padded(rows));
      if (i < own) scratch_.first_rows[at(rank, first + i)] = first_row;
      if (i < homed) record_segment(rank, i, first_row, rows);
      end += Team::sum(padded(rows));
    }
    const auto copied_rows = [&](int expert) {
      const int rows = load(rank, std::min(expert, g_.experts - 1));
      return expert < g_.experts && (expert < first || expert >= first + own) ? rows : 0;
    };
    // These loads do not wait for each other, and those below then find their values in the cache.
    const int copies = add_up<Team>(0, g_.experts, [&](int expert) { return copied_rows(expert) > 0 ? 1 : 0; });
    int used = 0;
    for (int batch = 0; used < copies; batch += Team::kLanes) {
      const int expert = batch + Team::lane();
      const int rows = copied_rows(expert);
      const int found = Team::sum(rows > 0 ? 1 : 0);
      if (found == 0) continue;
      const int slot = used + Team::sum_of_earlier_lanes(rows > 0 ? 1 : 0);
      const int first_row = end + Team::sum_of_earlier_lanes(padded(rows));
      if (rows > 0) {
        slots[slot] = expert;
        scratch_.first_rows[at(rank, expert)] = first_row;
        record_segment(rank, homed + slot, first_row, rows);
      }
      used += found;
      end += Team::sum(padded(rows));
    }
    for (int slot = used + Team::lane(); slot < homed; slot += Team::kLanes) {
      slots[slot] = -1;
      record_segment(rank, homed + slot, end, 0);
    }
    if (rank == rank_ && Team::lane() == 0) tables_.copy_counts[0] = used;
  }

  template <class Team>
  TERCET_PORTABLE void count_lent() const {
    const int lent = add_up<Team>(g_.first_expert(rank_), g_.own_experts(rank_), [&](int expert) {
      int copies = 0;
      TERCET_UNROLL_LOADS
      for (int rank = 0; rank < g_.ranks; ++rank) copies += load(rank, expert) > 0 ? 1 : 0;
      return copies - (load(rank_, expert) > 0 ? 1 : 0);
    });
    if (Team::lane() == 0) tables_.copy_counts[1] = lent;
  }

  TERCET_PORTABLE void deal(int expert) const {
    constexpr int kAtOnce = 16;  // a GPU's load would otherwise wait for the store before it
    int room = 0;
    int dealt = 0;
    for (int first = 0; first < g_.ranks; first += kAtOnce) {
      std::array<int, kAtOnce> spares{};
      for (int i = 0; i < kAtOnce; ++i) {
        const int rank = std::min(first + i, g_.ranks - 1);
        spares[i] = load(rank, expert) - counts_(rank, expert);
      }
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= g_.ranks) break;
        room += std::max(spares[i], 0);
        dealt += first + i < rank_ ? std::max(-spares[i], 0) : 0;
        scratch_.room_ends[at(first + i, expert)] = room;
      }
    }
    scratch_.dealt_before[expert] = dealt;
  }

  Geometry g_;
  int rank_;
  Counts counts_;
  PlanTables tables_;
  LayoutScratch scratch_;
};

}  // namespace tercet::ep
