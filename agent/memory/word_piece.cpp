#include "memory/word_piece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"

namespace tercet::agent {
namespace {

constexpr char32_t kReplacement = 0xfffd;

std::u32string code_points(std::string_view text) {
  std::u32string points;
  while (!text.empty()) {
    utf8proc_int32_t point = 0;
    const auto used =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &point);
    points += used > 0 ? static_cast<char32_t>(point) : kReplacement;
    text.remove_prefix(used > 0 ? static_cast<std::size_t>(used) : 1);
  }
  return points;
}

const utf8proc_property_t& properties(char32_t point) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(point));
}

bool is_in_categories(char32_t point, utf8proc_category_t first, utf8proc_category_t last) {
  const int category = properties(point).category;
  return category >= first && category <= last;
}

bool is_white(char32_t point) {
  return (point >= U'\t' && point <= U'\r') || point == 0x85 ||
         is_in_categories(point, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_noise(char32_t point) {
  if (point == U'\t' || point == U'\n' || point == U'\r') return false;
  return point == kReplacement || is_in_categories(point, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

// BERT counts ASCII's symbols as punctuation too.
bool is_punctuation(char32_t point) {
  return is_in_categories(point, UTF8PROC_CATEGORY_PC, point < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

bool is_chinese(char32_t point) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> kBlocks = {{{0x3400, 0x4dbf},
                                                                     {0x4e00, 0x9fff},
                                                                     {0xf900, 0xfaff},
                                                                     {0x20000, 0x2a6df},
                                                                     {0x2a700, 0x2b81f},
                                                                     {0x2b920, 0x2ceaf},
                                                                     {0x2f800, 0x2fa1f}}};
  return std::ranges::any_of(kBlocks, [&](auto block) { return point >= block.first && point <= block.second; });
}

void add_without_accents(char32_t point, std::u32string& to) {
  std::array<utf8proc_int32_t, 8> parts{};
  const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(point), parts.data(), std::ssize(parts),
                                             UTF8PROC_DECOMPOSE, nullptr);
  for (utf8proc_ssize_t index = 0; index < count; ++index) {
    const auto part = static_cast<char32_t>(parts.at(static_cast<std::size_t>(index)));
    if (properties(part).category != UTF8PROC_CATEGORY_MN) to += part;
  }
}

}  // namespace

WordPiece::WordPiece(std::string_view tokenizer_json) try {
  const Json file = parse_json(tokenizer_json);
  const Json& model = file.at("model");
  const Json& normaliser = file.at("normalizer");
  if (!model.contains("continuing_subword_prefix") || model.value("type", "WordPiece") != "WordPiece" ||
      normaliser.at("type") != "BertNormalizer" || file.at("pre_tokenizer").at("type") != "BertPreTokenizer")
    throw Error(Fault::invalid,
                "only BERT's WordPiece tokenizer runs locally; put this model behind an embeddings server");
  clean_ = normaliser.at("clean_text");
  split_chinese_ = normaliser.at("handle_chinese_chars");
  lower_case_ = normaliser.at("lowercase");
  strip_accents_ = normaliser.at("strip_accents").is_null() ? lower_case_ : normaliser.at("strip_accents").get<bool>();
  continuation_ = code_points(model.at("continuing_subword_prefix").get<std::string>());
  max_word_ = model.at("max_input_chars_per_word");
  const Json& pieces = model.at("vocab");
  unknown_ = pieces.at(model.at("unk_token").get<std::string>());
  first_ = pieces.at("[CLS]");
  last_ = pieces.at("[SEP]");
  for (const auto& [piece, id] : pieces.items()) vocabulary_.emplace(code_points(piece), id);
} catch (const Json::exception& error) {
  throw Error(Fault::invalid, std::string("it does not describe BERT's WordPiece tokenizer: ") + error.what());
}

std::u32string WordPiece::normalise(std::string_view text) const {
  std::u32string normal;
  for (const char32_t point : code_points(text)) {
    if (clean_ && is_noise(point)) continue;
    const bool stands_alone = split_chinese_ && is_chinese(point);
    if (stands_alone) normal += U' ';
    if (strip_accents_)
      add_without_accents(point, normal);
    else
      normal += point;
    if (stands_alone) normal += U' ';
  }
  if (lower_case_)
    for (char32_t& point : normal)
      point = static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(point)));
  return normal;
}

void WordPiece::add_pieces(std::u32string_view word, std::vector<std::int64_t>& tokens) const {
  const std::size_t before = tokens.size();
  std::size_t start = 0;
  while (start < word.size() && word.size() <= max_word_) {
    std::u32string piece = start == 0 ? U"" : continuation_;
    const std::size_t mark = piece.size();
    piece += word.substr(start);
    while (piece.size() > mark && !vocabulary_.contains(piece)) piece.pop_back();
    if (piece.size() == mark) break;
    tokens.push_back(vocabulary_.at(piece));
    start += piece.size() - mark;
  }
  if (start == word.size()) return;
  tokens.resize(before);
  tokens.push_back(unknown_);
}

std::vector<std::int64_t> WordPiece::encode(std::string_view text, std::size_t max_tokens) const {
  const std::u32string normal = normalise(text);
  std::vector<std::int64_t> tokens = {first_};
  for (auto start = normal.begin(); start != normal.end() && tokens.size() < max_tokens;) {
    auto end =
        std::find_if(start, normal.end(), [](char32_t point) { return is_white(point) || is_punctuation(point); });
    if (end == start) ++end;
    if (!is_white(*start)) add_pieces({start, end}, tokens);
    start = end;
  }
  tokens.resize(std::min(tokens.size(), max_tokens - 1));
  tokens.push_back(last_);
  return tokens;
}

}  // namespace tercet::agent
