#include <algorithm>
#include <random>

#include "image/file_tree.h"
#include "tests/image_support.h"

namespace tercet::sandbox::image_test {
namespace {

FileNode node_of(unsigned type, std::uint32_t owner = 0, const std::string& target = "") {
  return {.attributes = {.mode = type | 0755, .user = owner}, .link_target = target};
}

// Every node gets an owner of its own, which then identifies it. A folder that no layer lists has owner 0.
struct Identity {
  bool is_folder = true;
  std::uint32_t owner = 0;
  bool operator==(const Identity&) const = default;
};
using Listing = std::map<std::string, Identity>;

Listing list(const FileTree& tree) {
  Listing listing;
  std::vector<std::pair<std::string, const FileNode*>> pending{{"", &tree.root()}};
  while (!pending.empty()) {
    const auto [prefix, parent] = pending.back();
    pending.pop_back();
    for (const auto& [name, child] : parent->children) {
      listing[prefix + name] = {child.node->is(S_IFDIR), child.node->attributes.user};
      pending.emplace_back(prefix + name + "/", child.node.get());
    }
  }
  return listing;
}

std::string paths_in(const FileTree& tree) {
  std::string paths;
  for (const auto& [path, identity] : list(tree)) paths += (paths.empty() ? "" : " ") + path;
  return paths;
}

// The model is the specification's own recipe on a flat table: first a layer's whiteouts, then its files.
struct RandomLayer {
  std::vector<std::string> whiteouts;
  Listing files;

  void apply_to(Listing& model) const {
    const auto erase_below = [&](const std::string& prefix) {
      std::erase_if(model, [&](const auto& item) { return item.first.starts_with(prefix); });
    };
    for (const std::string& whiteout : whiteouts) {
      const std::string parent = whiteout.substr(0, whiteout.find(".wh."));
      erase_below(whiteout.ends_with(".opq") ? parent : parent + whiteout.back());
    }
    for (const auto& [path, identity] : files) {
      if (!identity.is_folder) erase_below(path + "/");
      model[path] = identity;
    }
  }
};

std::string random_folder(std::mt19937& random) {
  std::string path;
  for (auto depth = random() % 4; depth > 0; --depth) path.append({static_cast<char>('a' + random() % 3), '/'});
  return path;
}

RandomLayer random_layer(std::mt19937& random, std::uint32_t& next_owner) {
  RandomLayer layer;
  for (int count = 0; count < 10; ++count) {
    const std::string parent = random_folder(random);
    const char name = static_cast<char>('a' + random() % 3);
    if (const auto kind = random() % 10; kind < 3) {
      layer.whiteouts.push_back(parent + (kind == 0 ? ".wh..wh..opq" : std::string(".wh.") + name));
      continue;
    }
    bool under_folders = true;
    for (std::size_t end = 1; under_folders && end < parent.size(); end += 2)
      under_folders =
          layer.files.try_emplace(parent.substr(0, end), Identity{true, ++next_owner}).first->second.is_folder;
    if (under_folders) layer.files.try_emplace(parent + name, Identity{random() % 3 == 0, ++next_owner});
  }
  return layer;
}

TEST(FileTree, AgreesWithTheModelInAnyOrderOfEntries) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::uint32_t next_owner = 0;
    FileTree tree;
    Listing model;
    for (int number = 0; number < 6; ++number) {
      const RandomLayer layer = random_layer(random, next_owner);
      std::vector<std::string> order = layer.whiteouts;
      for (const auto& [path, identity] : layer.files) order.push_back(path);
      std::ranges::shuffle(order, random);
      tree.start_layer();
      for (const std::string& path : order) {
        const Identity identity = layer.files.contains(path) ? layer.files.at(path) : Identity{false};
        tree.add(path, node_of(identity.is_folder ? S_IFDIR : S_IFREG, identity.owner));
      }
      layer.apply_to(model);

      // A hard link to something from any layer, which later layers may replace or delete.
      const std::string target = random_folder(random) + "a";
      if (model.contains(target) && !model[target].is_folder) {
        tree.add_hard_link(std::to_string(number), target);
        model[std::to_string(number)] = model[target];
      }
      ASSERT_TRUE(list(tree) == model) << "seed " << seed << ", layer " << number << ": " << paths_in(tree);
    }
  }
}

