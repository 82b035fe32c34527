#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "memory/passage_index.h"
#include "memory/vector_graph.h"

namespace tercet::agent {

// Keeps a graph in step with a PassageIndex, and searches the two. The graph's file only saves time: whatever it lacks
// or has too much of is put right from the index. For one thread at a time.
class PassageSearch {
 public:
  PassageSearch(PassageIndex& index, std::filesystem::path folder, std::size_t dimensions,
                LongTermMemory::Notice notice);

  void update();
  // The graph proposes, and the exact vectors decide the order.
  std::vector<Recalled> nearest(const Embedding& query, std::size_t count);

 private:
  std::unique_ptr<VectorGraph> load() const;
  void save();

  PassageIndex& index_;
  std::filesystem::path folder_;
  std::size_t dimensions_;
  LongTermMemory::Notice notice_;
  std::unique_ptr<VectorGraph> graph_;
  std::int64_t revision_ = 0;
  std::size_t unsaved_ = 0;
};

}  // namespace tercet::agent
