#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/sum.h"

namespace tercet::ep::cpu {
namespace {

Place place_of(const Geometry& geometry, int destination) {
  const int position = position_of(destination);
  return {position / geometry.rows, position % geometry.rows};
}

}  // namespace

std::int64_t run(const ScatterRows& step) {
  const Geometry& g = step.member.geometry;
  std::int64_t sent = 0;
  for (int pair = 0; pair < step.tokens * g.top_k; ++pair) {
    const int destination = step.destinations[pair];
    if (destination == kNowhere) continue;
    const auto [rank, row] = place_of(g, destination);
    if (destination >= 0) {
      std::memcpy(step.rows[rank] + row * step.row_bytes, step.hidden + pair / g.top_k * step.row_bytes,
                  step.row_bytes);
      sent += rank == step.member.rank ? 0 : step.row_bytes;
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
    if (link == kPaddingLink) std::memset(step.rows_out + row * step.row_bytes, 0, step.row_bytes);
    if (!is_head(link)) continue;
    for (int to = step.rows_out == step.rows ? next_row(link) : row; to >= 0; to = next_row(step.links[to])) {
      std::memcpy(step.rows_out + to * step.row_bytes, step.rows + row * step.row_bytes, step.row_bytes);
    }
  }
}

void run(const FoldRows& step) {
  const int used = std::min(*step.used_rows, step.member.geometry.rows);
  std::vector<const std::byte*> terms;
  for (int row = 0; row < used; ++row) {
    if (step.weights != nullptr) step.weights_out[row] = step.weights[row];
    const int link = step.links[row];
    if (!is_head(link) || (step.rows_out == step.rows && next_row(link) < 0)) continue;
    terms.clear();
    for (int from = row; from >= 0; from = next_row(step.links[from])) {
      terms.push_back(step.rows + from * step.row_bytes);
    }
    add_arrays(step.element, terms, step.row_bytes, step.rows_out + row * step.row_bytes);
  }
}

std::int64_t run(const GatherRows& step) {
  const Geometry& g = step.member.geometry;
  std::int64_t fetched = 0;
  std::vector<const std::byte*> terms;
  for (int token = 0; token < step.tokens; ++token) {
    terms.clear();
    for (int pair = token * g.top_k; pair < (token + 1) * g.top_k; ++pair) {
      const int destination = step.destinations[pair];
      const auto [rank, row] = place_of(g, destination);
      if (destination >= 0) {
        terms.push_back(step.rows[rank] + row * step.row_bytes);
        fetched += rank == step.member.rank ? 0 : step.row_bytes;
      }
      if (step.weights != nullptr) step.weights[pair] = destination == kNowhere ? 0.0F : step.row_weights[rank][row];
    }
    add_arrays(step.element, terms, step.row_bytes, step.hidden + token * step.row_bytes);
  }
  return fetched;
}

}  // namespace tercet::ep::cpu
