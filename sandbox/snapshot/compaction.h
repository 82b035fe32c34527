#pragma once

#include <cstdint>
#include <vector>

#include "snapshot/extents.h"

namespace tercet::sandbox {

struct ChainLimits {
  std::size_t layers;
  std::size_t extents;
  std::uint64_t waste;  // dead bytes in layers that are mostly dead
};

// The ranges to write again, in order, as one new layer, so that the map is within the limits. Nothing if it is
// already. It aims well below a limit that was passed, so that most snapshots rewrite nothing, and it spares large live
// layers.
std::vector<Range> plan_compaction(const ExtentMap& map, const ChainLimits& limits);

// Copies the ranges to the end of a draft, and points the map at the copies.
void rewrite(ExtentMap& map, const std::vector<Range>& ranges, const std::shared_ptr<Layer>& draft);

}  // namespace tercet::sandbox
