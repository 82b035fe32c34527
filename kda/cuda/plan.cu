// Lists the segments of more than a few sequences. It runs on the device, where the boundaries are.

#include "cuda/launch.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

namespace tercet::kda::cuda {
namespace {

constexpr int kPlanThreads = 512;

/// Segments are sorted into classes of length, sixteen to a doubling, the longest first.
constexpr int kClasses = kPlanThreads;

__device__ int class_of(int chunks) {
  const auto top_bits = [](float number) { return static_cast<int>(__float_as_uint(number) >> 19); };
  return kClasses - 1 - (top_bits(chunks + 1.0F) - top_bits(1));
}

/// Returns the sum over the earlier threads, and gives the whole block's in `total`.
__device__ int64_t sum_before(int64_t value, int64_t& total) {
  __shared__ int64_t of_warps[kPlanThreads / kWarpSize];
  const int64_t through = running_sum(value);
  __syncthreads();
  if (lane_index() == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = through;
  __syncthreads();
  int64_t before = through - value;
  total = 0;
  for (int warp = 0; warp < kPlanThreads / kWarpSize; ++warp) {
    total += of_warps[warp];
    if (warp < threadIdx.x / kWarpSize) before += of_warps[warp];
  }
  return before;
}

template <class Visit>
__device__ void for_own_sequences(const Operands& operands, Visit visit) {
  for (int sequence = threadIdx.x; sequence < operands.sequences; sequence += kPlanThreads) {
    visit(segment_of_sequence(operands, sequence));
  }
}

__device__ void mark_unused(const SegmentList& list, int used) {
  for (int i = used + threadIdx.x; i < list.size; i += kPlanThreads) list.entries[i] = Segment{};
}

/// One block. Blocks start in the order of their indices, so listing the longest segments first balances the chip.
/// The atomics only decide where in a list a segment stands, which changes no result.
__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ PlanParams params) {
  __shared__ int next_of_class[kClasses];
  __shared__ int next_piece;
  next_of_class[threadIdx.x] = 0;
  if (threadIdx.x == 0) next_piece = 0;

  int64_t own_chunks = 0, batch_chunks, segments;
  for_own_sequences(params.operands, [&](const Segment& sequence) { own_chunks += sequence.chunks(); });
  sum_before(own_chunks, batch_chunks);
  const Plan& plan = params.segments.plan;
  const auto split_of = [&](const Segment& sequence) { return plan.split(sequence.chunks(), batch_chunks); };

  for_own_sequences(params.operands, [&](const Segment& sequence) {
    const Split split = split_of(sequence);
    atomicAdd(&next_of_class[class_of(split.piece_chunks)], split.pieces);
  });
  __syncthreads();
  next_of_class[threadIdx.x] = sum_before(next_of_class[threadIdx.x], segments);
  __syncthreads();

  for_own_sequences(params.operands, [&](const Segment& sequence) {
    const Split split = split_of(sequence);
    const bool is_listed = plan.summaries(split) > 0;
    const int first = atomicAdd(&next_of_class[class_of(split.piece_chunks)], split.pieces);
    const int first_slot = is_listed ? atomicAdd(&next_piece, split.pieces) : 0;
    for (int piece = 0; piece < split.pieces; ++piece) {
      const Segment segment = piece_of(sequence, split, piece, first_slot);
      params.segments.entries[first + piece] = segment;
      if (is_listed) params.pieces.entries[segment.piece_slot] = segment;
    }
  });
  __syncthreads();
  mark_unused(params.segments, segments);
  mark_unused(params.pieces, next_piece);
}

/// One block. Unlike checkpoints, intermediate states have no gaps between sequences, which takes a prefix sum.
__global__ void __launch_bounds__(kPlanThreads)
    number_intermediates_kernel(const __grid_constant__ Operands operands, int interval, int64_t* firsts) {
  int64_t earlier = 0, total;
  for (int first = 0; first < operands.sequences; first += kPlanThreads, earlier += total) {
    const int sequence = first + threadIdx.x;
    const bool exists = sequence < operands.sequences;
    const int own = exists ? (segment_of_sequence(operands, sequence).chunks() + interval - 1) / interval : 0;
    const int64_t before = earlier + sum_before(own, total);
    if (exists) firsts[sequence] = before;
  }
}

}  // namespace

cudaError_t launch_plan(const PlanParams& params, cudaStream_t stream) {
  plan_kernel<<<1, kPlanThreads, 0, stream>>>(params);
  return cudaGetLastError();
}

cudaError_t launch_number_intermediates(const ScanParams& params, cudaStream_t stream) {
  number_intermediates_kernel<<<1, kPlanThreads, 0, stream>>>(params.operands, params.chunks_per_intermediate,
                                                              params.first_intermediates);
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
