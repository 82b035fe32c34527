#include "tests/reference.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>
#include <utility>

namespace tercet::kda::tests {
namespace {

template <typename Number>
Number sigmoid(Number x) {
  return std::real(x) > 0 ? 1.0 / (1.0 + std::exp(-x)) : std::exp(x) / (1.0 + std::exp(x));
}

template <typename Number>
Number softplus(Number x) {
  const Number tail = std::exp(std::real(x) > 0 ? -x : x);
  const Number log1p = std::abs(tail) < 1e-8 ? tail : std::log(1.0 + tail);
  return std::real(x) > 0 ? x + log1p : log1p;
}

template <typename Number>
class Recurrence {
 public:
  using Numbers = std::vector<Number>;

  explicit Recurrence(const Call& call) : spec_(call.spec), keys_(spec_.key_size), values_(spec_.value_size) {
    for (std::size_t index = 0; index < kInputs; ++index) {
      const Values values = call.input.at(index).values();
      input.at(index).assign(values.begin(), values.end());
    }
    input[kALog].resize(spec_.value_heads);
    input[kDtBias].resize(spec_.value_heads * keys_);
    input[kInitialState].resize(spec_.sequences() * spec_.value_heads * keys_ * values_);
  }

  void run() {
    o.assign(input[kV].size(), 0.0);
    states = input[kInitialState];
    const Index state_size = keys_ * values_;
    for (Index sequence = 0; sequence < spec_.sequences(); ++sequence) {
      Number* heads = states.data() + (sequence * spec_.value_heads * state_size);
      for (Index token = start(sequence); token < start(sequence + 1); ++token) {
        if ((token - start(sequence)) % spec_.state_interval == 0) {
          intermediate_states.insert(intermediate_states.end(), heads, heads + (spec_.value_heads * state_size));
        }
        for (Index head = 0; head < spec_.value_heads; ++head) {
          step(token, head, heads + (head * state_size));
        }
      }
    }
  }

  std::array<Numbers, kInputs> input;
  Numbers o;
  Numbers states;
  Numbers intermediate_states;

 private:
  [[nodiscard]] Index start(Index sequence) const {
    return spec_.cu_seqlens.empty() ? sequence * spec_.tokens : static_cast<Index>(spec_.cu_seqlens[sequence]);
  }

  [[nodiscard]] Numbers key_row(const Numbers& tensor, Index token, Index head) const {
    const Index row = (token * spec_.key_heads) + (head / (spec_.value_heads / spec_.key_heads));
    Numbers x(tensor.begin() + (row * keys_), tensor.begin() + ((row + 1) * keys_));
    if (spec_.options.normalize_qk) {
      const Number length = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), Number(1e-6)));
      std::ranges::transform(x, x.begin(), [length](Number element) { return element / length; });
    }
    return x;
  }

  [[nodiscard]] Number log_decay(Number g, Index head, Index channel) const {
    const Number rate = std::exp(input[kALog][head]);
    const Number x = g + input[kDtBias][(head * keys_) + channel];
    if (spec_.options.gate == Gate::bounded) {
      return static_cast<double>(spec_.options.lower_bound) * sigmoid(rate * x);
    }
    return spec_.options.gate == Gate::softplus ? -rate * softplus(x) : g;
  }

  [[nodiscard]] Number strength(Number beta) const {
    const double ceiling = spec_.options.beta == Beta::double_sigmoid ? 2 : 1;
    return spec_.options.beta == Beta::precomputed ? beta : ceiling * sigmoid(beta);
  }

  void step(Index token, Index head, Number* state) {
    const Index row = (token * spec_.value_heads) + head;
    const Numbers q = key_row(input[kQ], token, head);
    const Numbers k = key_row(input[kK], token, head);
    const double scale = spec_.options.scale.value_or(1 / std::sqrt(keys_));
    const Number beta = strength(input[kBeta][row]);
    Numbers residual(&input[kV][row * values_], &input[kV][row * values_] + values_);
    for (Index key = 0; key < keys_; ++key) {
      const Number decay = std::exp(log_decay(input[kG][(row * keys_) + key], head, key));
      for (Index value = 0; value < values_; ++value) {
        state[(key * values_) + value] *= decay;
        residual[value] -= k[key] * state[(key * values_) + value];
      }
    }
    for (Index key = 0; key < keys_; ++key) {
      for (Index value = 0; value < values_; ++value) {
        state[(key * values_) + value] += k[key] * beta * residual[value];
        o[(row * values_) + value] += scale * q[key] * state[(key * values_) + value];
      }
    }
  }

  Case spec_;
  Index keys_;
  Index values_;
};

}  // namespace

Expected reference_forward(const Call& call) {
  Recurrence<double> recurrence(call);
  recurrence.run();
  return {std::move(recurrence.o), std::move(recurrence.states), std::move(recurrence.intermediate_states)};
}

double reference_derivative(const Call& call, Input input, const Values& direction) {
  using Complex = std::complex<double>;
  constexpr double kStep = 1e-30;
  Recurrence<Complex> recurrence(call);
  for (std::size_t index = 0; index < direction.size(); ++index) {
    recurrence.input.at(input)[index].imag(kStep * direction[index]);
  }
  recurrence.run();
  const auto loss = [](const Values& weights, const std::vector<Complex>& outputs) {
    return std::inner_product(weights.begin(), weights.end(), outputs.begin(), Complex());
  };
  const Complex total =
      loss(call.o_gradient.values(), recurrence.o) + loss(call.final_state_gradient.values(), recurrence.states);
  return total.imag() / kStep;
}

}  // namespace tercet::kda::tests
