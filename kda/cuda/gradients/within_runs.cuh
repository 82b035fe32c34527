#pragma once

#include "cuda/gradients/span.cuh"

// Differentiates the decays inside each run in float32, with a thread to a key channel and its 8 tokens in registers.

namespace tercet::kda::cuda {

template <class Variant>
class WithinRuns {
  using T = typename Variant::Element;
  using Storage = SpanStorage<Variant>;
  static constexpr int kKeySize = Variant::kKeySize;
  using Tokens = float[kRun];

 public:
  __device__ WithinRuns(const Operands& operands, Storage& storage, const Span& span)
      : operands_(operands), storage_(storage), channels_(storage.channels), span_(span) {}

  /// Replaces the terms with dq, dk and dg. The first two are still short of the norm's own derivative.
  __device__ __forceinline__ void run(const HeadGate& gate) {
    float2 gate_sums{};
#pragma unroll 1
    for (int run = half_; run < Storage::kRuns; run += 2) {
      const int first = run * kRun;
      Tokens x, decay, d_log_decay{};
      load_gate_arguments(gate, first, x);
      with_constant_form(gate, [&](const HeadGate& g) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) decay[i] = g.decay(x[i]);
      });
#pragma unroll
      for (int i = 0; i < kRun; ++i) decay[i] = first + i < span_.tokens ? decay[i] : 1;
      propagate(run, decay, d_log_decay);
      with_constant_form(gate, [&](const HeadGate& g) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float2 derivatives = g.derivatives(x[i]);
          const float gradient = first + i < span_.tokens ? d_log_decay[i] : 0;
          gate_sums.x += channels_.written[first + i][channel_] = gradient * derivatives.x;
          gate_sums.y += gradient * derivatives.y;
        }
      });
    }
    channels_.gate_sums[half_][channel_] = gate_sums;
  }

 private:
  static __device__ __forceinline__ float widen(const T& element) { return unpack<T>(element.bits).x; }

  __device__ __forceinline__ void load_gate_arguments(const HeadGate& gate, int first, Tokens& x) const {
    if (operands_.g.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = storage_.g.wide[first + i][channel_];
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = widen(storage_.g.narrow[first + i][channel_]);
    }
    const float offset = storage_.gate_offset[channel_];
#pragma unroll
    for (float& argument : x) argument = argument * gate.slope + offset;
  }

  /// Follows each key, and the incoming state, forward to the tokens that read it and on to the outgoing state.
  ///
  /// A token's gate gets the terms that pass through it, and no others. The usual cumulative sum of q dq - k dk adds
  /// the others and takes them away again, which leaves only rounding error where a gate is strong.
  __device__ __forceinline__ void propagate(int run, const Tokens& decay, Tokens& d_log_decay) const {
    const int first = run * kRun;
    const auto* const pairs = reinterpret_cast<const float2(*)[Storage::kPairPitch]>(
        __builtin_assume_aligned(storage_.pair(first, first), 16));
    Tokens q, k, d_q{}, d_k{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      q[i] = widen(storage_.q[first + i][channel_]), k[i] = widen(storage_.k[first + i][channel_]);
    }
#pragma unroll
    for (int j = -1; j < kRun; ++j) {
      const bool from_state = j < 0;
      const int own = max(j, 0);
      Tokens decayed;
      float carried = from_state ? 1 : k[own];
#pragma unroll
      for (int i = j + 1; i < kRun; ++i) decayed[i] = carried *= decay[i];

      float d_carried = from_state ? channels_.passing[run][channel_] : channels_.written[first + own][channel_];
#pragma unroll
      for (int i = kRun - 1; i > j; --i) {
        const float2 d_pair =
            from_state ? float2{channels_.read_by_q[first + i][channel_], channels_.read_by_k[first + i][channel_]}
                       : pairs[own][i];
        d_q[i] += d_pair.x * decayed[i];
        d_k[i] += d_pair.y * decayed[i];
        d_carried = fmaf(d_pair.x, q[i], fmaf(d_pair.y, k[i], d_carried));
        d_log_decay[i] += d_carried * decayed[i];
        d_carried *= decay[i];
      }
      if (!from_state) {
        const float d_own_score = pairs[own][own].x;
        d_q[own] += d_own_score * k[own];
        d_k[own] += d_own_score * q[own] + d_carried;
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      channels_.read_by_q[first + i][channel_] = d_q[i], channels_.read_by_k[first + i][channel_] = d_k[i];
    }
  }

  const Operands& operands_;
  Storage& storage_;
  typename Storage::Channels& channels_;
  const Span& span_;
  const int thread_ = unhoistable_thread_index();
  const int channel_ = thread_ % kKeySize;
  const int half_ = thread_ / kKeySize;
};

}  // namespace tercet::kda::cuda
