#include "manager/template_group.h"

#include <algorithm>

#include "common/encoding.h"
#include "common/error.h"
#include "image/text.h"
#include "manager/templates.h"

namespace tercet::sandbox {
namespace {

std::string checked_word(const char* what, const std::string& text, const std::string& marks) {
  std::string word = lower_case(trim_space(text));
  const std::string letters = "abcdefghijklmnopqrstuvwxyz0123456789_";
  if (word.size() > 128 || word.find_first_of(letters) != 0 ||
      word.find_first_not_of(letters + marks) != std::string::npos)
    throw Error(Fault::invalid, in_quotes(text) + " cannot be a " + what +
                                    ", which is up to 128 letters, digits and _, with any of " + marks +
                                    " after the first");
  return word;
}

}  // namespace

TemplateReference split_reference(const std::string& text) {
  const std::string lower = lower_case(trim_space(text));
  const std::size_t colon = lower.find_last_of(":/");  // a colon before a slash is a registry's port
  if (colon == std::string::npos || lower[colon] == '/' || colon + 1 == lower.size()) return {lower, ""};
  return {lower.substr(0, colon), lower.substr(colon + 1)};
}

std::string checked_template_name(const std::string& text) { return checked_word("template's name", text, "-./"); }

std::string checked_tag(const std::string& text) {
  std::string tag = checked_word("tag", text, "-.");
  if (tag.size() == 36 && std::ranges::count(tag, '-') == 4 &&
      tag.find_first_not_of("0123456789abcdef-") == std::string::npos)
    throw Error(Fault::invalid, "a tag cannot be a UUID, since NAME:UUID names a build");
  return tag;
}

std::string tag_of(const SnapshotInfo& entry) {
  return entry.id == entry.template_id() ? kDefaultTag : entry.name.substr(entry.build.name.size() + 1);
}

SnapshotInfo entry_for_tag(SnapshotInfo build, const std::string& tag) {
  build.id = tag == kDefaultTag ? build.build.template_id : new_id('t');
  build.name = tag == kDefaultTag ? build.build.name : build.build.name + ':' + tag;
  build.created_at = std::chrono::system_clock::now();
  return build;
}

const SnapshotInfo* TemplateGroup::find(const std::string& tag_or_build) const {
  for (const SnapshotInfo& entry : entries)
    if (tag_of(entry) == tag_or_build || entry.build.id == tag_or_build) return &entry;
  return nullptr;
}

SnapshotInfo TemplateGroup::summary() const {
  const SnapshotInfo* usual = find(kDefaultTag);
  SnapshotInfo summary = usual != nullptr ? *usual : entries.front();
  summary.id = std::string(summary.template_id());
  if (usual == nullptr) summary.name = summary.build.name;
  return summary;
}

std::vector<SnapshotInfo> TemplateGroup::builds() const {
  std::vector<SnapshotInfo> own = entries;
  std::erase_if(own, [](const SnapshotInfo& entry) { return tag_of(entry) != entry.build.id; });
  return own;
}

std::vector<std::string> TemplateGroup::tags_of(const std::string& build_id) const {
  std::vector<std::string> tags;
  for (const SnapshotInfo& entry : entries)
    if (entry.build.id == build_id && tag_of(entry) != build_id) tags.push_back(tag_of(entry));
  return tags;
}

std::map<std::string, TemplateGroup> group_templates(std::vector<SnapshotInfo> entries) {
  std::ranges::sort(entries, std::greater(), &SnapshotInfo::created_at);
  std::map<std::string, TemplateGroup> groups;
  for (const SnapshotInfo& entry : entries) groups[entry.template_id()].entries.push_back(entry);
  return groups;
}

}  // namespace tercet::sandbox
