#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

inline constexpr std::size_t kMaxPassageBytes = 1000;

struct Passage {
  std::string text;
  std::int64_t line = 1;  // where it starts
};

// Cuts UTF-8 text into passages that an embedder reads whole: at Markdown headings, then at paragraphs, sentences,
// lines and words. Each passage starts with the heading that it stands under. Only white space is lost.
std::vector<Passage> split_passages(std::string_view text, const std::function<bool(std::string_view)>& fits);

}  // namespace tercet::agent
