#include "plan/geometry.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

namespace tercet::ep {
namespace {

constexpr std::int64_t kMaxPadding = 4096;
constexpr std::int64_t kMaxGroupRows = std::int64_t{1} << 30;  // a link holds a row and a flag in 31 bits

int within(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) {
    throw std::invalid_argument(std::string(name) + " must be from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", not " + std::to_string(value));
  }
  return static_cast<int>(value);
}

int millionths(double tolerance) {
  if (std::isnan(tolerance) || tolerance < 0) {
    throw std::invalid_argument("tolerance must be a fraction such as 0.02, and not negative");
  }
  // Past kMaxRanks one rank may take everything. The addend keeps 0.29, which is stored as 0.2899..., at 290,000.
  return static_cast<int>(std::floor(std::min<double>(tolerance, kMaxRanks) * kMillion + 1e-6));
}

}  // namespace

Geometry make_geometry(std::int64_t ranks, std::int64_t experts, std::int64_t tokens, std::int64_t top_k,
                       std::int64_t padding, double tolerance) {
  Geometry geometry{.ranks = within("the number of ranks", ranks, 1, kMaxRanks),
                    .experts = within("the number of experts", experts, 1, kMaxExperts),
                    .top_k = within("the number of experts for each token", top_k, 1, kMaxTopK),
                    .padding = within("token_padding", padding, 1, kMaxPadding),
                    .tolerance = millionths(tolerance)};
  const std::int64_t pairs = within("the number of tokens", tokens, 0, kMaxGroupRows) * top_k * ranks;
  // No rank gets more pairs than the limit, and each of its segments wastes less than one unit of padding.
  const std::int64_t most = geometry.limit(std::min(pairs, kMaxGroupRows)) + geometry.segments() * (padding - 1);
  const std::int64_t rows = ceil_div(most, padding) * padding;
  if (rows * ranks >= kMaxGroupRows) {
    throw std::invalid_argument("the receive buffers of all ranks must hold fewer than 2^30 rows together");
  }
  geometry.rows = static_cast<int>(rows);
  return geometry;
}

}  // namespace tercet::ep
