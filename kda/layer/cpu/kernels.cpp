#include <array>
#include <string_view>

#include "cpu/kernels.h"
#include "layer/cpu/work.h"

// The same targets as in cpu/kernels.cpp, which finds the one that this machine can run.
#define HWY_IS_DEBUG_BUILD 0
#define HWY_DISABLED_TARGETS                     \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | \
     (HWY_BASELINE_TARGETS & ~(HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV))))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

#include "layer/cpu/convolution-inl.h"
#include "layer/cpu/gated_norm-inl.h"

namespace tercet::kda::layer::cpu::HWY_NAMESPACE {
namespace {

const Kernels& kernels() {
  static const Kernels table{hwy::TargetName(HWY_TARGET), convolution_forward, convolution_backward, norm_forward,
                             norm_backward};
  return table;
}

}  // namespace
}  // namespace tercet::kda::layer::cpu::HWY_NAMESPACE

#if HWY_ONCE

namespace tercet::kda::layer::cpu {

const Kernels& active_kernels() {
  const std::string_view target = kda::cpu::active_kernels().target;
  const std::array<const Kernels& (*)(), 3> faster{HWY_CHOOSE_AVX3(kernels), HWY_CHOOSE_AVX2(kernels),
                                                   HWY_CHOOSE_SSE4(kernels)};
  for (const auto compiled : faster) {
    if (compiled != nullptr && compiled().target == target) return compiled();
  }
  return HWY_STATIC_DISPATCH(kernels)();
}

}  // namespace tercet::kda::layer::cpu

#endif
