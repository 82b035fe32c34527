#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// How a Dockerfile's text falls into instructions, words and here-documents. Bad text throws Fault::invalid.
namespace tercet::sandbox {

inline constexpr std::size_t kMaxDockerfileBytes = std::size_t{1} << 20;

// Without a byte-order mark or line endings.
std::vector<std::string> lines_of_text(std::string_view text);

// Removes the first word and the blanks after it. The word keeps its quotes and backslashes.
std::string take_quoted_word(std::string_view& text);
std::vector<std::string> quoted_words(std::string_view text);
// As in Docker, what is not a JSON list of strings is ordinary text.
std::optional<std::vector<std::string>> json_words(std::string_view text);

// A word that expands to this text with its variables replaced.
std::string interpolating_word(std::string_view text);

struct HereDocument {
  std::string name;
  std::string body;
  bool is_literal = false;
};

class InstructionReader {
 public:
  explicit InstructionReader(std::string_view text) : lines_(lines_of_text(text)) {}

  // Joins continued lines, between which there may be comments and empty ones. Empty at the end.
  std::string next();
  int line() const { return line_; }  // where that began
  // Takes the lines of a here-document, if the word opens one. `following` is the name after a lone <<.
  std::optional<HereDocument> here_document(const std::string& word, const std::string& following = "");

 private:
  std::vector<std::string> lines_;
  std::size_t next_ = 0;
  int line_ = 0;
  int shifts_ = 0;
};

}  // namespace tercet::sandbox
