#include "memory/passages.h"

#include <algorithm>

namespace tercet::agent {
namespace {

constexpr std::string_view kBlank = " \t\r\n\f\v";
constexpr std::size_t kMaxHeadingBytes = 100;
constexpr std::size_t kShortParagraphBytes = 120;  // too little to be found by, so it joins the next

std::string_view without_margins(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

bool is_heading(std::string_view line) {
  const std::size_t marks = line.find_first_not_of('#');
  return marks >= 1 && marks <= 6 && line[marks] == ' ' && line.size() <= kMaxHeadingBytes;
}

// The best place to cut a text that is longer than `limit`. Never 0, and never inside a character.
std::size_t cut_before(std::string_view text, std::size_t limit) {
  const std::string_view head = text.substr(0, limit);
  for (const std::string_view mark : {"\n\n", ".\n", ". ", "? ", "! ", "。", "\n", " "})
    if (const std::size_t at = head.rfind(mark); at != std::string_view::npos && at >= limit / 3)
      return at + mark.size();
  const auto is_inside = [&](std::size_t at) { return at < text.size() && (text[at] & 0xc0) == 0x80; };
  std::size_t cut = limit;
  while (cut > 0 && is_inside(cut)) --cut;
  if (cut > 0) return cut;
  for (cut = 1; is_inside(cut) && cut < 4;) ++cut;
  return cut;
}

class Splitter {
 public:
  Splitter(std::string_view text, const std::function<bool(std::string_view)>& fits) : text_(text), fits_(fits) {}

  std::vector<Passage> split() && {
    bool is_in_code = false;
    for (std::size_t start = 0; start < text_.size();) {
      const std::size_t end = std::min(text_.find('\n', start), text_.size());
      const std::string_view line = without_margins(text_.substr(start, end - start));
      if (line.starts_with("```") || line.starts_with("~~~")) is_in_code = !is_in_code;
      if (!is_in_code && is_heading(line)) {
        add_body(start);
        start_section(line);
        body_start_ = end;
      } else if (!is_in_code && line.empty() && start >= body_start_ + kShortParagraphBytes) {
        add_body(start);
      }
      start = end + 1;
    }
    add_body(text_.size());
    if (!is_heading_used_) add(heading_, heading_);
    return std::move(passages_);
  }

 private:
  std::size_t offset_of(std::string_view part) const { return static_cast<std::size_t>(part.data() - text_.data()); }

  void start_section(std::string_view heading) {
    // A title directly above a heading is part of it, while both are short.
    if (!is_heading_used_) {
      const std::string_view both =
          text_.substr(offset_of(heading_), offset_of(heading) + heading.size() - offset_of(heading_));
      if (both.size() <= kMaxHeadingBytes)
        heading = both;
      else
        add(heading_, heading_);
    }
    heading_ = heading;
    is_heading_used_ = false;
  }

  void add_body(std::size_t end) {
    std::string_view rest = without_margins(text_.substr(body_start_, end - body_start_));
    body_start_ = end;
    const std::string prefix = heading_.empty() ? "" : std::string(heading_) + '\n';
    while (!rest.empty()) {
      std::string_view piece;
      for (std::size_t limit = kMaxPassageBytes - prefix.size();; limit = piece.size() * 3 / 4) {
        piece = without_margins(rest.size() <= limit ? rest : rest.substr(0, cut_before(rest, limit)));
        if (piece.size() <= 4 || fits_(prefix + std::string(piece))) break;
      }
      add(prefix + std::string(piece), piece);
      is_heading_used_ = true;
      rest = without_margins(rest.substr(piece.size()));
    }
  }

  void add(std::string_view passage, std::string_view place) {
    const std::size_t offset = offset_of(place);
    line_ += std::ranges::count(text_.substr(counted_, offset - counted_), '\n');
    counted_ = offset;
    passages_.push_back({std::string(passage), line_});
  }

  std::string_view text_;
  const std::function<bool(std::string_view)>& fits_;
  std::string_view heading_;
  bool is_heading_used_ = true;
  std::size_t body_start_ = 0;
  std::size_t counted_ = 0;
  std::int64_t line_ = 1;
  std::vector<Passage> passages_;
};

}  // namespace

std::vector<Passage> split_passages(std::string_view text, const std::function<bool(std::string_view)>& fits) {
  return Splitter(text, fits).split();
}

}  // namespace tercet::agent
