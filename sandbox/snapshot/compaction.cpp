#include "snapshot/compaction.h"

#include <algorithm>
#include <map>
#include <set>

namespace tercet::sandbox {
namespace {

struct LayerUse {
  const Layer* layer = nullptr;
  std::uint64_t live = 0;

  bool mostly_dead() const { return live * 4 < layer->size(); }
};

std::vector<LayerUse> least_used_first(const std::vector<Extent>& extents) {
  std::map<const Layer*, std::size_t> positions;
  std::vector<LayerUse> uses;
  for (const Extent& extent : extents) {
    const auto [position, is_new] = positions.try_emplace(extent.layer.get(), uses.size());
    if (is_new) uses.push_back({extent.layer.get()});
    uses[position->second].live += extent.length;
  }
  std::ranges::stable_sort(uses, {}, &LayerUse::live);
  return uses;
}

// Runs of small neighbouring extents whose joining saves at least `excess` extents, the densest first.
std::vector<Range> fragmented_ranges(const std::vector<Extent>& extents, std::size_t excess) {
  struct Run {
    Range range;
    std::size_t saving;
  };
  for (std::uint64_t window = 16 * kPageBytes;; window *= 2) {
    std::vector<Run> runs;
    for (std::size_t first = 0, last = 0; first < extents.size(); first = last + 1) {
      last = first;
      while (last + 1 < extents.size() && extents[last + 1].end() - extents[first].start <= window) ++last;
      runs.push_back({{extents[first].start, extents[last].end() - extents[first].start}, last - first});
    }
    std::ranges::stable_sort(runs, std::greater{}, &Run::saving);
    std::vector<Range> chosen;
    std::size_t saved = 0;
    for (const Run& run : runs) {
      chosen.push_back(run.range);
      saved += run.saving;
      if (saved >= excess) return chosen;
    }
  }
}

}  // namespace

std::vector<Range> plan_compaction(const ExtentMap& map, const ChainLimits& limits) {
  const std::vector<Extent> extents = map.extents();
  std::vector<Range> ranges;
  if (extents.size() > limits.extents) ranges = fragmented_ranges(extents, extents.size() - limits.extents * 3 / 4);

  const std::vector<LayerUse> uses = least_used_first(extents);
  std::uint64_t waste = 0;
  for (const LayerUse& use : uses) waste += use.mostly_dead() ? use.layer->size() - use.live : 0;
  const bool too_many = uses.size() + (ranges.empty() ? 0 : 1) > limits.layers;

  std::set<const Layer*> absorbed;
  for (const LayerUse& use : uses)
    if ((too_many && uses.size() - absorbed.size() > limits.layers * 3 / 4) ||
        (waste > limits.waste && use.mostly_dead()))
      absorbed.insert(use.layer);
  for (const Extent& extent : extents)
    if (absorbed.contains(extent.layer.get())) ranges.push_back({extent.start, extent.length});
  return coalesce(std::move(ranges));
}

void rewrite(ExtentMap& map, const std::vector<Range>& ranges, const std::shared_ptr<Layer>& draft) {
  std::vector<char> buffer(256 * kPageBytes);
  for (const Range& range : ranges) {
    const std::uint64_t offset = draft->size();
    for (std::uint64_t done = 0; done < range.length; done += buffer.size()) {
      const std::size_t length = std::min<std::uint64_t>(buffer.size(), range.length - done);
      map.read({buffer.data(), length}, range.start + done);
      draft->append({buffer.data(), length});
    }
    map.assign({range, draft, offset});
  }
}

}  // namespace tercet::sandbox
