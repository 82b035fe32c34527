#pragma once

#include <map>
#include <string>
#include <vector>

#include "manager/sandbox_info.h"

// A built template is several entries in the catalog, so that each name starts sandboxes as any other does: NAME:BUILD
// for each build, NAME:TAG for each tag, and NAME, with the template's id, for the tag "default".
namespace tercet::sandbox {

inline constexpr const char* kDefaultTag = "default";

struct TemplateReference {
  std::string name;
  std::string tag;  // or a build's id; empty if there is none
};
TemplateReference split_reference(const std::string& text);  // in lower case, as E2B has it

// These return the text in lower case, or throw Fault::invalid.
std::string checked_template_name(const std::string& text);
std::string checked_tag(const std::string& text);

std::string tag_of(const SnapshotInfo& entry);  // for a build's own entry, its id
SnapshotInfo entry_for_tag(SnapshotInfo build, const std::string& tag);

// The entries of one template id. A snapshot, or a booted image, is a group of one.
struct TemplateGroup {
  std::vector<SnapshotInfo> entries;  // newest first

  const SnapshotInfo* find(const std::string& tag_or_build) const;
  SnapshotInfo summary() const;  // its default or newest build, under the template's own id and name
  std::vector<SnapshotInfo> builds() const;
  std::vector<std::string> tags_of(const std::string& build_id) const;
};

std::map<std::string, TemplateGroup> group_templates(std::vector<SnapshotInfo> entries);

}  // namespace tercet::sandbox