TEST(FileTree, FollowsLinkedParentsInsideTheRoot) {
  FileTree tree;
  tree.start_layer();
  tree.add("usr/lib/old", node_of(S_IFREG));
  tree.add("lib", node_of(S_IFLNK, 0, "usr/lib"));
  tree.add("usr/out", node_of(S_IFLNK, 0, "../../../../etc"));
  tree.add("usr/absolute", node_of(S_IFLNK, 0, "/lib/.."));
  tree.start_layer();
  tree.add("./lib//new", node_of(S_IFREG));
  tree.add("lib/.wh.old", node_of(S_IFREG));
  tree.add("/usr/out/passwd", node_of(S_IFREG));
  tree.add_hard_link("usr/absolute/twin", "lib/new");
  EXPECT_EQ(paths_in(tree), "etc etc/passwd lib usr usr/absolute usr/lib usr/lib/new usr/out usr/twin");
}

TEST(FileTree, WhiteoutsOfAReplacedFolderDoNotFollowTheLinkThatReplacedIt) {
  FileTree tree;
  tree.start_layer();
  tree.add("bin/sh", node_of(S_IFREG));
  tree.add("usr/sh", node_of(S_IFREG));
  tree.start_layer();
  tree.add("bin", node_of(S_IFLNK, 0, "usr"));
  tree.add("bin/.wh.sh", node_of(S_IFREG));
  EXPECT_EQ(paths_in(tree), "bin usr usr/sh");
}

TEST(FileTree, UnderstandsTheMarksOfOverlayfsAndAufs) {
  FileTree tree;
  tree.start_layer();
  tree.add("one", node_of(S_IFREG));
  tree.add("two", node_of(S_IFREG));
  tree.start_layer();
  tree.add("one", node_of(S_IFCHR));
  tree.add(".wh..wh.aufs", node_of(S_IFREG));
  tree.add(".wh..wh.plnk", node_of(S_IFDIR));
  tree.add(".wh..wh.plnk/12.34", node_of(S_IFREG, 7));
  tree.add_hard_link(".wh.two", ".wh..wh.aufs");
  tree.add_hard_link("three", ".wh..wh.plnk/12.34");
  EXPECT_TRUE(list(tree) == (Listing{{"three", {false, 7}}})) << paths_in(tree);
}

TEST(FileTree, RefusesWhatNoFileSystemCouldHold) {
  FileTree tree;
  tree.start_layer();
  std::string deep;
  for (int level = 0; level < 200; ++level) deep += "d/";
  tree.add("loop", node_of(S_IFLNK, 0, "loop"));
  tree.add("deep", node_of(S_IFLNK, 0, deep));
  tree.add("long", node_of(S_IFLNK, 0, std::string(256, 'n')));
  tree.add("plain", node_of(S_IFREG));
  std::string winding;
  for (int turn = 0; turn < 600; ++turn) winding += "d/../";
  tree.add("winding", node_of(S_IFLNK, 0, winding));
  const Files cases{{"../x", "leaves the image's root"},
                    {"a/../../x", "leaves the image's root"},
                    {"loop/x", "40 symbolic links"},
                    {"winding/x", "1024 names"},
                    {"deep/" + deep + "x", "256 levels"},
                    {"long/x", "255 bytes in a name"},
                    {std::string(256, 'n'), "255 bytes in a name"},
                    {std::string(4096, '/'), "4095 bytes in a path"},
                    {"plain/x", "is not a folder"},
                    {".", "the root must be a folder"},
                    {"d/.wh...", "names no file"}};
  for (const auto& bad : cases)
    EXPECT_TRUE(fails_with(Fault::invalid, bad.second, [&] { tree.add(bad.first, node_of(S_IFREG)); }));
  for (const char* target : {"missing", "d", "/", "/etc/passwd"})
    EXPECT_TRUE(fails_with(Fault::invalid, "missing or a folder", [&] { tree.add_hard_link("link", target); }));
  EXPECT_TRUE(fails_with(Fault::invalid, "leaves", [&] { tree.add_hard_link("link", "../etc/passwd"); }));
  EXPECT_TRUE(fails_with(Fault::invalid, "no target", [&] { tree.add("link", node_of(S_IFLNK)); }));
}

TEST(FileTree, BoundsTheMemoryOfNamesAndAttributes) {
  FileTree tree;
  FileNode heavy = node_of(S_IFREG);
  heavy.attributes.xattrs["user.a"] = std::string(1 << 20, 'x');
  EXPECT_TRUE(fails_with(Fault::invalid, "bytes of names and attributes", [&] {
    for (int count = 0; count < 1024; ++count) tree.add("same", heavy);
  }));
}

}  // namespace
}  // namespace tercet::sandbox::image_test
