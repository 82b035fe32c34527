// PyTorch's grouped product wants all matrices in one tensor, and writes a gradient for each, used or not. This one
// reads parameters and slots where they lie, skips empty slots, and writes wherever it is told.
//
// Blocks are persistent, in clusters of two that share a tile's rows. In each, one warp fills a ring of stages by TMA,
// and two warpgroups multiply 64 x 256 each.

#include <cuda.h>
#include <cuda_bf16.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/launch.cuh"
#include "cuda/layer/tile_queue.cuh"
#include "cuda/layer/tiles.h"

namespace tercet::ep::cuda {
namespace {

using Result = GroupedProduct::Result;
using cute::SM90::GMMA::Major;

constexpr int kCluster = 2;
constexpr int kStages = 4;
constexpr int kMathWarps = 8;
constexpr int kThreads = (kMathWarps + 1) * kWarp;
constexpr int kBlockColumns = kTileColumns / kCluster;
constexpr int kSums = 64 * kBlockColumns / (4 * kWarp);
constexpr int kEdge = 64;  // elements in the 128 bytes that TMA swizzles
constexpr int kWarpRows = 16;
static_assert(kTileDepth == kEdge && kTileRows == kCluster * kEdge, "each block loads one box of the left operand");

template <int kRows>
struct alignas(1024) Box {
  uint4 chunks[kRows][8];
};

struct Stage {
  Box<kEdge> left[kTileRows / kEdge];
  Box<kEdge> right[kBlockColumns / kEdge];
};

using Queue = TileQueue<kCluster, kMathWarps + 1>;

struct Shared {
  Stage stages[kStages];
  Box<kWarpRows> results[kMathWarps][2];
  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier drained[kStages];
  Queue queue;
};

/// Each map has three dimensions, the last of which is the expert.
struct Maps {
  CUtensorMap input_rows;
  CUtensorMap output_rows;
  CUtensorMap own;
  CUtensorMap slots;
  CUtensorMap kept;
};

struct Operand {
  const CUtensorMap* map;
  int expert;
};

/// Where a product finds its operands. An operand is K-major if the sum runs along its contiguous dimension.
template <Result kResult>
struct Roles {
  static constexpr Major kLeftMajor = kResult == Result::matrices ? Major::MN : Major::K;
  static constexpr Major kRightMajor = kResult == Result::outputs ? Major::K : Major::MN;
  Operand left;
  Operand right;
  Operand result;

