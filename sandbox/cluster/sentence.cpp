#include "cluster/sentence.h"

#include <sstream>

namespace tercet::sandbox {

Sentence Sentence::decode(const std::optional<Etcd::Entry>& stored) {
  if (!stored) return {};
  Sentence sentence{.revision = stored->revision};
  std::istringstream words(stored->value);
  words >> sentence.pass >> sentence.done >> sentence.author;
  for (std::string mark; words >> mark;) sentence.marks.insert(sentence.marks.end(), mark);
  return sentence;
}

std::string Sentence::encode() const {
  std::string text = std::to_string(pass) + (done ? " 1 " : " 0 ") + author;
  for (const std::string& mark : marks) text.append(" ").append(mark);
  return text;
}

}  // namespace tercet::sandbox
