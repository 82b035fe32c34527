#include "image/dockerfile_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {

std::vector<std::string> lines_of_text(std::string_view text) {
  if (text.size() > kMaxDockerfileBytes) throw Error(Fault::invalid, "it is larger than 1 MiB");
  if (text.find('\0') != std::string_view::npos)
    throw Error(Fault::invalid, "it has NUL bytes, as UTF-16 has; save it as UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const char ending = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  std::vector<std::string> lines;
  while (!text.empty()) {
    std::string& line = lines.emplace_back(text.substr(0, text.find(ending)));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    line.erase(line.find_last_not_of('\r') + 1);
  }
  return lines;
}

std::string take_quoted_word(std::string_view& text) {
  std::size_t end = 0;
  for (char quote = 0; end < text.size() && (quote != 0 || (text[end] != ' ' && text[end] != '\t')); ++end) {
    if (text[end] == '\\' && quote != '\'')
      ++end;
    else if (quote == 0 ? text[end] == '"' || text[end] == '\'' : text[end] == quote)
      quote = quote == 0 ? text[end] : '\0';
  }
  std::string word(text.substr(0, end));
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t", end)));
  return word;
}

std::vector<std::string> quoted_words(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) words.push_back(take_quoted_word(text));
  return words;
}

std::optional<std::vector<std::string>> json_words(std::string_view text) {
  if (!text.starts_with('[')) return std::nullopt;
  const auto list = nlohmann::json::parse(text, nullptr, false);
  if (list.is_discarded() || !std::ranges::all_of(list, &nlohmann::json::is_string)) return std::nullopt;
  return list.get<std::vector<std::string>>();
}

std::string interpolating_word(std::string_view text) {
  std::string word = "\"";
  for (std::size_t index = 0; index < text.size(); ++index) {
    const std::string_view pair = text.substr(index, 2);
    if (pair[0] == '\\' || pair[0] == '"') word += '\\';
    word += text[pair == "\\$" || pair == "\\\\" ? ++index : index];
  }
  return word + '"';
}

std::string InstructionReader::next() {
  std::string text;
  while (next_ < lines_.size()) {
    const std::string& line = lines_[next_++];
    const std::string bare = without_blanks(line);
    if (line_ == 0 && bare.starts_with('#') && bare.ends_with('`') && lower_case(bare).find("escape") < 4)
      throw Error(Fault::invalid, "the directive escape=` is not supported");
    if (bare.empty() || bare.starts_with('#')) continue;
    if (text.empty()) line_ = static_cast<int>(next_);
    const bool goes_on = bare.ends_with('\\') && !bare.ends_with("\\\\");
    text += goes_on ? line.substr(0, line.rfind('\\')) : line;
    if (!goes_on) break;
  }
  return without_blanks(text);
}

std::optional<HereDocument> InstructionReader::here_document(const std::string& word, const std::string& following) {
  const std::size_t start = word.find_first_not_of("0123456789");
  if (start == std::string::npos || word.compare(start, 2, "<<") != 0) return std::nullopt;
  HereDocument document{word.substr(start + 2)};
  const bool strips_tabs = document.name.starts_with('-');
  document.name.erase(0, strips_tabs ? 1 : 0);
  const bool apart = document.name.empty();
  if (apart) document.name = following;
  document.is_literal = std::erase_if(document.name, [](char letter) { return letter == '"' || letter == '\''; }) > 0;
  if (document.name.empty() || document.name.starts_with('<')) return std::nullopt;

  for (std::size_t index = next_; index < lines_.size(); ++index) {
    const std::string& whole = lines_[index];
    const std::string line = whole.substr(strips_tabs ? std::min(whole.size(), whole.find_first_not_of('\t')) : 0);
    if (line == document.name) {
      next_ = index + 1;
      return document;
    }
    document.body += line + '\n';
  }
  if (++shifts_ > 256)  // each has read to the file's end
    throw Error(Fault::invalid, "more than 256 << open no here-document");
  if (apart) return std::nullopt;  // a shift, as in $((1 << 4))
  throw Error(Fault::invalid, "no line ends the here-document " + in_quotes(document.name) +
                                  ": that word must stand alone, without blanks");
}

}  // namespace tercet::sandbox