  __device__ Roles(const Maps& maps, int segment, const ExpertMatrices& matrices) {
    const int slot = segment - matrices.homed;
    const int kept =
        kResult != Result::matrices && slot >= 0 && matrices.kept != nullptr ? matrices.kept_places[slot] : -1;
    const Operand copy = kept < 0 ? Operand{&maps.slots, slot} : Operand{&maps.kept, kept};
    const Operand inputs{&maps.input_rows, 0};
    const Operand outputs{&maps.output_rows, 0};
    const Operand matrix = slot < 0 ? Operand{&maps.own, segment} : copy;
    left = kResult == Result::outputs ? inputs : outputs;
    right = kResult == Result::matrices ? inputs : matrix;
    result = kResult == Result::outputs ? outputs : (kResult == Result::inputs ? inputs : matrix);
  }
};

template <Major kMajor>
__device__ int2 box_corner(int position, int depth) {
  return kMajor == Major::K ? int2{depth, position} : int2{position, depth};
}

/// wgmma's description of 16 steps of depth, over as many boxes as the instruction is wide.
template <Major kMajor>
__device__ std::uint64_t describe(const Box<kEdge>* boxes, int step) {
  constexpr std::uint64_t kSwizzle128 = 1;
  constexpr std::uint64_t kEightRows = 1024;
  constexpr std::uint64_t kNextBox = kMajor == Major::K ? 16 : sizeof(Box<kEdge>);  // K-major has no use for it
  const unsigned address = cute::cast_smem_ptr_to_uint(boxes) + step * (kMajor == Major::K ? 32 : 2 * kEightRows);
  // In a cluster, the high bits of an address name its block.
  return (address & 0x3FFFFU) / 16 | kNextBox / 16 << 16 | kEightRows / 16 << 32 | kSwizzle128 << 62;
}

template <class Role, std::size_t... kIndex>
__device__ __forceinline__ void multiply(const Stage& stage, int warpgroup, float (&sums)[kSums],
                                         std::index_sequence<kIndex...>) {
  using Mma = cute::SM90::GMMA::MMA_64x256x16_F32BF16BF16_SS<Role::kLeftMajor, Role::kRightMajor>;
  (cute::warpgroup_fence_operand(sums[kIndex]), ...);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kTileDepth / 16; ++step) {
    Mma::fma(describe<Role::kLeftMajor>(&stage.left[warpgroup], step), describe<Role::kRightMajor>(stage.right, step),
             sums[kIndex]...);
  }
  cute::warpgroup_commit_batch();
}

template <Result kResult>
__device__ void fill_stages(const Maps& maps, const GroupedProduct& product, Shared& shared) {
  using Role = Roles<kResult>;
  constexpr auto kHint = std::uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int block = cute::block_rank_in_cluster();
  Ring<kStages> ring;
  TileWalk walk(product);
  for (Queue::Position turn;; turn.advance()) {
    if (block == 0) shared.queue.draw(product.counter, turn);
    Tile tile;
    if (!walk.find(shared.queue.take(turn), tile)) return;
    const Role role(maps, tile.segment, product.matrices);
    for (int depth = tile.depth_begin; depth < tile.depth_end; depth += kTileDepth, ring.advance()) {
      Stage& stage = shared.stages[ring.index];
      auto* filled = reinterpret_cast<std::uint64_t*>(&shared.filled[ring.index]);
      shared.drained[ring.index].wait(ring.phase ^ 1);
      shared.filled[ring.index].arrive_and_expect_tx(sizeof(Stage));
      const int2 left = box_corner<Role::kLeftMajor>(tile.row + block * kEdge, depth);
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(role.left.map, filled, (1 << kCluster) - 1, kHint, &stage.left[block],
                                             left.x, left.y, role.left.expert);
#pragma unroll
      for (int box = 0; box < kBlockColumns / kEdge; ++box) {
        const int2 right = box_corner<Role::kRightMajor>(tile.column + block * kBlockColumns + box * kEdge, depth);
        cute::SM90_TMA_LOAD_3D::copy(role.right.map, filled, kHint, &stage.right[box], right.x, right.y,
                                     role.right.expert);
      }
    }
  }
}

/// A warp stores its 16 rows by itself, through two boxes in turn. TMA drops what lies outside the result.
__device__ __forceinline__ void store_sums(const float (&sums)[kSums], Operand result, int row, int column,
                                           Box<kWarpRows> (&boxes)[2]) {
  const int lane = lane_index();
#pragma unroll
  for (int part = 0; part < kBlockColumns / kEdge; ++part) {
    Box<kWarpRows>& box = boxes[part % 2];
    if (lane == 0) cute::tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int square = 0; square < kEdge / 16; ++square) {
      const auto pair = [&](int i) {
        const int at = (part * kEdge / 16 + square) * 8 + 2 * i;
        const __nv_bfloat162 rounded = __floats2bfloat162_rn(sums[at], sums[at + 1]);
        return *reinterpret_cast<const std::uint32_t*>(&rounded);
      };
      uint4& chunk = box.chunks[lane % kWarpRows][(2 * square + lane / kWarpRows) ^ (lane % 8)];
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), reinterpret_cast<cute::uint128_t&>(chunk));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) {
      cute::SM90_TMA_STORE_3D::copy(result.map, &box, column + part * kEdge, row, result.expert);
      cute::tma_store_arrive();
    }
  }
}

