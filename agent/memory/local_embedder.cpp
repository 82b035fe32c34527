#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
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

  std::vector<Embedding> embed(const std::vector<std::string>& texts) override {
    const std::vector<TextGroup> groups = group_by_length(texts);
    std::vector<Embedding> vectors(texts.size());
    std::atomic<std::size_t> next = 0;
    const auto work = [&] {
      for (std::size_t index = next++; index < groups.size(); index = next++) embed_group(groups[index], vectors);
    };
    const auto threads =
        std::min<std::size_t>({std::thread::hardware_concurrency(), kMaxEmbeddingThreads, groups.size()});
    std::vector<std::future<void>> others;
    while (others.size() + 1 < threads) others.push_back(std::async(std::launch::async, work));
    work();
    for (auto& other : others) other.get();
    return vectors;
  }

 private:
  struct TextGroup {
    std::vector<std::size_t> places;
    std::vector<std::int64_t> tokens;
  };

  // Short texts of one length share a pass over the weights, with no padding and in no more memory than a long text.
  std::vector<TextGroup> group_by_length(const std::vector<std::string>& texts) const {
    std::vector<TextGroup> groups;
    std::map<std::size_t, std::size_t> group_of_length;
    for (std::size_t place = 0; place < texts.size(); ++place) {
      const std::vector<std::int64_t> tokens = files_.tokenizer.encode(texts[place], files_.max_tokens);
      std::size_t& open = group_of_length.try_emplace(tokens.size(), groups.size()).first->second;
      if (open == groups.size() || groups[open].tokens.size() + tokens.size() > kMaxTokens) {
        open = groups.size();
        groups.emplace_back();
      }
      groups[open].places.push_back(place);
      std::ranges::copy(tokens, std::back_inserter(groups[open].tokens));
    }
    return groups;
  }

  void embed_group(const TextGroup& group, std::vector<Embedding>& vectors) const {
    const OnnxEncoder::States states = encoder_.encode(group.tokens, group.places.size());
    const std::size_t values_of_text = states.values.size() / group.places.size();
    const std::size_t pooled = files_.pools_first_token ? states.width : values_of_text;
    for (std::size_t text = 0; text < group.places.size(); ++text) {
      Embedding sum(states.width);
      for (std::size_t value = 0; value < pooled; ++value)
        sum[value % states.width] += states.values[text * values_of_text + value];
      vectors[group.places[text]] = unit_vector(std::move(sum));
    }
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
