#include "image/image_choice.h"

#include <algorithm>
#include <set>

#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

// Zero is no match. Names are a bare tag, NAME:TAG or HOST/NAME:TAG, as the tool that wrote them pleased.
int tag_match(const IndexEntry& entry, const std::string& tag) {
  int best = 0;
  for (const std::string& name : entry.names) {
    if (name == tag || name == tag + ":latest") return 2;
    if (name.ends_with("/" + tag) || name.ends_with(":" + tag) || name.ends_with("/" + tag + ":latest")) best = 1;
  }
  return best;
}

int platform_match(const IndexEntry& entry) {
  if (entry.platform.empty() || entry.platform == "linux/amd64" || entry.platform == "linux/amd64/v1") return 3;
  if (entry.platform == "linux/amd64/v2") return 2;
  return entry.platform.starts_with("linux/amd64/") ? 1 : 0;
}

// False, with the entries untouched, if none matches.
template <class Score>
bool keep_best(std::vector<IndexEntry>& entries, Score score) {
  int best = 0;
  for (const IndexEntry& entry : entries) best = std::max(best, score(entry));
  std::erase_if(entries, [&](const IndexEntry& entry) { return score(entry) < best; });
  return best > 0;
}

std::string listed(const std::vector<IndexEntry>& entries, bool by_platform) {
  std::set<std::string> labels;
  for (const IndexEntry& entry : entries) {
    const std::string name = entry.names.empty() ? "(no tag)" : entry.names.front();
    labels.insert(by_platform ? entry.platform : name);
  }
  std::string text;
  for (const std::string& label : labels) text += (text.empty() ? "" : ", ") + label;
  return in_quotes(text);
}

}  // namespace

IndexEntry choose_image(std::vector<IndexEntry> entries, const std::string& tag) {
  if (entries.empty()) throw Error(Fault::invalid, "it holds no image");
  if (!tag.empty() && !keep_best(entries, [&](const IndexEntry& entry) { return tag_match(entry, tag); }))
    throw Error(Fault::not_found, "it has no tag " + in_quotes(tag) + ", only " + listed(entries, false));
  if (!keep_best(entries, platform_match))
    throw Error(Fault::invalid, "it has no version for linux/amd64, only for " + listed(entries, true));
  if (std::ranges::any_of(entries, [&](const IndexEntry& entry) { return entry.target != entries[0].target; }) &&
      std::ranges::any_of(
          entries, [&](const IndexEntry& entry) { return entry.names != entries[0].names || entry.platform.empty(); }))
    throw Error(Fault::invalid, "it holds several images, so add :TAG for one of " + listed(entries, false));
  return std::move(entries.front());
}

}  // namespace tercet::sandbox
