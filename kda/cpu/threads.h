#pragma once

#include "cpu/elements.h"

namespace tercet::kda::cpu {

struct Team {
  int workers = 1;  ///< how many threads get work
  int threads = 1;  ///< how many the caller allows
};

using ItemFunction = void (*)(const void* context, int worker, Index item);

void run_items(Team team, Index items, ItemFunction function, const void* context);

/// Calls body(worker, item) once for each item below `items`, with denormals flushed to zero. No two calls with the
/// same worker, which is below team.workers, overlap. `body` must not throw.
template <typename Body>
void parallel_for(Team team, Index items, const Body& body) {
  run_items(
      team, items,
      [](const void* context, int worker, Index item) { (*static_cast<const Body*>(context))(worker, item); }, &body);
}

}  // namespace tercet::kda::cpu
