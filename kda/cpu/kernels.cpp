#include "cpu/kernels.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <span>

// Highway is used for its headers alone, so that nothing built from this needs libhwy. Its assertions and its test of
// the processor are in that library.
#define HWY_IS_DEBUG_BUILD 0
// Scalable vectors cannot be array elements, and each further target costs compile time.
#define HWY_DISABLED_TARGETS                     \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | \
     (HWY_BASELINE_TARGETS & ~(HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV))))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

#include "cpu/backward-inl.h"
#include "cpu/forward-inl.h"
#include "cpu/recurrent-inl.h"

namespace tercet::kda::cpu::HWY_NAMESPACE {

namespace {

Kernels kernels() { return {hwy::TargetName(HWY_TARGET), chunk_forward, chunk_backward, recurrent_forward, sum_rows}; }

}  // namespace

}  // namespace tercet::kda::cpu::HWY_NAMESPACE

#if HWY_ONCE

namespace tercet::kda::cpu {
namespace {

class SupportedKernels {
 public:
  SupportedKernels() {
#if HWY_ARCH_X86_64
    __builtin_cpu_init();
    // Every processor with AVX2, FMA and BMI2 also has F16C, which older compilers cannot ask about.
    const bool sse4 =
        __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("aes");
    const bool avx2 =
        sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
    const bool avx3 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    add(avx3, HWY_CHOOSE_AVX3(kernels));
    add(avx2, HWY_CHOOSE_AVX2(kernels));
    add(sse4, HWY_CHOOSE_SSE4(kernels));
#endif
    add(true, &HWY_STATIC_DISPATCH(kernels));
  }

  [[nodiscard]] std::span<const Kernels> all() const { return {kernels_.data(), count_}; }

 private:
  void add(bool supported, Kernels (*compiled)()) {
    if (supported && compiled != nullptr) {
      kernels_.at(count_++) = compiled();
    }
  }

  std::array<Kernels, 4> kernels_{};
  std::size_t count_ = 0;
};

std::atomic<const Kernels*>& active() {
  static std::atomic<const Kernels*> kernels = supported_kernels().data();
  return kernels;
}

}  // namespace

std::span<const Kernels> supported_kernels() {
  static const SupportedKernels supported;
  return supported.all();
}

const Kernels& active_kernels() { return *active().load(); }

void activate(const Kernels& kernels) { active().store(&kernels); }

}  // namespace tercet::kda::cpu

#endif
