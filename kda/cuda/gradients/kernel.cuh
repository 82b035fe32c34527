#pragma once

#include "cuda/gradients/across_runs.cuh"
#include "cuda/gradients/span.cuh"
#include "cuda/gradients/token_rows.cuh"
#include "cuda/gradients/totals.cuh"
#include "cuda/gradients/value_sums.cuh"
#include "cuda/gradients/within_runs.cuh"

// The gradients of a span's inputs, given the state before it and the state's gradient after it. Spans are now
// independent: a block takes one span of one key head, and goes through that head's value heads in order.

namespace tercet::kda::cuda {

template <class Variant>
__device__ __forceinline__ void differentiate(const GradientParams& params, SpanStorage<Variant>& storage,
                                              const Span& span) {
  constexpr int kKeySize = Variant::kKeySize;
  const Operands& operands = params.operands;
  const int thread = threadIdx.x;

  const TokenRows<Variant> rows(params, storage, span);
  ValueSums<Variant> sums(params, storage, span);
  const uint32_t beta_bits = rows.start_loads();
  sums.start_loads();
  const HeadGate gate(operands, span.head);
  if (thread < kKeySize) storage.gate_offset[thread] = gate.offset(operands, int64_t{span.head} * kKeySize + thread);
  rows.finish_loads(beta_bits);
  __syncthreads();

  StateTerms<SpanStorage<Variant>::kRuns> terms{};
  sums.multiply_token_pairs();
  sums.multiply_by_states(terms);
  AcrossRuns<Variant> across(operands, storage, span, terms);
  across.decay_operands(gate);
  __syncthreads();

  across.store_terms();
  __syncthreads();

  WithinRuns<Variant>(operands, storage, span).run(gate);
  __syncthreads();

  TokenRows<Variant>(params, storage, span).store_gradients();
  if (thread < kKeySize) {
    const float2 first = storage.channels.gate_sums[0][thread], second = storage.channels.gate_sums[1][thread];
    store_gate_partials<kKeySize>(params, span.slot, span.head, first.x + second.x, first.y + second.y);
  }
}

template <class Variant>
__global__ void __launch_bounds__(SpanStorage<Variant>::kThreads, 512 / SpanStorage<Variant>::kThreads)
    span_gradients_kernel(const __grid_constant__ GradientParams params) {
  using Storage = SpanStorage<Variant>;
  extern __shared__ uint4 gradient_memory[];
  const Operands& operands = params.operands;
  const int key_heads = operands.value_heads / operands.values_per_key_head;
  Span span;
  span.key_head = blockIdx.x % key_heads;
  span.slot = blockIdx.x / key_heads;
  const Segment sequence = sequence_of_span_slot<Storage::kTokens>(operands, span.slot);
  const int index = span.slot - first_span_slot<Storage::kTokens>(operands, sequence);
  const bool is_wasted = index < 0 || index >= spans_in<Storage::kTokens>(sequence.length);
  span.batch = sequence.batch;
  span.first_token = sequence.start + (is_wasted ? 0 : index * Storage::kTokens);
  span.tokens = min(sequence.start + sequence.length - span.first_token, Storage::kTokens);
#pragma unroll 1
  for (span.member = 0; span.member < operands.values_per_key_head; ++span.member) {
    span.head = span.key_head * operands.values_per_key_head + span.member;
    if (is_wasted) {
      if (threadIdx.x < Variant::kKeySize) store_gate_partials<Variant::kKeySize>(params, span.slot, span.head, 0, 0);
      continue;
    }
    if (span.member > 0) __syncthreads();
    differentiate<Variant>(params, *reinterpret_cast<Storage*>(gradient_memory), span);
  }
}

template <class Variant>
cudaError_t launch_span_gradients(const GradientParams& params, cudaStream_t stream) {
  using Storage = SpanStorage<Variant>;
  static_assert(sizeof(Storage) <= kLeastSharedBytes, "every supported GPU runs this kernel");
  const Operands& operands = params.operands;
  const auto kernel = span_gradients_kernel<Variant>;
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage));
  if (status != cudaSuccess) return status;
  const int blocks = params.span_slots * (operands.value_heads / operands.values_per_key_head);
  if (blocks > 0) kernel<<<blocks, Storage::kThreads, sizeof(Storage), stream>>>(params);
  if (params.gate_partials != nullptr || operands.cu_seqlens.data != nullptr) {
    gradient_totals_kernel<Variant><<<operands.value_heads, kTotalsThreads, 0, stream>>>(params);
  }
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
