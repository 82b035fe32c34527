#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

// Clusters draw tile numbers from one counter. With a fixed share each, they would drift apart after a hot expert's
// long tiles, and stop sharing operands in the cache.

namespace tercet::ep::cuda {

template <int kSize>
struct Ring {
  int index = 0;
  unsigned phase = 0;

  __device__ void advance() {
    index = (index + 1) % kSize;
    phase ^= index == 0 ? 1 : 0;
  }
};

/// In each block's shared memory. One thread of the cluster draws, and each of its warps then takes.
template <int kBlocks, int kWarpsPerBlock>
class TileQueue {
 public:
  static constexpr int kDepth = 2;
  using Position = Ring<kDepth>;

  __device__ void initialise() {
    for (int i = 0; i < kDepth; ++i) {
      posted_[i].init(1);
      taken_[i].init(kBlocks * kWarpsPerBlock);
    }
  }

  /// Only in the first block, where the warps report what they have taken.
  __device__ void draw(int* counter, Position at) {
    const int number = atomicAdd(counter, 1);
    taken_[at.index].wait(at.phase ^ 1);
    for (int block = 0; block < kBlocks; ++block) {
      posted_[at.index].arrive_and_expect_tx(sizeof(int), block);
      cute::store_shared_remote(number, cute::cast_smem_ptr_to_uint(&numbers_[at.index]),
                                cute::cast_smem_ptr_to_uint(&posted_[at.index]), block);
    }
  }

  /// One thread of each warp calls this.
  __device__ int take(Position at) {
    posted_[at.index].wait(at.phase);
    const int number = numbers_[at.index];
    // The predicate makes the arrival wait for the load.
    taken_[at.index].arrive(0, number >= 0);
    return number;
  }

 private:
  cutlass::arch::ClusterTransactionBarrier posted_[kDepth];
  cutlass::arch::ClusterBarrier taken_[kDepth];
  int numbers_[kDepth];
};

}  // namespace tercet::ep::cuda
