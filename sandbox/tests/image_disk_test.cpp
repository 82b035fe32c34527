#include <fcntl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "image/layer.h"
#include "tests/image_support.h"

namespace tercet::sandbox::image_test {
namespace {

using ImageDisk = ImageTest;

std::string noise(std::mt19937& random, std::size_t size) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

TEST_F(ImageDisk, HoldsFilesAndFoldersOfEveryAwkwardSize) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<Entry> entries{folder("many"), folder("empty")};
  for (const std::size_t edge : {0, 4096 - 64, 4096, 8192, 1 << 20})
    for (const std::size_t size : {std::max<std::size_t>(edge, 1) - 1, edge + 1, edge})
      entries.push_back(file("size" + std::to_string(size), noise(random, size)));
  for (int number = 0; number < 600; ++number) {
    Entry entry = file("many/" + std::string(1 + random() % 250, "!-az\xc3"[number % 5]) + std::to_string(number),
                       noise(random, random() % 5000));
    if (number % 7 == 0) entry.xattrs["user.padding"] = noise(random, random() % 6000);
    entries.push_back(entry);
  }
  entries.push_back(file("zeros", std::string(9000, '\0')));
  entries.push_back(file("caf\xc3\xa9 e\xcc\x81", "not normalised"));
  Files expected;
  for (const Entry& entry : entries) expected[entry.path] = S_ISDIR(entry.mode) ? "/" : entry.data;
  for (const std::size_t length : {1, 4000, 4095}) {
    entries.push_back(symlink("link" + std::to_string(length), std::string(length, 'x')));
    expected[entries.back().path] = "-> " + entries.back().data;
  }
  EXPECT_TRUE(files_of(layout_of({tar(entries)})) == expected);
}

TEST_F(ImageDisk, DependsOnlyOnTheFilesThatSurvive) {
  const std::string secret(20000, 's');
  const fs::path layered = build(layout_of({tar({file("b", secret), file("c", secret), file("z", "kept")}), tar({}), "",
                                            tar({file(".wh.b"), file("c", "new"), file("a", "first")})}));
  const fs::path flat = build(layout_of({tar({file("a", "first"), file("c", "new"), file("z", "kept")})}));
  EXPECT_TRUE(read_file(layered) == read_file(flat));
}

TEST_F(ImageDisk, KeepsAHardLinkWhoseTargetIsReplacedOrDeleted) {
  EXPECT_EQ(
      files_of(layout_of({tar({file("a", "old a"), file("b", "old b"), hard_link("a2", "a")}),
                          tar({hard_link("b2", "./b"), hard_link("a", "a")}), tar({file("a", "new"), file(".wh.b")})})),
      (Files{{"a", "new"}, {"a2", "old a"}, {"b2", "old b"}}));
}

TEST_F(ImageDisk, ReadsOwnersModesDevicesAndXattrs) {
  const std::string capability("\1\0\0\2\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 20);
  write(home_ / "layer", tar({{.path = "ping",
                               .mode = S_IFREG | 06711,
                               .owner = 4'000'000'000,
                               .xattrs = {{"security.capability", capability},
                                          {"user.empty", ""},
                                          {"com.apple.quarantine", "x"},
                                          {"trusted.overlay.redirect", "/etc"}}},
                              {.path = "disk", .mode = S_IFBLK | 0660, .device = makedev(259, 70000)}}));
  FileTree tree;
  Spool spool(memory_file("spool"));
  EXPECT_EQ("sha256:" + apply_layer(home_ / "layer", tree, spool), digest(read_file(home_ / "layer")));
  const Attributes& ping = tree.root().children.at("ping").node->attributes;
  EXPECT_EQ(ping.mode, S_IFREG | 06711);
  EXPECT_EQ(ping.user, 4'000'000'000);
  EXPECT_EQ(ping.group, 4'000'000'001);
  EXPECT_EQ(ping.xattrs, (Files{{"security.capability", capability}, {"user.empty", ""}}));
  EXPECT_EQ(tree.root().children.at("disk").node->device_major, 259);
  EXPECT_EQ(tree.root().children.at("disk").node->device_minor, 70000);
}

TEST_F(ImageDisk, StoresNoHolesAndBoundsTheirSize) {
  const auto sparse_layer = [&](off_t size, const char* format) {
    const Fd sparse = open_file(home_ / "sparse", O_WRONLY | O_CREAT | O_TRUNC);
    write_at(sparse.get(), "middle", (2 << 20) - 3);
    checked(ftruncate(sparse.get(), size), "grow a file");
    return layout_of({run_tool({.arguments = {"tar", "--sparse", format, "-c", "sparse"}, .folder = home_})});
  };
  for (const char* format : {"--format=gnu", "--format=pax"}) {
    // fsck.erofs 1.5 leaves holes out of what it extracts. The end-to-end tests see them through a guest's kernel.
    const std::string found = files_of(sparse_layer((5 << 20) + 1, format)).at("sparse");
    EXPECT_EQ(found.find("middle") % (1 << 20), (1 << 20) - 3) << format;
    EXPECT_EQ(found.size() - std::ranges::count(found, '\0'), 6);
    EXPECT_LT(fs::file_size(build(sparse_layer(off_t{100} << 30, format))), 3 << 20);
    EXPECT_TRUE(refuses(sparse_layer(off_t{513} << 30, format), Fault::invalid, "512 GiB"));
  }
}

TEST_F(ImageDisk, NamesTheLayerAndThePathThatItRefuses) {
  const std::string good = tar({file("a", std::string(5000, 'a'))});
  const auto refused = [&](const std::string& layer, const std::string& words) {
    return refuses(layout_of({good, layer}), Fault::invalid, words);
  };
  EXPECT_TRUE(refused(tar({file("../x")}), "layer 2 of 2: at \"../x\""));
  EXPECT_TRUE(refused(good.substr(0, 3000), "truncated"));
  EXPECT_TRUE(refused(good.substr(0, 100), "truncated"));
  EXPECT_TRUE(refused(std::string(2000, 'x'), "not a tar file"));
  EXPECT_TRUE(refused(compress("gzip", good).substr(0, 60), "truncated"));
  EXPECT_TRUE(refused(compress("zstd", good).substr(0, 60), "truncated"));
  EXPECT_TRUE(refused(tar({{.path = "a", .owner = std::int64_t{1} << 32}}), "out of range"));
  EXPECT_TRUE(refused(tar({{.path = "a", .xattrs = {{"user.big", std::string(65536, 'x')}}}}), "user.big"));

  const Layout layout(home_ / "cut");  // between two entries, where only the digest shows it
  EXPECT_TRUE(refuses(layout.finish({{"a", layout.add_image(config_for({good}), {good.substr(0, 5632)})}}),
                      Fault::invalid, "do not match the digest"));
}

TEST_F(ImageDisk, SurvivesRandomDamageToALayer) {
  const std::string good = tar({folder("d"),
                                {.path = "d/" + std::string(200, 'n'), .data = "text", .xattrs = {{"user.a", "b"}}},
                                symlink("l", "d"),
                                hard_link("l/h", "d/" + std::string(200, 'n'))});
  int refusals = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::string layer = seed % 2 == 0 ? good : good.substr(0, random() % good.size() + 1);
    for (int count = 0; count < 3; ++count) layer[random() % layer.size()] = static_cast<char>(random());
    write(home_ / "layer", layer);
    FileTree tree;
    Spool spool(memory_file("spool"));
    try {
      EXPECT_EQ("sha256:" + apply_layer(home_ / "layer", tree, spool), digest(layer)) << seed;
    } catch (const Error& error) {
      EXPECT_EQ(error.fault(), Fault::invalid) << seed << ": " << error.what();
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 250);
}

TEST_F(ImageDisk, ReplacesABlobThatRottedInTheCache) {
  const std::string layer = tar({file("a", "sound")});
  const std::string image = layout_of({layer});
  fetch(image);
  write(cached_blob(layer), tar({file("a", "rotten")}));
  EXPECT_TRUE(refuses(image, Fault::corrupt, "has been removed"));
  EXPECT_EQ(files_of(image), (Files{{"a", "sound"}}));
}

}  // namespace
}  // namespace tercet::sandbox::image_test
