#include "manager/step_budget.h"

#include <algorithm>
#include <set>

#include "manager/catalog.h"

namespace tercet::sandbox {

LayerSizes layer_sizes(Catalog& catalog, LayerStore& store, const std::string& snapshot) try {
  LayerSizes sizes;
  for (const auto& layer : store.open_all(catalog.open(snapshot, store).layers)) sizes[layer->name()] = layer->size();
  return sizes;
} catch (const Error& error) {
  if (error.fault() != Fault::corrupt && error.fault() != Fault::not_found) throw;
  return {};
}

std::vector<std::string> StepBudget::excess(const std::vector<SourceRecord>& newest_first) {
  if (std::ranges::none_of(newest_first, &SourceRecord::is_cached_step)) return {};
  std::map<std::string, LayerSizes> earlier = std::exchange(measured_, {});
  std::set<std::string> kept;
  const auto keep = [&](const SourceRecord& source) {
    for (const auto& [name, size] : measured_.at(source.snapshot)) kept.insert(name);
  };
  for (const SourceRecord& source : newest_first) {
    measured_.insert(earlier.extract(source.snapshot));
    if (!measured_.contains(source.snapshot)) measured_.emplace(source.snapshot, measure_(source.snapshot));
    if (!source.is_cached_step()) keep(source);
  }

  std::vector<std::string> ids;
  std::uint64_t left = bytes_;
  for (const SourceRecord& source : newest_first) {
    std::uint64_t own = 0;
    for (const auto& [name, size] : measured_.at(source.snapshot)) own += kept.contains(name) ? 0 : size;
    if (own > left) {
      ids.push_back(source.info.id);
      continue;
    }
    left -= own;
    keep(source);
  }
  return ids;
}

}  // namespace tercet::sandbox
