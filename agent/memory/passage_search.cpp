#include "memory/passage_search.h"

#include <algorithm>

#include "memory/byte_lock.h"
#include "memory/file_digest.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kUnsavedNodes = 256;
constexpr std::size_t kNodesWorthNotice = 10'000;
constexpr std::size_t kSpareCandidates = 10;  // for what rounding to 8 bits put in the wrong order

// Each is named by its digest.
std::vector<std::filesystem::path> graph_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent))
    if (entry.path().extension() == ".hnsw") files.push_back(entry.path());
  return files;
}

}  // namespace

PassageSearch::PassageSearch(PassageIndex& index, std::filesystem::path folder, std::size_t dimensions,
                             LongTermMemory::Notice notice)
    : index_(index), folder_(std::move(folder)), dimensions_(dimensions), notice_(std::move(notice)) {}

std::unique_ptr<VectorGraph> PassageSearch::load() const {
  const Fd lock = lock_byte(folder_ / "graph.lock", 0);
  for (const std::filesystem::path& file : graph_files(folder_)) {
    if (file_digest(file) == file.stem().string()) return std::make_unique<VectorGraph>(dimensions_, file);
    notice_(file.string() + " is damaged; making it again from the stored vectors");
    std::filesystem::remove(file);
  }
  return std::make_unique<VectorGraph>(dimensions_);
}

void PassageSearch::save() {
  unsaved_ = 0;
  try {
    const Fd lock = lock_byte(folder_ / "graph.lock", 0);
    const std::filesystem::path draft = folder_ / "graph.draft";
    graph_->save(draft);
    const std::filesystem::path saved = folder_ / (file_digest(draft) + ".hnsw");
    std::filesystem::rename(draft, saved);
    for (const std::filesystem::path& file : graph_files(folder_))
      if (file != saved) std::filesystem::remove(file);
  } catch (const Error& error) {
    notice_(std::string("the next start will be slower: ") + error.what());
  }
}

void PassageSearch::update() {
  const std::int64_t revision = index_.revision();
  if (revision == revision_) return;
  if (!graph_) graph_ = load();
  const std::vector<std::int64_t> labels = index_.labels_in_use();
  std::vector<std::int64_t> missing = graph_->keep_only(labels);
  // Hidden nodes still carry the search through the graph, and slow it.
  if (graph_->hidden() > kUnsavedNodes + labels.size() / 3) {
    graph_ = std::make_unique<VectorGraph>(dimensions_);
    missing = labels;
    unsaved_ = kUnsavedNodes;
  }
  if (missing.size() >= kNodesWorthNotice) notice_("linking " + std::to_string(missing.size()) + " passages");
  for (const std::int64_t label : missing)
    if (const auto stored = index_.find(label)) graph_->add(label, stored->vector);
  revision_ = revision;
  unsaved_ += missing.size();
  if (unsaved_ >= kUnsavedNodes) save();
}

std::vector<Recalled> PassageSearch::nearest(const Embedding& query, std::size_t count) {
  update();
  std::vector<Recalled> found;
  for (const std::int64_t label : graph_->nearest(query, count + kSpareCandidates)) {
    auto stored = index_.find(label);
    if (!stored) continue;
    Recalled passage{.text = std::move(stored->text), .score = similarity(query, stored->vector)};
    if (index_.locate(label, passage)) found.push_back(std::move(passage));
  }
  std::ranges::stable_sort(found, std::greater{}, &Recalled::score);
  found.resize(std::min(found.size(), count));
  return found;
}

}  // namespace tercet::agent
