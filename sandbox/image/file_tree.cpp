#include "image/file_tree.h"

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

constexpr std::string_view kWhiteoutPrefix = ".wh.";
constexpr std::string_view kOpaqueMarker = ".wh..wh..opq";
// Images from Docker's aufs driver carry its bookkeeping in such folders, and hard links into them.
constexpr std::string_view kAufsPrefix = ".wh..wh.";
constexpr std::size_t kMaxSymlinkHops = 40;
constexpr std::size_t kMaxWalkedNames = 1024;

void require_at_most(std::size_t value, std::size_t limit, const char* what) {
  if (value > limit) throw Error(Fault::invalid, "over the limit of " + std::to_string(limit) + " " + what);
}

std::vector<std::string> path_names(std::string_view path) {
  require_at_most(path.size(), FileTree::kMaxPathBytes, "bytes in a path");
  std::vector<std::string> names;
  for (std::string& name : split_on(path, '/')) {
    require_at_most(name.size(), FileTree::kMaxNameBytes, "bytes in a name");
    if (name == "..") {
      if (names.empty()) throw Error(Fault::invalid, "the path " + in_quotes(path) + " leaves the image's root");
      names.pop_back();
    } else if (name != ".") {
      names.push_back(std::move(name));
    }
  }
  return names;
}

bool is_aufs_file(const std::vector<std::string>& path) { return path.size() > 1 && path[0].starts_with(kAufsPrefix); }

}  // namespace

void FileTree::count_entry(std::size_t metadata_bytes) {
  require_at_most(++entries_, kMaxEntries, "entries in an image");
  require_at_most(metadata_bytes_ += metadata_bytes, kMaxMetadataBytes, "bytes of names and attributes in an image");
}

// Follows symbolic links as a process confined to the root would. Only Walk::create never returns null.
FileNode* FileTree::parent_of(const Names& path, Walk walk) {
  std::vector<FileNode*> trail{&root_};
  Names ahead(path.rbegin() + 1, path.rend());
  for (std::size_t hops = 0, walked = 0; !ahead.empty();) {
    require_at_most(++walked, kMaxWalkedNames, "names in a path and the links that it follows");
    const std::string name = std::move(ahead.back());
    ahead.pop_back();
    if (name == ".." && trail.size() > 1) trail.pop_back();
    if (name == "." || name == "..") continue;

    auto& children = trail.back()->children;
    auto found = children.find(name);
    const FileNode* node = found != children.end() ? found->second.node.get() : nullptr;
    const bool from_this_layer = node != nullptr && found->second.layer == layer_;
    if (node != nullptr && node->is(S_IFLNK)) {
      if (walk == Walk::find_in_lower_layers && from_this_layer) return nullptr;
      require_at_most(++hops, kMaxSymlinkHops, "symbolic links in a path");
      if (node->link_target.starts_with('/')) trail.resize(1);
      const Names target = split_on(node->link_target, '/');
      ahead.insert(ahead.end(), target.rbegin(), target.rend());
      continue;
    }
    if (node == nullptr || !node->is(S_IFDIR)) {
      if (walk != Walk::create) return nullptr;
      if (from_this_layer) throw Error(Fault::invalid, in_quotes(name) + " is not a folder");
      require_at_most(name.size(), kMaxNameBytes, "bytes in a name");
      count_entry(name.size());
      found = children.insert_or_assign(name, FileNode::Child{std::make_shared<FileNode>()}).first;
    }
    if (walk == Walk::create) found->second.layer = layer_;
    trail.push_back(found->second.node.get());
    require_at_most(trail.size(), kMaxDepth, "levels of folders");
  }
  return trail.back();
}

// NOLINTNEXTLINE(misc-no-recursion): kMaxDepth bounds it
void FileTree::remove_lower_children(FileNode& folder) const {
  if (std::exchange(folder.cleared_in_layer, layer_) == layer_) return;
  std::erase_if(folder.children, [&](const auto& named) { return named.second.layer != layer_; });
  for (auto& [name, child] : folder.children) remove_lower_children(*child.node);
}

bool FileTree::apply_whiteout(const Names& path) {
  if (path.empty() || !path.back().starts_with(kWhiteoutPrefix)) return false;
  const std::string hidden = path.back().substr(kWhiteoutPrefix.size());
  if (hidden.empty() || hidden == "." || hidden == "..") throw Error(Fault::invalid, "the whiteout names no file");
  FileNode* folder = parent_of(path, Walk::find_in_lower_layers);
  if (folder == nullptr) return true;
  if (path.back() == kOpaqueMarker) {
    remove_lower_children(*folder);
  } else if (const auto found = folder->children.find(hidden); found != folder->children.end()) {
    if (found->second.layer == layer_)
      remove_lower_children(*found->second.node);
    else
      folder->children.erase(found);
  }
  return true;
}

void FileTree::place(const Names& path, std::shared_ptr<FileNode> node) {
  if (path.empty()) {
    if (!node->is(S_IFDIR)) throw Error(Fault::invalid, "the root must be a folder");
    root_.attributes = std::move(node->attributes);
    return;
  }
  FileNode::Child& child = parent_of(path, Walk::create)->children[path.back()];
  child.layer = layer_;
  if (child.node && child.node->is(S_IFDIR) && node->is(S_IFDIR))
    child.node->attributes = std::move(node->attributes);
  else
    child.node = std::move(node);
}

void FileTree::add(std::string_view path, FileNode node) {
  Names names = path_names(path);
  std::size_t metadata_bytes = (names.empty() ? 0 : names.back().size()) + node.link_target.size();
  for (const auto& [name, value] : node.attributes.xattrs) metadata_bytes += name.size() + value.size() + 100;
  count_entry(metadata_bytes);
  if (node.is(S_IFLNK)) {
    if (node.link_target.empty()) throw Error(Fault::invalid, "the symbolic link has no target");
    require_at_most(node.link_target.size(), kMaxPathBytes, "bytes in a link's target");
  }
  // Device 0:0 is overlayfs's own whiteout, and the guest's overlay would take it for one.
  if (node.is(S_IFCHR) && node.device_major == 0 && node.device_minor == 0 && !names.empty())
    names.back().insert(0, kWhiteoutPrefix);

  if (is_aufs_file(names))
    aufs_links_[names.back()] = std::make_shared<FileNode>(std::move(node));
  else if (!apply_whiteout(names))
    place(names, std::make_shared<FileNode>(std::move(node)));
}

void FileTree::add_hard_link(std::string_view path, std::string_view target) {
  const Names names = path_names(path);
  count_entry(names.empty() ? 0 : names.back().size());
  if (is_aufs_file(names) || apply_whiteout(names)) return;  // aufs makes its whiteouts as hard links

  const Names target_names = path_names(target);
  std::shared_ptr<FileNode> node;
  if (is_aufs_file(target_names))
    node = aufs_links_[target_names.back()];
  else if (const FileNode* folder = target_names.empty() ? nullptr : parent_of(target_names, Walk::find))
    if (const auto found = folder->children.find(target_names.back()); found != folder->children.end())
      node = found->second.node;
  if (!node || node->is(S_IFDIR))
    throw Error(Fault::invalid, "the hard link's target " + in_quotes(target) + " is missing or a folder");
  place(names, std::move(node));
}

}  // namespace tercet::sandbox
