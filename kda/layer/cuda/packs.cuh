#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/elements.cuh"
#include "cuda/ptx/functions.cuh"
#include "layer/params.h"

// Moves neighbouring channels between memory, in packs of 16 bytes, and float registers.

namespace tercet::kda::layer::cuda {

using kda::cuda::fast_exp2;
using kda::cuda::fast_reciprocal;
using kda::cuda::kLog2E;
using kda::cuda::store_float;

template <DType kType>
using Bits = std::conditional_t<kType == DType::float32, uint32_t, uint16_t>;

template <DType kType>
inline constexpr int kPerPack = kPackBytes / sizeof(Bits<kType>);

template <int kCount>
struct Floats {
  float at[kCount];

  __device__ __forceinline__ float& operator[](int index) { return at[index]; }
  __device__ __forceinline__ float operator[](int index) const { return at[index]; }
};

template <DType kType>
using Pack = Floats<kPerPack<kType>>;

template <DType kType>
__device__ __forceinline__ Pack<kType> widen(uint4 bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  Pack<kType> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kType == DType::float32) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = kda::cuda::unpack<kda::cuda::Element<kType>>(words[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }
  return values;
}

template <DType kType>
__device__ __forceinline__ uint4 narrow(const float* values) {
  const auto word = [&](int i) {
    if constexpr (kType == DType::float32) {
      return __float_as_uint(values[i]);
    } else {
      return kda::cuda::pack<kda::cuda::Element<kType>>(values[2 * i], values[2 * i + 1]);
    }
  };
  return {word(0), word(1), word(2), word(3)};
}

/// kCount elements as they lie in memory. Widening them is a step of its own, so that many loads can be in flight.
template <DType kType, int kCount>
struct Loaded {
  static_assert(kCount % kPerPack<kType> == 0, "whole packs");
  static constexpr int kPacks = kCount / kPerPack<kType>;
  uint4 packs[kPacks] = {};

  __device__ __forceinline__ void load(const void* data, int64_t offset) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const Bits<kType>*>(data) + offset);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) packs[pack] = __ldg(from + pack);
  }

  __device__ __forceinline__ Floats<kCount> widened() const {
    Floats<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen<kType>(packs[i / kPerPack<kType>])[i % kPerPack<kType>];
    return values;
  }
};

template <DType kType, int kCount>
__device__ __forceinline__ Floats<kCount> load(const void* data, int64_t offset) {
  Loaded<kType, kCount> loaded;
  loaded.load(data, offset);
  return loaded.widened();
}

template <DType kType, int kCount>
__device__ __forceinline__ void store(const Floats<kCount>& values, void* data, int64_t offset) {
  auto* to = reinterpret_cast<uint4*>(static_cast<Bits<kType>*>(data) + offset);
#pragma unroll
  for (int pack = 0; pack < kCount / kPerPack<kType>; ++pack) {
    to[pack] = narrow<kType>(values.at + pack * kPerPack<kType>);
  }
}

/// Weights are in float32 or the activations' type.
template <DType kType, int kCount>
__device__ __forceinline__ Floats<kCount> load_weights(const void* data, DType type, int64_t offset) {
  return type == kType ? load<kType, kCount>(data, offset) : load<DType::float32, kCount>(data, offset);
}

/// A state may have any strides, since a pool cannot be copied into a better layout.
template <DType kType>
__device__ __forceinline__ uint4 load_state_row(const Array& states, int64_t slot, int row, int channel) {
  const auto* from = static_cast<const Bits<kType>*>(states.data) + states.offset(slot, row, channel);
  if (states.in_packs) return __ldcg(reinterpret_cast<const uint4*>(from));
  constexpr int kPerWord = kPerPack<kType> / 4;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kPerPack<kType>; ++i, from += states.channel_stride) {
    words[i / kPerWord] |= uint32_t{*from} << (i % kPerWord * 16);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <DType kType>
__device__ __forceinline__ void store_state_row(const Pack<kType>& values, const Array& states, int64_t slot, int row,
                                                int channel) {
  auto* to = static_cast<Bits<kType>*>(states.data) + states.offset(slot, row, channel);
  if (states.in_packs) return store<kType>(values, to, 0);
  constexpr int kPerWord = kPerPack<kType> / 4;
  const uint4 bits = narrow<kType>(values.at);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < kPerPack<kType>; ++i, to += states.channel_stride) {
    *to = static_cast<Bits<kType>>(words[i / kPerWord] >> (i % kPerWord * 16));
  }
}

__device__ __forceinline__ float sigmoid(float x) { return kda::cuda::sigmoid2(x * kLog2E); }

}  // namespace tercet::kda::layer::cuda
