#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "plan/geometry.h"

// What ranks that map each other's memory keep in it, on the CPU and on GPUs. python/tercet/ep/_protocol.py mirrors it.

namespace tercet::ep {

/// The same array on every rank. Rank r's lies r * stride bytes after rank 0's.
template <class T>
struct Peers {
  T* first = nullptr;
  std::int64_t stride = 0;

  TERCET_PORTABLE T* operator[](int rank) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + rank * stride);
  }
};

/// A rank arrives at a barrier with a tag, which says what it is doing. The low bits name the call, and the others are
/// a digest of the arguments that all ranks must share.
inline constexpr std::uint32_t kCallBits = 4;
inline constexpr std::uint32_t kRefusalTag = 0;   ///< it will not make this call, and its note says why
inline constexpr std::uint32_t kFarewellTag = 1;  ///< it will make no more calls

using Note = std::array<char, 192>;

/// A rank is never more than one barrier ahead of another, so whatever others read comes in two copies, used in turn.
struct Header {
  std::array<std::array<std::uint64_t, kMaxRanks>, 2> arrivals;  ///< the barrier's number, then the tag
  std::array<Note, 2> notes;
  // The counters are here and not on the host, so that a CUDA graph can be replayed.
  std::uint32_t barriers;
  std::uint32_t plans;
  std::uint32_t doorbell;  ///< the futex that a process sleeps on
  std::uint32_t broken;    ///< once set, the kernels that are already queued touch nothing that peers wrote
};

enum class Fault : std::int32_t { none, missing, refused, left, mismatch };  // NOLINT(performance-enum-size)

/// In host memory, where it is read without waiting for the GPU. `fault` and `bad_id_found` are written last.
struct Report {
  Fault fault;
  std::int32_t bad_id_found;
  std::int32_t rank;
  std::uint32_t our_tag;
  std::uint32_t their_tag;
  std::int32_t bad_id_rank;
  std::int32_t bad_id_token;
  std::int32_t bad_id;
  std::int32_t plan_is_even;  ///< a cluster's plan needed more slots than there are
  std::array<std::uint8_t, kMaxRanks> missing;
  Note note;
};

/// After its counts, each rank's row has its first bad id's token plus one (or zero), and that id.
inline constexpr int kCountTrailer = 2;

struct Barrier {
  int ranks = 1;
  int rank = 0;
  Peers<Header> headers;
  Report* report = nullptr;
  std::uint32_t tag = kRefusalTag;
  const int* plan_stamp = nullptr;  ///< if the call has a plan, which is then part of the tag
  std::int64_t timeout_ns = 0;
  Note note{};

  TERCET_PORTABLE Header& own() const { return *headers[rank]; }
  TERCET_PORTABLE std::uint32_t full_tag() const {
    return plan_stamp == nullptr ? tag : tag + (static_cast<std::uint32_t>(*plan_stamp) << kCallBits);
  }
  /// Where `source` tells `target` of its arrival.
  TERCET_PORTABLE std::uint64_t& mailbox(int target, int source, std::uint32_t number) const {
    return headers[target]->arrivals[number % 2][source];
  }
};

TERCET_PORTABLE std::uint64_t arrival(std::uint32_t number, std::uint32_t tag) {
  return (std::uint64_t{number} << 32U) | tag;
}
TERCET_PORTABLE std::uint32_t number_of(std::uint64_t arrival) { return static_cast<std::uint32_t>(arrival >> 32U); }
TERCET_PORTABLE std::uint32_t tag_of(std::uint64_t arrival) { return static_cast<std::uint32_t>(arrival); }

/// What went wrong at a barrier, given each rank's last arrival. It writes all of the report but the fault itself.
TERCET_PORTABLE Fault judge(const Barrier& barrier, std::uint32_t number, const std::uint64_t* arrivals) {
  const std::uint32_t ours = tag_of(arrivals[barrier.rank]);
  const auto first = [&](auto matches) {
    int rank = 0;
    while (rank < barrier.ranks && !matches(arrivals[rank])) ++rank;
    return rank;
  };
  if (first([&](std::uint64_t word) { return word != arrival(number, ours); }) == barrier.ranks) return Fault::none;

  Report& report = *barrier.report;
  const auto blame = [&](auto matches) {
    report.rank = first(matches);
    return report.rank < barrier.ranks;
  };
  report.our_tag = ours;
  if (blame([&](std::uint64_t word) { return word == arrival(number, kFarewellTag); })) return Fault::left;
  if (blame([&](std::uint64_t word) { return number_of(word) != number; })) {
    for (int rank = 0; rank < barrier.ranks; ++rank) report.missing[rank] = number_of(arrivals[rank]) != number ? 1 : 0;
    return Fault::missing;
  }
  if (blame([&](std::uint64_t word) { return tag_of(word) == kRefusalTag; })) {
    report.note = barrier.headers[report.rank]->notes[number % 2];
    return Fault::refused;
  }
  blame([&](std::uint64_t word) { return tag_of(word) != ours; });
  report.their_tag = tag_of(arrivals[report.rank]);
  return Fault::mismatch;
}

/// Writes all but `bad_id_found`, and returns it. Every rank sees every rank's counts, so all report the same id.
TERCET_PORTABLE bool describe_bad_id(const Geometry& geometry, const int* counts, Report& report) {
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    const int* trailer = counts + std::int64_t{rank} * (geometry.experts + kCountTrailer) + geometry.experts;
    if (trailer[0] == 0) continue;
    report.bad_id_rank = rank;
    report.bad_id_token = trailer[0] - 1;
    report.bad_id = trailer[1];
    return true;
  }
  return false;
}

}  // namespace tercet::ep
