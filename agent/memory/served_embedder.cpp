#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "memory/embedder.h"

namespace tercet::agent {
namespace {

// The server's tokenizer is unknown, but a token is at least a byte, and small models read 512 tokens.
constexpr std::size_t kMaxServedBytes = 500;
constexpr std::size_t kTextsPerRequest = 31;

class ServedEmbedder final : public Embedder {
 public:
  ServedEmbedder(std::string model, PostEmbeddings post) : model_(std::move(model)), post_(std::move(post)) {}

  std::string name() const override { return model_.empty() ? "the server's model" : "the served model " + model_; }
  std::string identity() const override { return "served:" + model_; }
  bool fits(std::string_view text) const override { return text.size() <= kMaxServedBytes; }

  std::vector<Embedding> embed(const std::vector<std::string>& texts) override {
    std::vector<Embedding> vectors;
    while (vectors.size() < texts.size()) {
      const auto some =
          std::span(texts).subspan(vectors.size(), std::min(kTextsPerRequest, texts.size() - vectors.size()));
      // A server can be restarted with another model at any time, so the probe goes with each request.
      std::vector<std::string> input(some.begin(), some.end());
      input.emplace_back(kProbeText);
      std::vector<Embedding> reply = request(input);
      if (probe_.empty()) probe_ = reply.back();
      if (!is_same_model(probe_, reply.back()))
        throw Error(Fault::conflict,
                    "the embedding model has changed: the server now gives other vectors for " + name());
      std::move(reply.begin(), reply.end() - 1, std::back_inserter(vectors));
    }
    return vectors;
  }

 private:
  std::vector<Embedding> request(const std::vector<std::string>& input) {
    const std::string body = post_(dump_json({{"model", model_}, {"input", input}, {"encoding_format", "float"}}));
    try {
      const Json data = parse_json(body).at("data");
      if (data.size() != input.size()) throw Error(Fault::invalid, "it does not hold one vector for each text");
      std::vector<Embedding> vectors(input.size());
      for (std::size_t place = 0; place < data.size(); ++place)
        vectors.at(data.at(place).value("index", place)) = unit_vector(data.at(place).at("embedding"));
      for (const Embedding& vector : vectors)
        if (vector.size() != vectors.front().size()) throw Error(Fault::invalid, "its vectors differ in length");
      return vectors;
    } catch (const std::exception& error) {
      throw Error(Fault::invalid, std::string("the embedder's reply is not a list of embeddings: ") + error.what());
    }
  }

  std::string model_;
  PostEmbeddings post_;
  Embedding probe_;
};

}  // namespace

std::unique_ptr<Embedder> served_embedder(std::string model, PostEmbeddings post) {
  return std::make_unique<ServedEmbedder>(std::move(model), std::move(post));
}

}  // namespace tercet::agent
