#include "cuda/launch.cuh"
#include "cuda/layer/layer.h"
#include "cuda/pack.cuh"

namespace tercet::ep::cuda {
namespace {

using Packed = Pack<__nv_bfloat16>;

struct Factor {
  float value;
  float slope;
};

__device__ float sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

__device__ Factor soft_cap(float x, float cap) {
  const float squashed = tanhf(x * (1.0F / cap));
  return {cap * squashed, 1.0F - squashed * squashed};
}

template <Activation kActivation>
__device__ Factor gate_factor(float x) {
  const Factor linear = kActivation == Activation::swiglu ? Factor{x, 1.0F} : soft_cap(x, 4.0F);
  const float open = sigmoid(x);
  return {linear.value * open, open * (linear.slope + linear.value * (1.0F - open))};
}

template <Activation kActivation>
__device__ Factor up_factor(float x) {
  return kActivation == Activation::swiglu ? Factor{x, 1.0F} : soft_cap(x, 25.0F);
}

/// A warp takes a row.
template <Activation kActivation, bool kBackward>
__global__ void __launch_bounds__(kWideBlock) activate(const __grid_constant__ GatedActivation step) {
  const int packs = step.width / Packed::kSize;
  const int used = min(*step.used_rows, step.rows);
  for (std::int64_t row = warp_index(); row < used; row += warp_count()) {
    const Packed* inputs = static_cast<const Packed*>(step.gate_up) + row * 2 * packs;
    Packed* gradients = static_cast<Packed*>(step.gate_up_gradients) + row * 2 * packs;
    Packed* values = static_cast<Packed*>(step.values) + row * packs;
    const float weight = step.weights[row];
    float weight_gradient = 0;
    for (int at = lane_index(); at < packs; at += kWarp) {
      Packed gates = load(inputs + at);
      Packed ups = load(inputs + packs + at);
      Packed results = kBackward ? load(values + at) : Packed{};
#pragma unroll
      for (int i = 0; i < Packed::kSize; ++i) {
        const Factor gate = gate_factor<kActivation>(gates.values[i]);
        const Factor up = up_factor<kActivation>(ups.values[i]);
        const float gradient = results.values[i];
        results.values[i] = gate.value * up.value * weight;
        weight_gradient += gradient * gate.value * up.value;
        gates.values[i] = gradient * weight * gate.slope * up.value;
        ups.values[i] = gradient * weight * gate.value * up.slope;
      }
      store(values + at, results);
      if (kBackward) store(gradients + at, gates);
      if (kBackward) store(gradients + packs + at, ups);
    }
    if constexpr (kBackward) {
#pragma unroll
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        weight_gradient += __shfl_xor_sync(kAllLanes, weight_gradient, distance);
      }
      if (lane_index() == 0) step.weight_gradients[row] = weight_gradient;
    }
  }
}

template <Activation kActivation>
auto* kernel_for(const GatedActivation& step) {
  return step.gate_up_gradients == nullptr ? activate<kActivation, false> : activate<kActivation, true>;
}

}  // namespace

void run(const GatedActivation& step, Launch launch) {
  const bool is_swiglu = step.activation == Activation::swiglu;
  launch_warps(is_swiglu ? kernel_for<Activation::swiglu>(step) : kernel_for<Activation::situ_glu>(step), step.rows,
               launch, step);
}

}  // namespace tercet::ep::cuda
