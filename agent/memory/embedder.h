#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

using Embedding = std::vector<float>;

// Turns text into vectors. For one thread at a time.
class Embedder {
 public:
  Embedder() = default;
  Embedder(const Embedder&) = delete;
  Embedder& operator=(const Embedder&) = delete;
  virtual ~Embedder() = default;

  virtual std::string name() const = 0;
  // Whether the model reads all of this text.
  virtual bool fits(std::string_view text) const = 0;
  // One vector of length 1 for each text.
  virtual std::vector<Embedding> embed(const std::vector<std::string>& texts) = 0;
};

// A BERT-like sentence model, run in this process. `folder` holds tokenizer.json and model.onnx or onnx/model.onnx.
// `runtime` is ONNX Runtime's shared library; if empty, it is looked for (see find_onnx_runtime).
std::unique_ptr<Embedder> local_embedder(const std::filesystem::path& folder, const std::filesystem::path& runtime = {});

// Posts a JSON body to an OpenAI-compatible /embeddings route and returns the body of a successful reply, or throws.
using PostEmbeddings = std::function<std::string(const std::string& body)>;
std::unique_ptr<Embedder> served_embedder(std::string model, PostEmbeddings post);

}  // namespace tercet::agent
