#pragma once

#include <cstdint>
#include <type_traits>

#include "tercet/kda/tensor_view.h"

// The 16-bit element types, two to a register, and scalars whose type is known only at run time.

namespace tercet::kda::cuda {

template <DType kType>
struct Element {
  uint16_t bits;
};

using Half = Element<DType::float16>;
using BFloat16 = Element<DType::bfloat16>;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half>;

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    float2 wide;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

template <class T, int kPairs>
__device__ __forceinline__ void pack(const float (&values)[2 * kPairs], uint32_t (&pairs)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

template <class T, int kPairs>
__device__ __forceinline__ void unpack(const uint32_t (&pairs)[kPairs], float (&values)[2 * kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

/// What rounding `values` to `rounded` lost. A second product with it doubles a tensor-core operand's precision.
/// `remainder` may be `rounded` itself.
template <class T, int kPairs>
__device__ __forceinline__ void pack_remainder(const float (&values)[2 * kPairs], const uint32_t (&rounded)[kPairs],
                                               uint32_t (&remainder)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 kept = unpack<T>(rounded[i]);
    remainder[i] = pack<T>(values[2 * i] - kept.x, values[2 * i + 1] - kept.y);
  }
}

/// Loading is apart from `to_float` so that a warp can work while the load is in flight.
__device__ __forceinline__ uint32_t load_bits(const void* data, DType type, int64_t index) {
  return type == DType::float32 ? static_cast<const uint32_t*>(data)[index] : static_cast<const uint16_t*>(data)[index];
}

__device__ __forceinline__ float to_float(uint32_t bits, DType type) {
  if (type == DType::float16) return unpack<Half>(bits).x;
  return __uint_as_float(type == DType::bfloat16 ? bits << 16 : bits);
}

__device__ __forceinline__ float load_float(const void* data, DType type, int64_t index) {
  return to_float(load_bits(data, type, index), type);
}

__device__ __forceinline__ void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = type == DType::float16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0);
  }
}

}  // namespace tercet::kda::cuda