template <Result kResult>
__device__ void multiply_tiles(const Maps& maps, const GroupedProduct& product, int warp, Shared& shared) {
  using Role = Roles<kResult>;
  // A stage is refilled by both blocks, so both must hear that it is free.
  const auto release = [&](int stage) { shared.drained[stage].arrive(lane_index(), lane_index() < kCluster); };
  Ring<kStages> ring;
  TileWalk walk(product);
  for (Queue::Position turn;; turn.advance()) {
    Tile tile;
    if (!walk.find(__shfl_sync(kAllLanes, lane_index() == 0 ? shared.queue.take(turn) : 0, 0), tile)) break;
    float sums[kSums] = {};
    int previous = -1;
    for (int depth = tile.depth_begin; depth < tile.depth_end; depth += kTileDepth, ring.advance()) {
      shared.filled[ring.index].wait(ring.phase);
      multiply<Role>(shared.stages[ring.index], warp / 4, sums, std::make_index_sequence<kSums>{});
      cute::warpgroup_wait<1>();
      if (previous >= 0) release(previous);
      previous = ring.index;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    if (previous >= 0) release(previous);
    store_sums(sums, Role(maps, tile.segment, product.matrices).result, tile.row + warp * kWarpRows,
               tile.column + cute::block_rank_in_cluster() * kBlockColumns, shared.results[warp]);
  }
  if (lane_index() == 0) cute::tma_store_wait<0>();
}

template <Result kResult>
__global__ void __cluster_dims__(kCluster) __launch_bounds__(kThreads, 1)
    grouped_product(const __grid_constant__ Maps maps, const __grid_constant__ GroupedProduct product) {
  extern __shared__ __align__(1024) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.drained[threadIdx.x].init(kCluster * kMathWarps);
    if (threadIdx.x == 0) shared.queue.initialise();
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();

  if (warp < kMathWarps) {
    multiply_tiles<kResult>(maps, product, warp, shared);
  } else if (cute::elect_one_sync()) {
    fill_stages<kResult>(maps, product, shared);
  }
  // The other block may still signal this one's barriers.
  __syncwarp();
  cute::cluster_sync();
}

CUtensorMap make_map(void* data, int experts, int rows, int columns, bool is_result) {
  CUtensorMap map{};
  if (data == nullptr || experts == 0) return map;
  static auto* const encode = TERCET_DRIVER(cuTensorMapEncodeTiled);
  const cuuint64_t row_bytes = sizeof(__nv_bfloat16) * columns;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(experts)};
  const cuuint64_t strides[] = {row_bytes, row_bytes * rows};
  const cuuint32_t box[] = {kEdge, cuuint32_t(is_result ? kWarpRows : kEdge), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA cannot describe a matrix to TMA: driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace

void run(const GroupedProduct& product, Launch launch) {
  const ExpertMatrices& m = product.matrices;
  const Result result = product.result;
  const Maps maps{make_map(product.input_rows, 1, product.rows, m.inputs, result == Result::inputs),
                  make_map(product.output_rows, 1, product.rows, m.outputs, result == Result::outputs),
                  make_map(m.own, m.own_count, m.outputs, m.inputs, result == Result::matrices),
                  make_map(m.slots, m.homed, m.outputs, m.inputs, result == Result::matrices),
                  make_map(m.kept, m.kept_count, m.outputs, m.inputs, false)};
  auto* kernel = result == Result::outputs  ? grouped_product<Result::outputs>
                 : result == Result::inputs ? grouped_product<Result::inputs>
                                            : grouped_product<Result::matrices>;
  const int most =
      launch.multiprocessors > 0 ? launch.multiprocessors : device_attribute(cudaDevAttrMultiProcessorCount);
  launch_kernel(kernel, {unsigned(most / kCluster * kCluster), kThreads, sizeof(Shared)}, launch, maps, product);
}

}  // namespace tercet::ep::cuda
