#include "memory/vector_graph.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <mutex>
#include <unordered_map>

// The distance is ours, and hnswlib's own prefetching reads past the end of its lists.
#define NO_MANUAL_VECTORIZATION
#include <hnswlib/hnswlib.h>

#include "common/error.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kLinks = 16;
constexpr std::size_t kBuildBreadth = 128;
constexpr std::size_t kSearchBreadth = 112;
constexpr std::size_t kExhaustiveNodes = 4096;
constexpr std::size_t kFirstCapacity = 1024;

// A node is a float scale and then a byte for each dimension, padded so that the label after it is aligned.
std::size_t padded(std::size_t dimensions) { return (dimensions + 7) / 8 * 8; }

std::vector<std::int8_t> quantise(std::span<const float> vector) {
  float largest = 0;
  for (const float value : vector) largest = std::max(largest, std::abs(value));
  const float scale = largest / 127;
  std::vector<std::int8_t> node(sizeof scale + padded(vector.size()));
  std::memcpy(node.data(), &scale, sizeof scale);
  std::ranges::transform(vector, node.begin() + sizeof scale,
                         [&](float value) { return static_cast<std::int8_t>(std::lround(value / scale)); });
  return node;
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
std::int32_t dot_product(const std::int8_t* left, const std::int8_t* right, std::size_t size) {
  std::int32_t sum = 0;
  for (std::size_t index = 0; index < size; ++index) sum += left[index] * right[index];
  return sum;
}

float cosine_distance(const void* left, const void* right, const void* size) {
  float left_scale = 0;
  float right_scale = 0;
  std::memcpy(&left_scale, left, sizeof(float));
  std::memcpy(&right_scale, right, sizeof(float));
  const std::int32_t sum =
      dot_product(static_cast<const std::int8_t*>(left) + sizeof(float),
                  static_cast<const std::int8_t*>(right) + sizeof(float), *static_cast<const std::size_t*>(size));
  return 1 - left_scale * right_scale * static_cast<float>(sum);
}

class ByteSpace final : public hnswlib::SpaceInterface<float> {
 public:
  explicit ByteSpace(std::size_t dimensions) : size_(padded(dimensions)) {}
  std::size_t get_data_size() override { return sizeof(float) + size_; }
  hnswlib::DISTFUNC<float> get_dist_func() override { return cosine_distance; }
  void* get_dist_func_param() override { return &size_; }

 private:
  std::size_t size_;
};

}  // namespace

struct VectorGraph::State {
  using Graph = hnswlib::HierarchicalNSW<float>;
  explicit State(std::size_t dimensions) : space(dimensions) {}

  ByteSpace space;
  std::unique_ptr<Graph> graph;
};

VectorGraph::VectorGraph(std::size_t dimensions) : state_(std::make_unique<State>(dimensions)) {
  state_->graph = std::make_unique<State::Graph>(&state_->space, kFirstCapacity, kLinks, kBuildBreadth);
}

VectorGraph::VectorGraph(std::size_t dimensions, const std::filesystem::path& saved)
    : state_(std::make_unique<State>(dimensions)) {
  state_->graph = std::make_unique<State::Graph>(&state_->space, saved.string());
  auto& graph = *state_->graph;
  // Version 0.6 adds to this count without starting it at zero.
  graph.num_deleted_ = 0;
  for (hnswlib::tableint node = 0; node < nodes(); ++node) graph.num_deleted_ += graph.isMarkedDeleted(node) ? 1 : 0;
  graph.level_generator_.seed(nodes());
}

VectorGraph::~VectorGraph() = default;

std::size_t VectorGraph::nodes() const { return state_->graph->cur_element_count; }
std::size_t VectorGraph::hidden() const { return state_->graph->num_deleted_; }

void VectorGraph::add(std::int64_t label, std::span<const float> vector) {
  auto& graph = *state_->graph;
  if (nodes() == graph.max_elements_) graph.resizeIndex(nodes() + nodes() / 2);
  graph.addPoint(quantise(vector).data(), static_cast<hnswlib::labeltype>(label));
}

std::vector<std::int64_t> VectorGraph::keep_only(const std::vector<std::int64_t>& labels) {
  auto& graph = *state_->graph;
  std::vector<bool> is_kept(nodes());
  std::vector<std::int64_t> missing;
  for (const std::int64_t label : labels) {
    const auto found = graph.label_lookup_.find(static_cast<hnswlib::labeltype>(label));
    if (found == graph.label_lookup_.end())
      missing.push_back(label);
    else
      is_kept[found->second] = true;
  }
  for (hnswlib::tableint node = 0; node < nodes(); ++node) {
    if (is_kept[node] != graph.isMarkedDeleted(node)) continue;
    if (is_kept[node])
      graph.unmarkDeletedInternal(node);
    else
      graph.markDeletedInternal(node);
  }
  return missing;
}

std::vector<std::int64_t> VectorGraph::nearest(std::span<const float> query, std::size_t count) const {
  auto& graph = *state_->graph;
  const std::vector<std::int8_t> point = quantise(query);
  std::vector<std::pair<float, hnswlib::labeltype>> found;
  if (nodes() > kExhaustiveNodes) {
    graph.setEf(kSearchBreadth);
    found = graph.searchKnnCloserFirst(point.data(), count);
  } else {
    for (hnswlib::tableint node = 0; node < nodes(); ++node)
      if (!graph.isMarkedDeleted(node))
        found.emplace_back(cosine_distance(point.data(), graph.getDataByInternalId(node), graph.dist_func_param_),
                           graph.getExternalLabel(node));
    std::ranges::sort(found);
  }
  std::vector<std::int64_t> labels(std::min(count, found.size()));
  for (std::size_t rank = 0; rank < labels.size(); ++rank) labels[rank] = static_cast<std::int64_t>(found[rank].second);
  return labels;
}

void VectorGraph::save(const std::filesystem::path& file) const {
  auto& graph = *state_->graph;
  graph.saveIndex(file.string());
  // hnswlib does not check its writes.
  constexpr std::size_t kHeaderBytes = 96;
  std::size_t size = kHeaderBytes + nodes() * (graph.size_data_per_element_ + sizeof(unsigned));
  for (std::size_t node = 0; node < nodes(); ++node)
    size += graph.size_links_per_element_ * static_cast<std::size_t>(graph.element_levels_[node]);
  std::error_code absent;
  if (std::filesystem::file_size(file, absent) == size) return;
  std::filesystem::remove(file, absent);
  throw Error(Fault::no_space, "cannot write " + file.string() + ": the disk is full");
}

}  // namespace tercet::agent
