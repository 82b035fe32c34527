#pragma once

#include <climits>
#include <cstdint>

#include "tercet/ep/plan.h"

// The planner is written once, and compiled for the CPU and the GPU. It uses only integers, so their plans are equal.
#ifdef __CUDACC__
#define TERCET_PORTABLE __host__ __device__ inline
#else
#define TERCET_PORTABLE inline
#endif

// A GPU thread waits for each round of loads, so it must have many in a round.
#ifdef __CUDA_ARCH__
#define TERCET_UNROLL_LOADS _Pragma("unroll 8")
#else
#define TERCET_UNROLL_LOADS
#endif

namespace tercet::ep {

inline constexpr int kMaxTopK = 32;
inline constexpr std::int64_t kMillion = 1'000'000;

template <class Integer>
TERCET_PORTABLE Integer ceil_div(Integer value, Integer unit) {
  return (value + unit - 1) / unit;
}

/// From `first` up to but without `last`. By default it is everything.
struct Span {
  int first = 0;
  int last = INT_MAX;

  TERCET_PORTABLE bool has(int index) const { return index >= first && index < last; }
  TERCET_PORTABLE int clamp(int index) const {
    return index < first ? first : (index < last ? index : last);  // NOLINT(*-nested-conditional-operator)
  }
  /// How much of it lies below `end`.
  TERCET_PORTABLE int size_below(std::int64_t end) const { return clamp(static_cast<int>(end)) - first; }
};

/// What the ranks of a group agree on.
struct Geometry {
  int ranks = 1;
  int experts = 1;
  int top_k = 1;
  int padding = 1;    ///< each expert's rows are padded to a multiple of this
  int rows = 0;       ///< of a rank's receive buffer
  int tolerance = 0;  ///< in millionths

  /// The most experts that a rank is home to, and the number of its slots for copies.
  TERCET_PORTABLE int homed() const { return ceil_div(experts, ranks); }
  /// A rank's rows are in segments: one for each of its own experts, then one for each slot.
  TERCET_PORTABLE int segments() const { return 2 * homed(); }
  TERCET_PORTABLE int home(int expert) const { return expert / homed(); }
  TERCET_PORTABLE int first_expert(int rank) const { return rank * homed() < experts ? rank * homed() : experts; }
  TERCET_PORTABLE int own_experts(int rank) const { return first_expert(rank + 1) - first_expert(rank); }

  /// The most pairs that one rank may get, out of `pairs` in the group. It never falls as `pairs` grows.
  TERCET_PORTABLE std::int64_t limit(std::int64_t pairs) const {
    const auto even = ceil_div<std::int64_t>(pairs, ranks);
    const std::int64_t tolerated = pairs * (kMillion + tolerance) / (kMillion * ranks);
    return tolerated < even ? even : (tolerated < pairs ? tolerated : pairs);  // NOLINT(*-nested-conditional-operator)
  }
};

/// Checks the limits, and sizes the receive buffer for ranks that each hold at most `tokens`.
Geometry make_geometry(std::int64_t ranks, std::int64_t experts, std::int64_t tokens, std::int64_t top_k,
                       std::int64_t padding, double tolerance);

}  // namespace tercet::ep
