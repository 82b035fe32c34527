#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "snapshot/layer.h"

namespace tercet::sandbox {

// Sorts and joins ranges, then closes the smallest gaps until at most `most` are left.
std::vector<Range> coalesce(std::vector<Range> ranges, std::size_t most = SIZE_MAX);

// Says that a range of memory or disk is found at `offset` in a layer.
struct Extent : Range {
  std::shared_ptr<Layer> layer;
  std::uint64_t offset = 0;

  bool operator==(const Extent&) const = default;
};

// Where every byte of an address space is. What no extent covers is zero. Neighbours that continue each other are one.
class ExtentMap {
 public:
  void assign(const Extent& extent);
  void overlay(const ExtentMap& newer);

  std::vector<Extent> slice(Range range) const;  // in order, and cut to the range
  std::vector<Extent> extents() const { return slice({0, UINT64_MAX}); }
  std::vector<Extent> extents_not_in(const ExtentMap& other) const;
  std::set<std::shared_ptr<Layer>> layers() const;
  std::size_t size() const { return by_start_.size(); }
  void read(std::span<char> into, std::uint64_t start) const;

 private:
  void split_at(std::uint64_t position);
  void join_at(std::uint64_t position);

  std::map<std::uint64_t, Extent> by_start_;
};

void read_extents(const std::vector<Extent>& slice, std::span<char> into, std::uint64_t start,
                  const std::stop_token& stop = {});
// Layer::verify() for each. What has to be fetched is fetched side by side, in few requests.
void verify_extents(const std::vector<Extent>& extents);

}  // namespace tercet::sandbox
