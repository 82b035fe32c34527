// The barrier spins, where a stream's own wait would be kinder to processes that share a GPU: that wait has no
// deadline, and in a CUDA graph the value that it waits for is fixed.

#include "cuda/launch.cuh"

namespace tercet::ep::cuda {
namespace {

__device__ std::int64_t now_ns() {
  std::int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void post(std::uint64_t& mailbox, std::uint64_t word) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&mailbox), "l"(word) : "memory");
}

__device__ std::uint64_t peek(const std::uint64_t& mailbox) {
  std::uint64_t word;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(word) : "l"(&mailbox) : "memory");
  return word;
}

/// Thread t speaks with rank t.
__global__ void meet(const __grid_constant__ Barrier barrier) {
  __shared__ std::uint64_t arrivals[kMaxRanks];
  __shared__ Fault fault;
  Header& own = barrier.own();
  const bool is_broken = own.broken != 0;
  const std::uint32_t number = own.barriers + 1;
  const std::uint32_t tag = barrier.full_tag();
  const int peer = threadIdx.x;
  if (is_broken) return;
  if (peer == 0 && tag == kRefusalTag) own.notes[number % 2] = barrier.note;
  __syncthreads();

  // The release also covers what the stream's earlier kernels wrote to peers.
  post(barrier.mailbox(peer, barrier.rank, number), arrival(number, tag));
  if (tag == kFarewellTag) return;
  const std::int64_t start = now_ns();
  std::uint64_t word;
  do {
    word = peek(barrier.mailbox(barrier.rank, peer, number));
  } while (number_of(word) != number && now_ns() - start < barrier.timeout_ns);
  arrivals[peer] = word;
  if (peer == 0) own.barriers = number;
  if (__syncthreads_and(word == arrival(number, tag))) return;

  if (peer == 0) {
    fault = judge(barrier, number, arrivals);
    own.broken = 1;
    __threadfence_system();
    barrier.report->fault = fault;
  }
  __syncthreads();
  if (fault == Fault::missing) post(barrier.mailbox(peer, barrier.rank, number + 1), arrival(number + 1, kFarewellTag));
}

}  // namespace

void run(const Barrier& barrier, Launch launch) { launch_kernel(meet, {1, unsigned(barrier.ranks)}, launch, barrier); }

}  // namespace tercet::ep::cuda
