#pragma once

#include <cstdint>

#include "cuda/ptx/elements.cuh"
#include "cuda/ptx/shared.cuh"

// Warp-wide operations on tensor-core fragments.
//
// Of an 8 x 8 block, lane l holds row l / 4 and columns 2 (l % 4) and the next. A 16 x 16 tile is four blocks in the
// order top left, bottom left, top right, bottom right: four registers of pairs, or eight floats. Operand A and the
// accumulator are laid out alike, so one product's result is the next one's operand without leaving the registers.

namespace tercet::kda::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffffU;

using PackedTile = uint32_t[4];
using FloatTile = float[8];

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

/// For the body of a long loop: the compiler cannot hoist what depends on this, and then spill it.
__device__ __forceinline__ int unhoistable_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

__device__ __forceinline__ int unhoistable_thread_index() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0 && thread < 1024);
  return thread;
}

/// The shuffle tells the compiler that every lane has the same value.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

/// Which of a lane's four columns element `i` of a FloatTile lies in.
__device__ constexpr int column_of(int i) { return i % 2 + i / 4 * 2; }

/// Where to keep a per-column number so that each lane finds its four columns' numbers in one 16-byte load.
__device__ constexpr int fragment_order(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

__device__ __forceinline__ void load_columns(const float* in_fragment_order, float (&columns)[4]) {
  const float4 four = reinterpret_cast<const float4*>(in_fragment_order)[lane_index() % 4];
  columns[0] = four.x, columns[1] = four.y, columns[2] = four.z, columns[3] = four.w;
}

__device__ __forceinline__ uint32_t transpose_block(uint32_t block) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(block));
  return transposed;
}

/// Lane l gives the address of row l % 8 of block l / 8.
template <bool kTranspose = false>
__device__ __forceinline__ void load_blocks(const void* row, PackedTile& tile) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tile[0]), "=r"(tile[1]), "=r"(tile[2]), "=r"(tile[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tile[0]), "=r"(tile[1]), "=r"(tile[2]), "=r"(tile[3])
                 : "r"(shared_address(row)));
  }
}

template <bool kTranspose = false>
__device__ __forceinline__ void store_blocks(void* row, const PackedTile& tile) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(tile[0]), "r"(tile[1]), "r"(tile[2]), "r"(tile[3]));
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(tile[0]), "r"(tile[1]), "r"(tile[2]), "r"(tile[3]));
  }
#else
  __syncwarp();  // as stmatrix does, for lanes that have read these rows
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t own_row = __shfl_sync(kAllLanes, shared_address(row), 8 * i + lane_index() / 4);
    const uint32_t pair = kTranspose ? transpose_block(tile[i]) : tile[i];
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(own_row + lane_index() % 4 * 4), "r"(pair));
  }
#endif
}

/// sums (16 x 8, four floats) += a (16 x 16) b^T, where b (8 x 16) is the blocks `b_left` and `b_right`.
template <class T>
__device__ __forceinline__ void mma(float* sums, const PackedTile& a, uint32_t b_left, uint32_t b_right) {
#define TERCET_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
  if constexpr (kIsHalf<T>) {
    TERCET_MMA("f16");
  } else {
    TERCET_MMA("bf16");
  }
#undef TERCET_MMA
}

/// The same over 8 columns: a (16 x 8) is the blocks `a_top` and `a_bottom`.
template <class T>
__device__ __forceinline__ void mma_narrow(float* sums, uint32_t a_top, uint32_t a_bottom, uint32_t b) {
#define TERCET_MMA(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a_top), "r"(a_bottom), "r"(b))
  if constexpr (kIsHalf<T>) {
    TERCET_MMA("f16");
  } else {
    TERCET_MMA("bf16");
  }
#undef TERCET_MMA
}

/// Tensor cores ignore a tf32's last 13 bits, so adding half a unit rounds. cvt takes four instructions to spare a NaN,
/// which here may become zero; it also reaches the results by float32 paths.
__device__ __forceinline__ float round_to_tf32(float value) { return __uint_as_float(__float_as_uint(value) + 0x1000); }

/// sums (16 x 8) += a (16 x 8) b^T in tf32. Both are laid out as results are, so `b_even` and `b_odd` are columns
/// 2 (lane % 4) and the next of row lane / 4. The instruction numbers columns otherwise, which no sum notices.
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const float (&a)[4], float b_even, float b_odd) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b_even)), "r"(__float_as_uint(b_odd)));
}

/// Gives each lane the diagonal element of its row, from the two floats that it holds of an 8 x 8 block.
__device__ __forceinline__ float row_diagonal(const float* block) {
  const int row = lane_index() / 4;
  return __shfl_sync(kAllLanes, row % 2 == 0 ? block[0] : block[1], 4 * row + row / 2);
}

/// Sums kCount values over the kCount lanes that are kFirstBit apart, with kCount - 1 shuffles. Each of those lanes
/// gets one of the sums: the i-th lane that of values[i].
template <int kFirstBit, int kCount>
__device__ __forceinline__ float scatter_sums(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const bool odd = (lane_index() & kFirstBit) != 0;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      kept[i] = (odd ? values[2 * i + 1] : values[2 * i]) +
                __shfl_xor_sync(kAllLanes, odd ? values[2 * i] : values[2 * i + 1], kFirstBit);
    }
    return scatter_sums<2 * kFirstBit>(kept);
  }
}

/// The sum of this lane's value and the earlier lanes'.
template <class Number>
__device__ __forceinline__ Number running_sum(Number value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Number before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

/// Sums over each aligned group of kLanes lanes, all of which get the result.
template <int kLanes, class Number>
__device__ __forceinline__ Number sum_over_lanes(Number value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

}  // namespace tercet::kda::cuda
