#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "tercet/kda/cpu.h"
#include "tests/tensor.h"

namespace tercet::kda::tests {

/// The inputs that have gradients.
enum Input : std::uint8_t { kQ, kK, kV, kG, kBeta, kALog, kDtBias, kInitialState, kInputs };
inline constexpr std::array<const char*, kInputs> kInputNames = {"q",    "k",     "v",       "g",
                                                                 "beta", "A_log", "dt_bias", "initial_state"};

struct Case {
  Index batch = 1;
  Index tokens = 40;
  Index key_heads = 1;
  Index value_heads = 1;
  Index key_size = 32;
  Index value_size = 32;
  Values cu_seqlens = {};
  Options options = {.scale = std::nullopt, .gate = Gate::bounded, .beta = Beta::sigmoid, .normalize_qk = true};
  DType dtype = DType::float32;
  DType gate_dtype = DType::float32;
  DType small_dtype = DType::float32;  ///< of beta, a_log and dt_bias
  DType boundary_dtype = DType::int32;
  Layout layout = Layout::contiguous;
  Layout state_layout = Layout::contiguous;
  bool has_parameters = true;
  bool has_initial_state = true;
  bool has_final_state = true;
  int state_interval = 64;
  Index intermediate_states = 0;
  std::uint64_t seed = 1;

  [[nodiscard]] Index sequences() const {
    return cu_seqlens.empty() ? batch : static_cast<Index>(cu_seqlens.size()) - 1;
  }
};

Case random_case(std::uint64_t seed);

/// An aligned workspace of exactly the size asked for, full of NaN.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes) : lines_(bytes / sizeof(Line)) {}
  [[nodiscard]] Workspace workspace() { return {lines_.data(), lines_.size() * sizeof(Line)}; }

 private:
  struct alignas(Workspace::kAlignment) Line {
    Line() { bytes.fill(std::byte{0xFF}); }
    std::array<std::byte, Workspace::kAlignment> bytes{};
  };
  std::vector<Line> lines_;
};

/// All the tensors of a case, with random inputs.
struct Call {
  explicit Call(const Case& description);

  [[nodiscard]] Inputs inputs() const;
  [[nodiscard]] Outputs outputs() const;
  [[nodiscard]] OutputGradients output_gradients() const;
  [[nodiscard]] InputGradients input_gradients() const;

  void chunk_forward(int threads = 1) const;
  void chunk_backward(int threads = 1) const;
  void recurrent_forward(int threads = 1) const;

  /// Runs all three, and returns all that they wrote.
  [[nodiscard]] std::vector<Values> all_results(int threads) const;

  Case spec;
  Random random;
  std::array<Tensor, kInputs> input;
  std::array<Tensor, kInputs> gradient;
  Tensor cu_seqlens;
  Tensor o;
  Tensor final_state;
  Tensor intermediate_states;
  Tensor o_gradient;
  Tensor final_state_gradient;
};

}  // namespace tercet::kda::tests
