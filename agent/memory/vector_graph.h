#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace tercet::agent {

// An HNSW graph over unit vectors, which it holds in 8 bits a dimension. For one thread at a time.
class VectorGraph {
 public:
  explicit VectorGraph(std::size_t dimensions);
  // hnswlib trusts the file: check its digest first.
  VectorGraph(std::size_t dimensions, const std::filesystem::path& saved);
  VectorGraph(const VectorGraph&) = delete;
  VectorGraph& operator=(const VectorGraph&) = delete;
  ~VectorGraph();

  // A label always stands for the same vector.
  void add(std::int64_t label, std::span<const float> vector);
  // Hides every node but these, and returns those of them that are yet to be added.
  std::vector<std::int64_t> keep_only(const std::vector<std::int64_t>& labels);
  std::size_t nodes() const;  // hidden ones too
  std::size_t hidden() const;

  // The nearest first. A small graph is searched exhaustively.
  std::vector<std::int64_t> nearest(std::span<const float> query, std::size_t count) const;
  void save(const std::filesystem::path& file) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
