// Weights to their copies, and gradients back. Only the device knows which experts have copies, so every block looks
// them up, and then takes its share of each.

#include "cuda/block_team.cuh"
#include "cuda/pack.cuh"

namespace tercet::ep::cuda {
namespace {

constexpr int kPacksPerThread = 4;

/// A thread's share of a stretch of an expert.
struct Stretch {
  std::int64_t first;
  std::int64_t packs;

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      if (const std::int64_t at = first + i * kWideBlock; at < packs) visit(i, at);
    }
  }
};

template <class Packed, class Visit>
__device__ __forceinline__ void each_stretch(const ExpertParts& parts, Visit visit) {
  constexpr std::int64_t kPerBlock = kWideBlock * kPacksPerThread;
  const std::int64_t packs = parts.part_bytes / sizeof(Packed);
  for (std::int64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < packs; first += gridDim.x * kPerBlock) {
    visit(Stretch{first, packs});
  }
}

/// Calls `visit(own part, each_copy, stretch)` for the experts that have copies. `each_copy` goes in rank order.
template <class Packed, class Visit>
__device__ __forceinline__ void each_lent_stretch(const ExpertParts& parts, Visit visit) {
  __shared__ std::int16_t slot_of[kMaxExperts + kMaxRanks];  // [own expert, rank]
  __shared__ bool is_lent[kMaxExperts];
  const Geometry& g = parts.member.geometry;
  const int homed = g.homed();
  const int own_experts = g.own_experts(parts.member.rank);
  const int first_expert = g.first_expert(parts.member.rank);
  if (parts.member.header->broken != 0) return;
  BlockTeam::each(homed * g.ranks, [&](int i) {
    slot_of[i] = -1;
    if (i < homed) is_lent[i] = false;
  });
  BlockTeam::each(homed * g.ranks, [&](int i) {
    const int own = parts.experts_to_copy[i] - first_expert;
    if (own < 0 || own >= own_experts) return;
    slot_of[own * g.ranks + i / homed] = i % homed;
    is_lent[own] = true;
  });

  for (int own = 0; own < own_experts; ++own) {
    if (!is_lent[own]) continue;
    const auto each_copy = [&](auto use) {
      for (int rank = 0; rank < g.ranks; ++rank) {
        const int slot = slot_of[own * g.ranks + rank];
        if (slot >= 0) use(reinterpret_cast<Packed*>(parts.slots[rank] + slot * parts.part_bytes));
      }
    };
    auto* part = reinterpret_cast<Packed*>(parts.own + own * parts.part_bytes);
    each_stretch<Packed>(parts, [&](Stretch stretch) { visit(part, each_copy, stretch); });
  }
}

template <class Packed>
__global__ void __launch_bounds__(kWideBlock) lend(const __grid_constant__ ExpertParts parts) {
  each_lent_stretch<Packed>(parts, [](const Packed* part, auto each_copy, Stretch stretch) {
    Packed packs[kPacksPerThread] = {};
    stretch.each([&](int i, std::int64_t at) { packs[i] = load(part + at); });
    each_copy([&](Packed* copy) { stretch.each([&](int i, std::int64_t at) { store(copy + at, packs[i]); }); });
  });
}

template <class Packed>
__global__ void __launch_bounds__(kWideBlock) collect(const __grid_constant__ ExpertParts parts) {
  each_lent_stretch<Packed>(parts, [](Packed* part, auto each_copy, Stretch stretch) {
    Sum<Packed> sums[kPacksPerThread];
    const auto add = [&](const Packed* term) {
      Packed packs[kPacksPerThread] = {};
      stretch.each([&](int i, std::int64_t at) { packs[i] = load(term + at); });
#pragma unroll
      for (int i = 0; i < kPacksPerThread; ++i) sums[i].add(packs[i]);
    };
    add(part);
    each_copy(add);
    stretch.each([&](int i, std::int64_t at) { store(part + at, sums[i].rounded()); });
  });
}

template <class Packed>
__global__ void __launch_bounds__(kWideBlock) clear(const __grid_constant__ ExpertParts parts) {
  const int homed = parts.member.geometry.homed();
  if (parts.member.header->broken != 0) return;
  for (int slot = 0; slot < homed && parts.experts_to_copy[parts.member.rank * homed + slot] >= 0; ++slot) {
    auto* part = reinterpret_cast<Packed*>(parts.slots[parts.member.rank] + slot * parts.part_bytes);
    each_stretch<Packed>(
        parts, [&](Stretch stretch) { stretch.each([&](int, std::int64_t at) { store(part + at, Packed{}); }); });
  }
}

using Kernel = void (*)(ExpertParts);

/// Small tensors, such as scales, may have parts of any size.
void launch_either(Kernel aligned, Kernel unaligned, const ExpertParts& parts, Launch launch) {
  const auto addresses =
      reinterpret_cast<std::intptr_t>(parts.own) | reinterpret_cast<std::intptr_t>(parts.slots.first);
  const bool is_aligned = (addresses | parts.slots.stride | parts.part_bytes) % sizeof(uint4) == 0;
  const std::int64_t most =
      launch.multiprocessors > 0 ? launch.multiprocessors : 4 * device_attribute(cudaDevAttrMultiProcessorCount);
  const auto useful = ceil_div<std::int64_t>(parts.part_bytes, sizeof(uint4) * kWideBlock * kPacksPerThread);
  launch_kernel(is_aligned ? aligned : unaligned, {unsigned(std::min(most, useful)), kWideBlock}, launch, parts);
}

}  // namespace

void run(const LendExperts& step, Launch launch) { launch_either(lend<uint4>, lend<std::byte>, step, launch); }

void run(const CollectGradients& step, Launch launch) {
  if (step.element == Element::bfloat16) {
    launch_either(collect<Pack<__nv_bfloat16>>, collect<Pack<__nv_bfloat16, 1>>, step, launch);
  } else {
    launch_either(collect<Pack<float>>, collect<Pack<float, 1>>, step, launch);
  }
}

void run(const ClearSlots& step, Launch launch) { launch_either(clear<uint4>, clear<std::byte>, step, launch); }

}  // namespace tercet::ep::cuda
