#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <nlohmann/json.hpp>
#include <thread>

#include "common/error.h"
#include "common/fd.h"
#include "common/json.h"
#include "common/sha256.h"
#include "memory/embedder.h"
#include "memory/file_digest.h"
#include "memory/onnx_runtime.h"
#include "memory/word_piece.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxTokens = 256;
constexpr std::size_t kMaxEmbeddingThreads = 4;

struct ModelFolder {
  std::filesystem::path model;
  WordPiece tokenizer;
  std::size_t max_tokens = kMaxTokens;
  bool pools_first_token = false;
  std::string digest{};
};

// Sentence Transformers' settings, where the folder has them.
Json settings_in(const std::filesystem::path& file) {
  return std::filesystem::exists(file) ? parse_json(read_file(file)) : Json::object();
}

ModelFolder read_model_folder(const std::filesystem::path& folder) try {
  std::filesystem::path model = folder / "model.onnx";
  if (!std::filesystem::exists(model)) model = folder / "onnx/model.onnx";
  if (!std::filesystem::exists(model) || !std::filesystem::exists(folder / "tokenizer.json"))
    throw Error(Fault::invalid, "it must be a folder with tokenizer.json, and model.onnx or onnx/model.onnx");
  const std::string tokenizer = read_file(folder / "tokenizer.json");
  const std::size_t trained = settings_in(folder / "sentence_bert_config.json").value("max_seq_length", kMaxTokens);
  return {model, WordPiece(tokenizer), std::clamp<std::size_t>(trained, 32, kMaxTokens),
          settings_in(folder / "1_Pooling/config.json").value("pooling_mode_cls_token", false),
          sha256_hex(file_digest(model) + tokenizer)};
} catch (const std::exception& error) {
  throw Error(Fault::invalid, "cannot read the embedder " + folder.string() + ": " + error.what());
}

class LocalEmbedder final : public Embedder {
 public:
  LocalEmbedder(const std::filesystem::path& folder, const std::filesystem::path& runtime)
      : name_(folder.string()), files_(read_model_folder(folder)), encoder_(runtime, files_.model) {
    malloc_trim(0);  // loading leaves freed copies of the weights behind
  }

  std::string name() const override { return name_; }
  std::string identity() const override { return "sha256:" + files_.digest; }
  bool fits(std::string_view text) const override {
    return files_.tokenizer.encode(text, files_.max_tokens + 1).size() <= files_.max_tokens;
  }

  // Each text runs alone, so its vector does not depend on its neighbours, and no time goes to padding.
  std::vector<Embedding> embed(const std::vector<std::string>& texts) override {
    std::vector<Embedding> vectors(texts.size());
    std::atomic<std::size_t> next = 0;
    const auto work = [&] {
      for (std::size_t index = next++; index < texts.size(); index = next++) vectors[index] = embed_one(texts[index]);
    };
    const auto threads =
        std::min<std::size_t>({std::thread::hardware_concurrency(), kMaxEmbeddingThreads, texts.size()});
    std::vector<std::future<void>> others;
    while (others.size() + 1 < threads) others.push_back(std::async(std::launch::async, work));
    work();
    for (auto& other : others) other.get();
    return vectors;
  }

 private:
  Embedding embed_one(std::string_view text) const {
    const OnnxEncoder::States states = encoder_.encode(files_.tokenizer.encode(text, files_.max_tokens));
    const std::size_t rows = files_.pools_first_token ? 1 : states.values.size() / states.width;
    Embedding sum(states.width);
    for (std::size_t row = 0; row < rows; ++row)
      for (std::size_t column = 0; column < states.width; ++column)
        sum[column] += states.values[row * states.width + column];
    return unit_vector(std::move(sum));
  }

  std::string name_;
  ModelFolder files_;
  OnnxEncoder encoder_;
};

}  // namespace

std::unique_ptr<Embedder> local_embedder(const std::filesystem::path& folder, const std::filesystem::path& runtime) {
  return std::make_unique<LocalEmbedder>(folder, runtime.empty() ? find_onnx_runtime() : runtime);
}

}  // namespace tercet::agent
