#pragma once

#include <cuda_bf16.h>

namespace tercet::ep::cuda {

/// Elements that a thread loads or stores at once.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;
  T values[kCount];
};

template <class Packed>
struct Sum {
  float values[Packed::kSize] = {};

  __device__ __forceinline__ void add(Packed pack) {
#pragma unroll
    for (int i = 0; i < Packed::kSize; ++i) values[i] += float(pack.values[i]);
  }

  __device__ __forceinline__ Packed rounded() const {
    Packed pack;
#pragma unroll
    for (int i = 0; i < Packed::kSize; ++i) pack.values[i] = values[i];
    return pack;
  }
};

/// Copying a struct of bfloat16 would take one instruction for each.
template <class Packed>
__device__ __forceinline__ Packed load(const Packed* from) {
  if constexpr (sizeof(Packed) == sizeof(uint4)) {
    const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(from));
    return *reinterpret_cast<const Packed*>(&bits);
  } else {
    return *from;
  }
}

template <class Packed>
__device__ __forceinline__ void store(Packed* to, Packed pack) {
  if constexpr (sizeof(Packed) == sizeof(uint4)) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(&pack);
  } else {
    *to = pack;
  }
}

}  // namespace tercet::ep::cuda
