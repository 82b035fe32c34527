#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

// BERT's tokenizer, as a Hugging Face tokenizer.json describes it. "[SEP]" in a text is text, never the token.
class WordPiece {
 public:
  // Fault::invalid if the file describes another kind of tokenizer.
  explicit WordPiece(std::string_view tokenizer_json);

  // [CLS], the pieces, [SEP]. Pieces past `max_tokens` in all are left out.
  std::vector<std::int64_t> encode(std::string_view text, std::size_t max_tokens) const;

 private:
  std::u32string normalise(std::string_view text) const;
  void add_pieces(std::u32string_view word, std::vector<std::int64_t>& tokens) const;

  std::map<std::u32string, std::int64_t, std::less<>> vocabulary_;
  std::u32string continuation_;
  std::size_t max_word_ = 0;
  std::int64_t unknown_ = 0;
  std::int64_t first_ = 0;
  std::int64_t last_ = 0;
  bool clean_ = true;
  bool split_chinese_ = true;
  bool strip_accents_ = true;
  bool lower_case_ = true;
};

}  // namespace tercet::agent
