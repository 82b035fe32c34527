#include "snapshot/extents.h"

#include <algorithm>
#include <numeric>

#include "remote/transfers.h"

namespace tercet::sandbox {
namespace {

Extent cut(const Extent& extent, std::uint64_t start, std::uint64_t end) {
  return {{start, end - start}, extent.layer, extent.offset + (start - extent.start)};
}

}  // namespace

std::vector<Range> coalesce(std::vector<Range> ranges, std::size_t most) {
  std::ranges::sort(ranges, {}, &Range::start);
  std::vector<Range> joined;
  for (const Range& range : ranges) {
    if (joined.empty() || range.start > joined.back().end())
      joined.push_back(range);
    else
      joined.back().length = std::max(joined.back().end(), range.end()) - joined.back().start;
  }
  if (joined.size() <= most) return joined;

  // Gap i lies before range i. The widest ones stay open.
  std::vector<std::size_t> gaps(joined.size() - 1);
  std::iota(gaps.begin(), gaps.end(), 1);
  std::ranges::stable_sort(gaps, std::greater{}, [&](std::size_t i) { return joined[i].start - joined[i - 1].end(); });
  gaps.resize(most - 1);
  std::ranges::sort(gaps);
  gaps.push_back(joined.size());

  std::vector<Range> result;
  std::size_t first = 0;
  for (const std::size_t next : gaps) {
    result.push_back({joined[first].start, joined[next - 1].end() - joined[first].start});
    first = next;
  }
  return result;
}

void ExtentMap::split_at(std::uint64_t position) {
  auto after = by_start_.lower_bound(position);
  if (after == by_start_.begin()) return;
  Extent& before = std::prev(after)->second;
  if (before.end() <= position) return;
  by_start_.emplace_hint(after, position, cut(before, position, before.end()));
  before.length = position - before.start;
}

void ExtentMap::join_at(std::uint64_t position) {
  const auto after = by_start_.find(position);
  if (after == by_start_.end() || after == by_start_.begin()) return;
  Extent& before = std::prev(after)->second;
  const Extent& next = after->second;
  if (before.end() != position || before.layer != next.layer || before.offset + before.length != next.offset) return;
  before.length += next.length;
  by_start_.erase(after);
}

void ExtentMap::assign(const Extent& extent) {
  if (extent.length == 0) return;
  split_at(extent.start);
  split_at(extent.end());
  const auto after = by_start_.erase(by_start_.lower_bound(extent.start), by_start_.lower_bound(extent.end()));
  by_start_.emplace_hint(after, extent.start, extent);
  join_at(extent.end());
  join_at(extent.start);
}

void ExtentMap::overlay(const ExtentMap& newer) {
  for (const auto& [start, extent] : newer.by_start_) assign(extent);
}

std::vector<Extent> ExtentMap::slice(Range range) const {
  auto next = by_start_.upper_bound(range.start);
  if (next != by_start_.begin() && std::prev(next)->second.end() > range.start) --next;
  std::vector<Extent> found;
  for (; next != by_start_.end() && next->first < range.end(); ++next) {
    const Extent& extent = next->second;
    found.push_back(cut(extent, std::max(extent.start, range.start), std::min(extent.end(), range.end())));
  }
  return found;
}

std::vector<Extent> ExtentMap::extents_not_in(const ExtentMap& other) const {
  std::vector<Extent> absent;
  auto theirs = other.by_start_.begin();
  for (const auto& [start, ours] : by_start_) {
    while (theirs != other.by_start_.end() && theirs->second.end() < ours.end()) ++theirs;
    if (theirs == other.by_start_.end() || theirs->first > start || theirs->second.layer != ours.layer ||
        theirs->second.offset + (start - theirs->first) != ours.offset)
      absent.push_back(ours);
  }
  return absent;
}

std::set<std::shared_ptr<Layer>> ExtentMap::layers() const {
  std::set<std::shared_ptr<Layer>> found;
  for (const auto& [start, extent] : by_start_) found.insert(extent.layer);
  return found;
}

void ExtentMap::read(std::span<char> into, std::uint64_t start) const {
  read_extents(slice({start, into.size()}), into, start);
}

void read_extents(const std::vector<Extent>& slice, std::span<char> into, std::uint64_t start,
                  const std::stop_token& stop) {
  std::uint64_t filled = 0;
  for (const Extent& extent : slice) {
    std::ranges::fill(into.subspan(filled, extent.start - start - filled), '\0');
    extent.layer->read(into.subspan(extent.start - start, extent.length), extent.offset, stop);
    filled = extent.end() - start;
  }
  std::ranges::fill(into.subspan(filled), '\0');
}

void verify_extents(const std::vector<Extent>& extents) {
  std::map<const Layer*, std::vector<Range>> by_layer;
  for (const Extent& extent : extents) by_layer[extent.layer.get()].push_back({extent.offset, extent.length});
  std::vector<const Layer*> lacking;
  for (const auto& [layer, ranges] : by_layer) {
    if (layer->may_need_fetching(ranges))
      lacking.push_back(layer);
    else
      layer->verify(ranges);
  }
  transfer_in_parallel(lacking.size(), [&](std::size_t i) { lacking[i]->verify(by_layer.at(lacking[i])); });
}

}  // namespace tercet::sandbox
