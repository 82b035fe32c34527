#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/sum.h"

namespace tercet::ep::cpu {
namespace {

Place place_of(const Geometry& geometry, int destination) {
  const int position = position_of(destination);
  return {position / geometry.rows, position % geometry.rows};
}

/// Of the rows that a pair's token has on the pair's rank.
int lowest_row(const Geometry& g, const int* destinations, int pair) {
  Place lowest = place_of(g, destinations[pair]);
  for (const int destination : std::span(destinations + (pair - pair % g.top_k), g.top_k)) {
    const Place other = place_of(g, destination);
    if (destination != kNowhere && other.rank == lowest.rank) lowest.row = std::min(lowest.row, other.row);
  }
  return lowest.row;
}

void copy_scales(const Scales& scales, std::int64_t from, Place to) {
  if (scales.count == 0) return;
  std::copy_n(scales.given + from * scales.count, scales.count,
              scales.results[to.rank] + std::int64_t{to.row} * scales.count);
}

}  // namespace

std::int64_t run(const ScatterRows& step) {
  const Geometry& g = step.member.geometry;
  std::int64_t sent = 0;
  for (int pair = 0; pair < step.tokens * g.top_k; ++pair) {
    const int destination = step.destinations[pair];
    if (destination == kNowhere) continue;
    const auto [rank, row] = place_of(g, destination);
    if (destination >= 0 && step.due_rows.has(lowest_row(g, step.destinations, pair))) {
      copy_scales(step.scales, pair / g.top_k, {rank, row});
      std::memcpy(step.rows[rank] + row * step.row_bytes, step.hidden + pair / g.top_k * step.row_bytes,
                  step.row_bytes);
      sent += rank == step.member.rank ? 0 : step.row_bytes + step.scales.count * std::int64_t{sizeof(float)};
    }
    if (step.weights != nullptr) step.row_weights[rank][row] = step.weights[pair];
    if (step.links != nullptr) step.row_links[rank][row] = step.links[pair];
  }
  return sent;
}

void run(const ExpandRows& step) {
  const int used = std::min(*step.used_rows, step.member.geometry.rows);
  for (int row = 0; row < used; ++row) {
    const int link = step.links[row];
    step.links_out[row] = link;
    if (step.weights != nullptr) step.weights_out[row] = link == kPaddingLink ? 0.0F : step.weights[row];
    if (link == kPaddingLink && step.due_rows.has(row)) {
      std::memset(step.rows_out + row * step.row_bytes, 0, step.row_bytes);
      std::fill_n(step.scales.results.first + std::int64_t{row} * step.scales.count, step.scales.count, 0.0F);
    }
    if (!is_head(link)) continue;
    for (int to = step.rows_out == step.rows ? next_row(link) : row; to >= 0; to = next_row(step.links[to])) {
      if (!step.due_rows.has(to)) continue;
      copy_scales(step.scales, row, {0, to});
      std::memcpy(step.rows_out + to * step.row_bytes, step.rows + row * step.row_bytes, step.row_bytes);
    }
  }
}

void run(const FoldRows& step) {
  const int used = std::min(*step.used_rows, step.member.geometry.rows);
  const int offset = step.due_bytes.first;
  const int bytes = step.due_bytes.size_below(step.row_bytes);
  std::vector<const std::byte*> terms;
  for (int row = 0; row < used; ++row) {
    if (step.weights != nullptr) step.weights_out[row] = step.weights[row];
    const int link = step.links[row];
    if (!is_head(link) || (step.rows_out == step.rows && next_row(link) < 0)) continue;
    terms.clear();
    for (int from = row; from >= 0; from = next_row(step.links[from])) {
      terms.push_back(step.rows + from * step.row_bytes + offset);
    }
    add_arrays(step.element, terms, bytes, step.rows_out + row * step.row_bytes + offset);
  }
}

std::int64_t run(const GatherRows& step) {
  const Geometry& g = step.member.geometry;
  const int offset = step.due_bytes.first;
  const int bytes = step.due_bytes.size_below(step.row_bytes);
  std::int64_t fetched = 0;
  std::vector<const std::byte*> terms;
  for (int token = 0; token < step.tokens; ++token) {
    terms.clear();
    for (int pair = token * g.top_k; pair < (token + 1) * g.top_k; ++pair) {
      const int destination = step.destinations[pair];
      const auto [rank, row] = place_of(g, destination);
      if (destination >= 0) {
        terms.push_back(step.rows[rank] + row * step.row_bytes + offset);
        fetched += rank == step.member.rank ? 0 : bytes;
      }
      if (step.weights != nullptr) step.weights[pair] = destination == kNowhere ? 0.0F : step.row_weights[rank][row];
    }
    add_arrays(step.element, terms, bytes, step.hidden + token * step.row_bytes + offset);
  }
  return fetched;
}

}  // namespace tercet::ep::cpu
