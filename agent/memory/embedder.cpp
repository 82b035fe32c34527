#include "memory/embedder.h"

#include <cmath>
#include <numeric>

#include "common/error.h"

namespace tercet::agent {

float similarity(std::span<const float> left, std::span<const float> right) {
  return static_cast<float>(std::inner_product(left.begin(), left.end(), right.begin(), 0.0));
}

bool is_same_model(const Embedding& probe, const Embedding& other_probe) {
  // Room for another processor's rounding, but not for quantised weights.
  return probe.size() == other_probe.size() && similarity(probe, other_probe) > 0.999F;
}

Embedding unit_vector(Embedding vector) {
  if (vector.size() > kMaxDimensions)
    throw Error(Fault::invalid, "the embedder's vectors have more than 16384 dimensions");
  const float length = std::sqrt(similarity(vector, vector));
  if (!std::isnormal(length)) throw Error(Fault::invalid, "the embedder gave a vector that is zero or not finite");
  for (float& value : vector) value /= length;
  return vector;
}

}  // namespace tercet::agent
