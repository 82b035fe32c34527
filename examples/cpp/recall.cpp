// Uses one KDA head as a memory: a prefill stores a value under each key, and a decoding step reads one back.

#include <tercet/kda/cpu.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <vector>

namespace kda = tercet::kda;

namespace {

constexpr int kThreads = 2;
constexpr std::int64_t kSize = 64;  // of keys and of values
constexpr float kLogDecay = -0.01F;

/// Tokens of one head, in a batch of one.
struct Tokens {
  explicit Tokens(std::int64_t length)
      : count(length), q(length * kSize), k(q), v(q), g(q.size(), kLogDecay), beta(length), o(q) {}

  [[nodiscard]] kda::TensorView view(const std::vector<float>& rows) const {
    return kda::TensorView::contiguous(rows.data(), kda::DType::float32, {1, count, 1, kSize});
  }

  [[nodiscard]] kda::Inputs inputs() const {
    kda::Inputs inputs;
    inputs.q = view(q);
    inputs.k = view(k);
    inputs.v = view(v);
    inputs.g = view(g);
    inputs.beta = kda::TensorView::contiguous(beta.data(), kda::DType::float32, {1, count, 1});
    return inputs;
  }

  std::int64_t count;
  std::vector<float> q, k, v, g, beta, o;
};

/// Aligned scratch memory, which can serve one call after another.
class Scratch {
 public:
  kda::Workspace reserve(std::size_t bytes) {
    blocks_.resize((bytes + sizeof(Block) - 1) / sizeof(Block));
    return {blocks_.data(), bytes};
  }

 private:
  struct alignas(kda::Workspace::kAlignment) Block {
    std::array<std::byte, kda::Workspace::kAlignment> bytes;
  };
  std::vector<Block> blocks_;
};

bool store_and_recall(std::int64_t key) {
  kda::Options options;
  options.scale = 1.0F;
  Scratch scratch;
  std::vector<float> state(kSize * kSize);
  kda::Outputs outputs;
  outputs.final_state = kda::TensorView::contiguous(state.data(), kda::DType::float32, {1, 1, kSize, kSize});

  // Token t stores the number t under the t-th unit vector.
  Tokens prompt(kSize);
  for (std::int64_t token = 0; token < prompt.count; ++token) {
    prompt.k[(token * kSize) + token] = 1;
    prompt.v[token * kSize] = static_cast<float>(token);
    prompt.beta[token] = 1;
  }
  kda::Inputs inputs = prompt.inputs();
  outputs.o = prompt.view(prompt.o);
  kda::cpu::chunk_forward(inputs, options, outputs,
                          scratch.reserve(kda::cpu::chunk_forward_workspace_bytes(inputs, options, kThreads)),
                          kThreads);

  // One more token asks for a key, and updates the state in place.
  Tokens question(1);
  question.q[key] = 1;
  inputs = question.inputs();
  inputs.initial_state = outputs.final_state;
  outputs.o = question.view(question.o);
  kda::cpu::recurrent_forward(inputs, options, outputs,
                              scratch.reserve(kda::cpu::recurrent_forward_workspace_bytes(inputs, options, kThreads)),
                              kThreads);

  const float expected = static_cast<float>(key) * std::exp(kLogDecay * static_cast<float>(kSize - key));
  std::cout << "Key " << key << " recalls " << question.o[0] << " on " << kda::cpu::vector_target()
            << "; its decayed value is " << expected << ".\n";
  return std::abs(question.o[0] - expected) < 1e-3F;
}

}  // namespace

int main() {
  try {
    return store_and_recall(42) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
