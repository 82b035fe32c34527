#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace tercet::sandbox {

class Catalog;
class LayerStore;
struct SourceRecord;

using LayerSizes = std::map<std::string, std::uint64_t>;

// Nothing for a snapshot that has gone or is damaged.
LayerSizes layer_sizes(Catalog& catalog, LayerStore& store, const std::string& snapshot);

// Keeps the cached steps of builds within a size. One thread uses it at a time.
class StepBudget {
 public:
  using Measure = std::function<LayerSizes(const std::string& snapshot)>;

  StepBudget(std::uint64_t bytes, Measure measure) : bytes_(bytes), measure_(std::move(measure)) {}

  // The ids of the steps that do not fit beside those used since. A layer counts once, and not at all if a template or
  // snapshot has it too.
  std::vector<std::string> excess(const std::vector<SourceRecord>& newest_first);

 private:
  std::uint64_t bytes_;
  Measure measure_;
  std::map<std::string, LayerSizes> measured_;  // by snapshot
};

}  // namespace tercet::sandbox
