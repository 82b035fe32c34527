#include <algorithm>
#include <cstddef>

#include "cpu/threads.h"
#include "layer/cpu/work.h"
#include "layer/kernels.h"
#include "layer/sequences.h"

namespace tercet::kda::layer::cpu {
namespace {

constexpr Index kMostTiles = 64;
constexpr Index kLeastTileTokens = 128;
constexpr Index kSequencesPerJob = 32;  // enough to pay for transposing the slab's weights
constexpr Index kMostNormJobs = 1024;
constexpr Index kElementsPerThread = Index{1} << 15;  // less takes no longer than waking a thread

template <class Body>
void share_out(Index jobs, Index elements, int threads, const Body& body) {
  const auto workers = static_cast<int>(std::clamp<Index>(elements / kElementsPerThread, 1, threads));
  kda::cpu::parallel_for({workers, threads}, jobs, [&](int /*worker*/, Index job) { body(job); });
}

Range piece(Index index, Index size, Index total) { return {index * size, std::min((index + 1) * size, total)}; }

Tiling tiling_of(const Convolution& call) { return Tiling::of(call.all_tokens(), kMostTiles, kLeastTileTokens); }

template <class Body>
void for_each_job(const Convolution& call, Tiling tiling, Index sequences, int threads, const Body& body) {
  const Index slabs = divide_up(call.channels, kSlabChannels);
  const Index jobs = (tiling.tiles + divide_up(sequences, kSequencesPerJob)) * slabs;
  share_out(jobs, (call.all_tokens() + sequences) * call.channels, threads, [&](Index index) {
    Job job{.channels = piece(index % slabs, kSlabChannels, call.channels), .tiling = tiling, .sequences = {}};
    if (index / slabs < tiling.tiles) {
      job.tile = static_cast<int>(index / slabs);
    } else {
      job.sequences = piece(index / slabs - tiling.tiles, kSequencesPerJob, sequences);
    }
    body(job);
  });
}

Index rows_per_job(const Norm& call) {
  return std::max(divide_up(call.rows, kMostNormJobs), kElementsPerThread / 2 / call.size);
}

Index count_jobs(const Norm& call) { return divide_up(call.rows, rows_per_job(call)); }

/// total[c] is the sum over s of shares[s * pitch + c].
void add_shares(const float* shares, Index count, Index pitch, Range channels, kda::cpu::Row total) {
  for (Index channel = channels.first; channel < channels.last; ++channel) {
    double sum = 0;
    for (Index share = 0; share < count; ++share) sum += shares[share * pitch + channel];
    total.set(channel, static_cast<float>(sum));
  }
}

}  // namespace

void run(const ConvolutionForward& call, int threads) {
  const auto kernel = active_kernels().convolution_forward;
  for_each_job(call, needs_tiles(call) ? tiling_of(call) : Tiling{}, call.sequences, threads,
               [&](const Job& job) { kernel(call, job); });
}

std::size_t count_sums(const Convolution& call) {
  return static_cast<std::size_t>(tiling_of(call).tiles) * kSumsPerChannel * call.channels;
}

void run(const ConvolutionBackward& call, float* sums, int threads) {
  const auto kernel = active_kernels().convolution_backward;
  const Tiling tiling = tiling_of(call);
  for_each_job(call, tiling, call.grad_initial_state.data == nullptr ? 0 : call.sequences, threads,
               [&](const Job& job) { kernel(call, job, sums); });

  const Index pitch = Index{kSumsPerChannel} * call.channels;
  share_out(divide_up(call.channels, kSlabChannels), tiling.tiles * pitch, threads, [&](Index slab) {
    const Range channels = piece(slab, kSlabChannels, call.channels);
    const auto add_row = [&](Index row, kda::cpu::Row total) {
      add_shares(tiling.tiles == 0 ? nullptr : sums + row * call.channels, tiling.tiles, pitch, channels, total);
    };
    for (int lag = 0; lag < call.width; ++lag) {
      add_row(lag, kda::cpu::Row{call.grad_weight, call.weight_dtype, call.width}.shifted(call.width - 1 - lag));
    }
    if (call.grad_bias != nullptr) add_row(kMaxWidth, dense_row(call.grad_bias, call.weight_dtype));
  });
}

void run(const NormForward& call, int threads) {
  const auto kernel = active_kernels().norm_forward;
  share_out(count_jobs(call), call.rows * call.size, threads,
            [&](Index job) { kernel(call, piece(job, rows_per_job(call), call.rows)); });
}

std::size_t count_sums(const Norm& call) { return static_cast<std::size_t>(count_jobs(call) * call.size); }

void run(const NormBackward& call, float* sums, int threads) {
  const auto kernel = active_kernels().norm_backward;
  share_out(count_jobs(call), call.rows * call.size, threads,
            [&](Index job) { kernel(call, piece(job, rows_per_job(call), call.rows), sums + job * call.size); });
  add_shares(sums, count_jobs(call), call.size, {0, call.size}, dense_row(call.grad_weight, call.weight_dtype));
}

}  // namespace tercet::kda::layer::cpu
