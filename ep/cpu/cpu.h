#pragma once

#include <cstdint>

#include "transport/steps.h"

namespace tercet::ep::cpu {

void run(const CountPairs& step);
void run(const PlacePairs& step);
void run(const ExpandRows& step);
void run(const FoldRows& step);
void run(const ClearSlots& step);

// These return the bytes of rows or of experts that they wrote or read in other ranks' memory.

std::int64_t run(const ScatterRows& step);
std::int64_t run(const GatherRows& step);
std::int64_t run(const LendExperts& step);
std::int64_t run(const CollectGradients& step);

// A barrier is in three parts, so that the caller can handle signals while it waits.

/// Every peer must have reached the barrier before this one.
void arrive(const Barrier& barrier);
/// Whether waiting longer than `timeout_ns` is needless: all peers have arrived, or one has left.
bool wait_for_peers(const Barrier& barrier);
/// Fills in the report. If ranks are missing, it tells them that this one has left.
void conclude(const Barrier& barrier);

}  // namespace tercet::ep::cpu
