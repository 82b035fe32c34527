#include "layer/kernels.h"

#include <climits>
#include <stdexcept>
#include <type_traits>

#include "cuda/status.h"
#include "layer/cuda/convolution.cuh"
#include "layer/cuda/gated_norm.cuh"
#include "layer/cuda/totals.cuh"

namespace tercet::kda::layer::cuda {
namespace {

using kda::cuda::check_status;

// A tile rereads the tokens at its edges, and in the backward pass writes its sums. Long tiles make that cheap, and
// several waves of blocks even out the multiprocessors.
struct TileRule {
  int blocks_per_sm;
  int least_tokens;
  int tokens_per_wave;
  int most_waves;
};
constexpr TileRule kForwardTiles{kForwardBlocksPerSm, 16, 96, 1 << 10};
constexpr TileRule kBackwardTiles{kBackwardBlocksPerSm, 32, 256, 4};
constexpr int kNormBackwardWaves = 4;

int64_t between(int64_t value, int64_t low, int64_t high) { return value < low ? low : value > high ? high : value; }

int multiprocessors() {
  int count = 0;
  check_status(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, kda::cuda::current_device()),
               "count the multiprocessors");
  return count;
}

unsigned slabs_of(const Convolution& call) {
  return divide_up(call.channels, kConvolutionThreads * kPackBytes / size_of(call.dtype));
}

/// Makes the blocks all but fill a whole number of waves.
Tiling tiling_of(const Convolution& call, TileRule rule) {
  const int64_t wave = multiprocessors() * rule.blocks_per_sm;
  const int64_t slabs = slabs_of(call);
  const int64_t waves = between(divide_up(call.all_tokens() * slabs, wave * rule.tokens_per_wave), 1, rule.most_waves);
  return Tiling::of(call.all_tokens(), between(waves * wave / slabs, 1, INT_MAX), rule.least_tokens);
}

NormGrid grid_of(const Norm& call) {
  NormGrid grid{};
  while (kPerLane << grid.lane_bits < call.size) ++grid.lane_bits;
  grid.pass_tokens = grid.rows_per_pass() / call.heads;
  grid.pass_heads = grid.rows_per_pass() % call.heads;
  return grid;
}

template <class Visit>
auto with_type(DType type, Visit visit) {
  if (type == DType::bfloat16) return visit(std::integral_constant<DType, DType::bfloat16>());
  if (type == DType::float16) return visit(std::integral_constant<DType, DType::float16>());
  return visit(std::integral_constant<DType, DType::float32>());
}

int64_t blocks_of(const Norm& call) {
  const int passes = with_type(call.dtype, [](auto type) { return kRowsAtOnce<type.value>; });
  return divide_up(call.rows, passes * grid_of(call).rows_per_pass());
}

int backward_blocks_of(const Norm& call) {
  return between(blocks_of(call), 0, multiprocessors() * kNormBackwardBlocksPerSm * kNormBackwardWaves);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, unsigned block_rows, dim3 threads, cudaStream_t stream,
            std::type_identity_t<Parameters>... arguments) {
  if (blocks == 0) return;
  if (blocks > INT_MAX) throw std::invalid_argument("x is too large for one launch");
  void* pointers[] = {&arguments...};
  check_status(cudaLaunchKernel(kernel, dim3(blocks, block_rows), threads, pointers, 0, stream), "launch a kernel");
}

void add_up(const Totals& totals, cudaStream_t stream) {
  const unsigned parts = totals.count > 64 ? 32 : 2;
  const dim3 threads(kTotalThreads / parts, parts);
  launch(add_shares, divide_up(totals.channels, threads.x), totals.rows, threads, stream, totals);
}

}  // namespace

void run(const ConvolutionForward& call, cudaStream_t stream) {
  const ConvolutionGrid grid{needs_tiles(call) ? tiling_of(call, kForwardTiles) : Tiling{}, slabs_of(call)};
  const int64_t jobs = int64_t{grid.tiling.tiles} + call.sequences;
  const auto kernel = with_type(call.dtype, [](auto type) { return &convolution_forward<type.value>; });
  launch(kernel, jobs * grid.slabs, 1, kConvolutionThreads, stream, call, grid);
}

std::size_t count_sums(const Convolution& call) {
  return static_cast<std::size_t>(tiling_of(call, kBackwardTiles).tiles) * kSumsPerChannel * call.channels;
}

void run(const ConvolutionBackward& call, float* sums, cudaStream_t stream) {
  const ConvolutionGrid grid{tiling_of(call, kBackwardTiles), slabs_of(call)};
  const int64_t jobs = int64_t{grid.tiling.tiles} + (call.grad_initial_state.data == nullptr ? 0 : call.sequences);
  const auto kernel = with_type(call.dtype, [](auto type) { return &convolution_backward<type.value>; });
  launch(kernel, jobs * grid.slabs, 1, kConvolutionThreads, stream, call, grid, sums);
  add_up({sums, grid.tiling.tiles, kSumsPerChannel, call.channels, call.width, call.weight_dtype, call.grad_weight,
          call.grad_bias},
         stream);
}

void run(const NormForward& call, cudaStream_t stream) {
  const auto kernel = with_type(call.dtype, [](auto type) { return &norm_forward<type.value>; });
  launch(kernel, blocks_of(call), 1, kNormThreads, stream, call, grid_of(call));
}

std::size_t count_sums(const Norm& call) { return static_cast<std::size_t>(backward_blocks_of(call)) * call.size; }

void run(const NormBackward& call, float* sums, cudaStream_t stream) {
  const int blocks = backward_blocks_of(call);
  const auto kernel = with_type(call.dtype, [](auto type) { return &norm_backward<type.value>; });
  launch(kernel, blocks, 1, kNormThreads, stream, call, grid_of(call), sums);
  add_up({sums, blocks, 1, call.size, 1, call.weight_dtype, call.grad_weight, nullptr}, stream);
}

}  // namespace tercet::kda::layer::cuda
