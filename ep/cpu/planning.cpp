#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "cpu/cpu.h"

namespace tercet::ep::cpu {
namespace {

void place_token(const PlacePairs& step, const Layout& layout, int first_pair) {
  const Geometry& g = step.member.geometry;
  std::array<Place, kMaxTopK> places{};
  for (int k = 0; k < g.top_k; ++k) {
    const int expert = step.ids[first_pair + k];
    const bool exists = expert >= 0 && expert < g.experts;
    places[k] = exists ? layout.find(expert, step.destinations[first_pair + k]) : Place{-1, -1};
  }
  const std::span<const Place> pairs(places.data(), g.top_k);
  for (int k = 0; k < g.top_k; ++k) {
    const auto shares_rank = [&](const Place& other) { return other.rank == places[k].rank; };
    const bool head = std::ranges::none_of(pairs.first(k), shares_rank);
    const auto next = std::find_if(pairs.begin() + k + 1, pairs.end(), shares_rank);
    const int position = places[k].rank * g.rows + places[k].row;
    const int destination = head ? position : ~position;
    step.destinations[first_pair + k] = places[k].rank < 0 ? kNowhere : destination;
    step.pair_links[first_pair + k] = make_link(head, next == pairs.end() ? -1 : next->row);
  }
}

/// Everything that follows from the load.
void lay_out(const PlacePairs& step) {
  const Geometry& g = step.member.geometry;
  *step.stamp = static_cast<int>(++step.member.header->plans);
  if (describe_bad_id(g, step.counts, *step.report)) step.report->bad_id_found = 1;

  const Layout layout = step.layout();
  layout.build<OneThread>();
  for (int token = 0; token < step.tokens; ++token) place_token(step, layout, token * g.top_k);
  for (std::int64_t segment = 0; segment < g.segments(); ++segment) {
    const int* range = step.tables.padding_ranges + 2 * segment;
    if (range[1] > 0) std::fill_n(step.row_links + range[0], range[1], kPaddingLink);
  }
}

}  // namespace

void run(const CountPairs& step) {
  const Geometry& g = step.member.geometry;
  std::vector<int> counts(g.experts + kCountTrailer);
  for (int pair = 0; pair < step.tokens * g.top_k; ++pair) {
    const int expert = step.ids[pair];
    if (expert >= 0 && expert < g.experts) {
      step.ordinals[pair] = counts[expert]++;
    } else if (expert != -1 && counts[g.experts] == 0) {
      counts[g.experts] = pair / g.top_k + 1;
      counts[g.experts + 1] = expert;
    }
  }
  for (int peer = 0; peer < g.ranks; ++peer) {
    std::ranges::copy(counts, step.counts[peer] + step.member.rank * std::ssize(counts));
  }
}

void run(const PlacePairs& step) {
  int* hot = PlanScratch(step.member.geometry, step.scratch).hot;
  if (step.cluster.nodes == 0 || !step.solve_for_cluster<OneThread>(hot)) {
    step.solve_evenly<OneThread>(hot);
    if (step.cluster.nodes > 0) step.report->plan_is_even = 1;
  }
  lay_out(step);
}

}  // namespace tercet::ep::cpu
