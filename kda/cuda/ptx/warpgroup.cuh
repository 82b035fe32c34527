#pragma once

#include <cstdint>
#include <cute/tensor.hpp>
#include <utility>

#include <cute/atom/mma_atom.hpp>

#include "cuda/params.h"
#include "cuda/ptx/elements.cuh"

// Warpgroup products (wgmma) of an operand in registers with a tile of tokens in shared memory.

namespace tercet::kda::cuda {

/// A tile of kRows tokens by kChannels as TMA lays it out: blocks of 128 bytes a row, one after another, swizzled.
template <class Stored, int kRows, int kChannels>
class WarpgroupOperand {
  using T = std::conditional_t<kIsHalf<Stored>, cutlass::half_t, cutlass::bfloat16_t>;

 public:
  __device__ explicit WarpgroupOperand(const void* tile) : tile_(static_cast<const T*>(tile)) {}

  /// sums (64 x kTokens) = a (64 x kChannels) times the first kTokens rows, transposed; or += if `accumulate`.
  template <int kTokens>
  __device__ __forceinline__ void contract_channels(const uint32_t (&a)[kChannels / 4], float (&sums)[kTokens / 2],
                                                    bool accumulate) const {
    using namespace cute;
    const auto layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<T>{}, Shape<Int<kRows>, Int<kChannels>>{});
    const uint64_t first = descriptor<GMMA::Major::K, kTokens>(layout);
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      const int bytes = step / 4 * kRows * kBlockRowBytes + step % 4 * 32;
      multiply<GMMA::Major::K>(&a[4 * step], first + bytes / 16, sums, accumulate || step > 0,
                               std::make_index_sequence<kTokens / 2>{});
    }
  }

  /// sums (64 x kChannels) += a (64 x 16) times the 16 rows from `first_row`.
  __device__ __forceinline__ void contract_tokens(const uint32_t (&a)[4], float (&sums)[kChannels / 2],
                                                  int first_row = 0) const {
    using namespace cute;
    const auto layout =
        tile_to_shape(GMMA::Layout_MN_SW128_Atom<T>{}, Shape<Int<kChannels>, Int<kRows>>{}, Step<_2, _1>{});
    multiply<GMMA::Major::MN>(a, descriptor<GMMA::Major::MN, kChannels>(layout) + first_row * kBlockRowBytes / 16, sums,
                              true, std::make_index_sequence<kChannels / 2>{});
  }

 private:
  template <cute::GMMA::Major kMajor, int kWidth, class Layout>
  __device__ __forceinline__ uint64_t descriptor(Layout layout) const {
    using namespace cute;
    const auto tensor = make_tensor(make_smem_ptr(tile_), layout);
    return SM90::GMMA::make_gmma_desc<kMajor>(local_tile(tensor, Shape<Int<kWidth>, _16>{}, make_coord(_0{}, _0{})))
        .desc_;
  }

  template <cute::GMMA::Major kMajor, std::size_t... kIndex>
  static __device__ __forceinline__ void multiply(const uint32_t* a, uint64_t b, float* sums, bool accumulate,
                                                  std::index_sequence<kIndex...>) {
    using namespace cute;
    using Tile = Shape<_64, Int<2 * sizeof...(kIndex)>, _16>;
    using Mma = decltype(GMMA::rs_op_selector<T, T, float, Tile, GMMA::Major::K, kMajor>());
    Mma::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]..., accumulate ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero);
  }

  const T* tile_;
};

/// Keeps the compiler from moving work on these registers across an asynchronous product's start or end.
template <class Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

/// Starts the products that `issue` names. `registers` are their operands and sums.
template <class Issue, class... Registers>
__device__ __forceinline__ void start_warpgroup_products(Issue issue, Registers&... registers) {
  (pin(registers), ...);
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
}

template <int kCount>
__device__ __forceinline__ void finish_warpgroup_products(float (&sums)[kCount]) {
  cute::warpgroup_wait<0>();
  pin(sums);
}

}  // namespace tercet::kda::cuda
