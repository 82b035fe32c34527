#pragma once

#include "transport/steps.h"

namespace tercet::ep::cpu {

void run(const CountPairs& step);
void run(const PlacePairs& step);
void run(const ScatterRows& step);
void run(const ExpandRows& step);
void run(const FoldRows& step);
void run(const GatherRows& step);
void run(const LendExperts& step);
void run(const CollectGradients& step);
void run(const ClearSlots& step);

// A barrier is in three parts, so that the caller can handle signals while it waits.

/// Every peer must have reached the barrier before this one.
void arrive(const Barrier& barrier);
/// Whether waiting longer than `timeout_ns` is needless: all peers have arrived, or one has left.
bool wait_for_peers(const Barrier& barrier);
/// Fills in the report. If ranks are missing, it tells them that this one has left.
void conclude(const Barrier& barrier);

}  // namespace tercet::ep::cpu
