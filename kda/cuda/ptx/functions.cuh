#pragma once

// The special-function unit.

namespace tercet::kda::cuda {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

// One special-function instruction each, good to about two units in the last place. tanh.approx would save another
// in the sigmoid, but its absolute error of 5e-4 is larger than a slow gate.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// sigmoid(x ln 2).
__device__ __forceinline__ float sigmoid2(float x) { return fast_reciprocal(1 + fast_exp2(-x)); }

}  // namespace tercet::kda::cuda
