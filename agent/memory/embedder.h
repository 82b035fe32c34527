#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

using Embedding = std::vector<float>;

inline constexpr std::size_t kMaxDimensions = 16384;

// Turns text into vectors. For one thread at a time.
class Embedder {
 public:
  Embedder() = default;
  Embedder(const Embedder&) = delete;
  Embedder& operator=(const Embedder&) = delete;
  virtual ~Embedder() = default;

  virtual std::string name() const = 0;      // for messages
  virtual std::string identity() const = 0;  // the same wherever the model is kept
  // Whether the model reads all of this text.
  virtual bool fits(std::string_view text) const = 0;
  // One vector of length 1 for each text.
  virtual std::vector<Embedding> embed(const std::vector<std::string>& texts) = 0;
};

// A BERT-like sentence model, run in this process. `folder` holds tokenizer.json, and model.onnx or onnx/model.onnx.
// `runtime` is ONNX Runtime's shared library; if empty, it is looked for.
std::unique_ptr<Embedder> local_embedder(const std::filesystem::path& folder,
                                         const std::filesystem::path& runtime = {});

// Posts a JSON body to an OpenAI-compatible /embeddings route and returns the body of a successful reply, or throws.
using PostEmbeddings = std::function<std::string(const std::string& body)>;
std::unique_ptr<Embedder> served_embedder(std::string model, PostEmbeddings post);

// A name does not prove that two models are the same. What each makes of this text shows when they are not.
inline constexpr const char* kProbeText = "Pump 7 in the Zürich plant stopped at 03:15; why did the valve stay open?";
bool is_same_model(const Embedding& probe, const Embedding& other_probe);

float similarity(std::span<const float> left, std::span<const float> right);
// Fault::invalid if it has no direction.
Embedding unit_vector(Embedding vector);

}  // namespace tercet::agent
