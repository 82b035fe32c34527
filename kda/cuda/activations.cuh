#pragma once

#include "cuda/params.h"
#include "cuda/ptx/elements.cuh"
#include "cuda/ptx/functions.cuh"

// The gate, beta and norm functions that the kernels fuse, and their derivatives.

namespace tercet::kda::cuda {

/// sigmoid'(x ln 2), without the cancellation of s (1 - s).
__device__ __forceinline__ float sigmoid2_slope(float x) {
  const float small = fast_exp2(-fabsf(x));
  const float large = fast_reciprocal(1 + small);
  return small * large * large;
}

/// log2(1 + 2^x). The series keeps a slow gate's relative precision, which 1 + small would round away.
__device__ __forceinline__ float softplus2(float x) {
  const float small = fast_exp2(-fabsf(x));
  const float series = small * (kLog2E + small * (-kLog2E / 2 + small * (kLog2E / 3)));
  return fmaxf(x, 0) + (small < 0x1p-5F ? series : fast_log2(1 + small));
}

__device__ __forceinline__ float load_or_zero(const VectorTensor& vector, int64_t index) {
  return vector.data == nullptr ? 0 : load_float(vector.data, vector.dtype, index * vector.stride);
}

/// One head's gate, as log2(decay) = gain * shape(g * slope + offset), where the offset is dt_bias * slope.
struct HeadGate {
  Gate form;
  float gain = kLog2E;
  float slope = 1;

  __device__ HeadGate(const Operands& operands, int head) : form(operands.gate) {
    const float rate = expf(load_or_zero(operands.a_log, head));
    if (form == Gate::softplus) gain = -rate, slope = kLog2E;
    if (form == Gate::bounded) gain = operands.lower_bound * kLog2E, slope = rate * kLog2E;
  }

  __device__ float offset(const Operands& operands, int64_t channel_of_all_heads) const {
    return form == Gate::precomputed ? 0 : slope * load_or_zero(operands.dt_bias, channel_of_all_heads);
  }

  static __device__ __forceinline__ float shape(Gate form, float x) {
    return form == Gate::bounded ? sigmoid2(x) : form == Gate::softplus ? softplus2(x) : x;
  }

  __device__ __forceinline__ float decay(float x) const { return fast_exp2(gain * shape(form, x)); }

  /// The derivatives of the natural log of the decay at x = g * slope + offset, by g and by A_log.
  __device__ __forceinline__ float2 derivatives(float x) const {
    if (form == Gate::softplus) return {gain * sigmoid2(x), gain * kLn2 * softplus2(x)};
    if (form == Gate::precomputed) return {1, 0};
    const float by_x = gain * kLn2 * kLn2 * sigmoid2_slope(x);
    return {by_x * slope, by_x * x};
  }
};

__device__ __forceinline__ float activate_beta(Beta form, float raw) {
  return form == Beta::precomputed ? raw : (form == Beta::sigmoid ? 1 : 2) * sigmoid2(raw * kLog2E);
}

__device__ __forceinline__ float beta_derivative(Beta form, float raw) {
  return form == Beta::precomputed ? 1 : (form == Beta::sigmoid ? 1 : 2) * sigmoid2_slope(raw * kLog2E);
}

/// What q or k is multiplied by, given the sum of its squares.
__device__ __forceinline__ float norm_factor(const Operands& operands, float squares) {
  return operands.normalize_qk ? rsqrtf(squares + 1e-6F) : 1;
}

}  // namespace tercet::kda::cuda
