#include <thread>

#include "common/sha256.h"
#include "image/reference.h"
#include "image/workspace.h"
#include "tests/image_support.h"

namespace tercet::sandbox::image_test {
namespace {

using LocalImage = ImageTest;

TEST(ImageReference, TellsHostPathsFromNamesBySpelling) {
  for (const char* local :
       {"/etc", "./a", "../a", ".", "a.tar", "a/b.tar.gz:v1", "oci:a", "oci-archive:a", "docker-archive:a"})
    EXPECT_TRUE(is_local_image(local)) << local;
  for (const char* remote : {"base", "tmp", "etc/passwd", "a:v1.tar", "localhost:5000/a", "docker://a", "dir:/etc", ""})
    EXPECT_FALSE(is_local_image(remote)) << remote;
}

TEST(ImageReference, ReadsDockersNames) {
  const std::string pin = "@" + digest("");
  const Files names{{"python", "python:latest"},
                    {"docker://team/a__b--c.d:V_1.0-x", "team/a__b--c.d:V_1.0-x"},
                    {"Registry.test:5000/a/b", "Registry.test:5000/a/b:latest"},
                    {"a:v1" + pin, "a" + pin},
                    {"docker-daemon:a", "docker-daemon:a"}};
  for (const auto& [given, meant] : names) EXPECT_EQ(RegistryReference::parse(given).text(), meant);
  EXPECT_EQ(RegistryReference::parse("team/a").host, "");
  EXPECT_EQ(RegistryReference::parse("localhost/a").host, "localhost");
}

TEST(ImageReference, CannotBecomeAnOptionAPathOrAnotherTransport) {
  const std::vector<std::string> names{"",
                                       "--help",
                                       "-x.test/a",
                                       "dir:/etc",
                                       "tarball:/a",
                                       "docker:///etc",
                                       "docker://./a",
                                       "https://a.test/b",
                                       "a/../b",
                                       "a//b",
                                       "a/",
                                       "A",
                                       "a b",
                                       " /etc",
                                       "a\n",
                                       "a:",
                                       "a:-b",
                                       "a:b:c",
                                       "a@sha256:12",
                                       "u:p@a.test/b",
                                       "a.test:x/b",
                                       std::string("a\0b", 3),
                                       std::string(300, 'a'),
                                       "a:" + std::string(129, 'b')};
  for (const std::string& name : names)
    EXPECT_TRUE(fails_with(Fault::not_found, "neither a template nor an image", [&] {
      RegistryReference::parse(name);
    })) << name;
}

TEST(ImageReference, KnowsLoopbackFromNamesThatResembleIt) {
  for (const char* near : {"localhost/a", "localhost:5000/a", "127.0.0.1:5000/a", "127.9.9.9/a"})
    EXPECT_TRUE(RegistryReference::parse(near).is_on_loopback()) << near;
  for (const char* far : {"localhost", "localhost.test/a", "127.0.0.1.test/a", "192.0.2.1/a"})
    EXPECT_FALSE(RegistryReference::parse(far).is_on_loopback()) << far;
}

TEST_F(LocalImage, HasItsEnvironmentUserAndFolder) {
  const Layout layout(home_ / "a:b");
  const std::string config =
      config_for({}, R"({"Env":["A=1","B=x=y","A=2","BARE","C="],"User":"app:staff","WorkingDir":"srv"})");
  const Image image = fetch(layout.finish({{"v1", layout.add_image(config, {})}}));
  EXPECT_EQ(image.digest, digest(config));
  EXPECT_EQ(image.environment, (Files{{"A", "2"}, {"B", "x=y"}, {"C", ""}}));
  EXPECT_EQ(image.user, "app:staff");
  EXPECT_EQ(image.folder, "/srv");
  EXPECT_EQ(files_of("oci:" + (home_ / "a:b:v1").string()), Files());
}

TEST_F(LocalImage, IsChosenByTagAndPlatformFromAFolderOrAnArchive) {
  const Layout layout(home_ / "layout");
  const std::vector<std::string> arm{tar({file("f", "arm")})};
  const std::vector<std::string> zstd{tar({file("f", "zstd")})};
  const std::string arm_image = layout.add_image(config_for(arm, "null", "arm64"), arm);
  layout.finish(
      {{"zstd", layout.add_image(config_for(zstd), zstd, "zstd")},
       {"multi", layout.add_index({{"aarch", arm_image}, {"amd64", layout.add_image({tar({file("f", "x86")})})}})},
       {"foreign", layout.add_index({{"arm64", arm_image}})},
       {"arm", arm_image}});
  run_tool({.arguments = {"tar", "-czf", "../layout.tgz", "."}, .folder = home_ / "layout"});
  for (const std::string& path : {"oci-archive:" + (home_ / "layout.tgz").string(), (home_ / "layout").string()}) {
    fs::remove_all(home_ / "cache");
    EXPECT_EQ(files_of(path + ":zstd").at("f"), "zstd");
    EXPECT_EQ(files_of(path + ":multi").at("f"), "x86");
    EXPECT_TRUE(refuses(path + ":foreign", Fault::invalid, "no version for linux/amd64, only for \"linux/arm64\""));
    EXPECT_TRUE(refuses(path + ":arm", Fault::invalid, "built for \"linux/arm64\""));
    EXPECT_TRUE(refuses(path + ":none", Fault::not_found, "no tag \"none\""));
    EXPECT_TRUE(refuses(path, Fault::invalid, "add :TAG for one of \"arm, foreign, multi, zstd\""));
    EXPECT_FALSE(fs::exists(cached_blob(compress("gzip", arm[0]))));
  }
  EXPECT_TRUE(refuses(home_ / "missing.tar", Fault::not_found, "missing.tar"));
}

TEST_F(LocalImage, ComesFromDockerSaveInEachOfItsFormats) {
  const std::vector<std::string> layers{tar({file("a", "1")}), tar({file("a", "2"), file("b", "2")}),
                                        tar({file("a", "1")})};
  const std::string config = config_for(layers);
  const Files expected{{"a", "1"}, {"b", "2"}};
  const std::string old_format =
      tar({file("1/layer.tar", layers[0]), file("2/layer.tar", layers[1]), symlink("3/layer.tar", "../1/layer.tar"),
           file("c.json", config), file("empty.json", config_for({})),
           file("manifest.json",
                R"([{"Config":"c.json","RepoTags":["team/app:v1"],"Layers":["1/layer.tar","2/layer.tar","3/layer.tar"]},
                                     {"Config":"empty.json","RepoTags":null,"Layers":[]}])")});
  write(home_ / "old.tar", old_format);
  write(home_ / "old.tar.gz", compress("gzip", old_format));
  EXPECT_EQ(files_of(home_ / "old.tar:v1"), expected);
  EXPECT_EQ(files_of("docker-archive:" + (home_ / "old.tar.gz:team/app:v1").string()), expected);
  EXPECT_TRUE(refuses(home_ / "old.tar", Fault::invalid, "several images"));

  const Layout layout(home_ / "new");
  layout.finish({{"v1", layout.add_image(config, layers, "")}});
  run_tool(
      {.arguments = {"skopeo", "--insecure-policy", "copy", "oci:new", "docker-archive:skopeo.tar"}, .folder = home_});
  EXPECT_EQ(files_of(home_ / "skopeo.tar"), expected);

  const auto blob = [](const std::string& bytes) { return "\"blobs/sha256/" + sha256_hex(bytes) + '"'; };
  write(home_ / "new/index.json", R"({"schemaVersion":2,"manifests":null})");
  write(home_ / "new/manifest.json", R"([{"Config":)" + blob(config) + R"(,"Layers":[)" + blob(layers[0]) + "," +
                                         blob(layers[1]) + "," + blob(layers[2]) + "]}]");
  run_tool({.arguments = {"tar", "-cf", "../new.tar", "."}, .folder = home_ / "new"});
  EXPECT_EQ(files_of(home_ / "new.tar"), expected);
  EXPECT_EQ(fetch(home_ / "new.tar").digest, digest(config));
}

TEST_F(LocalImage, IsReadOnceUntilItsArchiveChanges) {
  const auto save = [&](const std::string& settings) {
    write(home_ / "a.tar", tar({file("c", config_for({}, settings)), file("manifest.json", R"([{"Config":"c"}])")}));
  };
  save(R"({"User":"one"})");
  EXPECT_EQ(fetch(home_ / "a.tar").user, "one");
  progress_.clear();
  EXPECT_EQ(fetch(home_ / "a.tar").user, "one");
  EXPECT_EQ(progress_, "");
  save(R"({"User":"two"})");
  EXPECT_EQ(fetch(home_ / "a.tar").user, "two");
}

TEST_F(LocalImage, CannotNameFilesOutsideItself) {
  write(home_ / "outside", config_for({}));
  for (const std::string& name : {std::string("../outside"), (home_ / "outside").string(), std::string("link")}) {
    const std::string manifest = R"([{"Config":")" + name + R"("}])";
    write(home_ / "inside/manifest.json", manifest);
    write(home_ / "a.tar", tar({symlink("link", home_ / "outside"), file("manifest.json", manifest)}));
    EXPECT_TRUE(refuses(home_ / "inside", Fault::invalid, "lacks the file"));
    EXPECT_TRUE(refuses(home_ / "a.tar", Fault::invalid, "lacks the file"));
  }
  write(home_ / "layout/index.json", R"({"manifests":[{"digest":"sha256:../../../outside"}]})");
  EXPECT_TRUE(refuses(home_ / "layout", Fault::invalid, "must be a SHA-256 digest"));
}

TEST_F(LocalImage, SaysWhatIsMalformed) {
  const Layout layout(home_ / "layout");
  const Files configs{{"{", "not valid JSON"},
                      {"[]", "must be an object"},
                      {"{}", "no container image"},
                      {std::string(100000, '['), "64 levels"},
                      {std::string((8 << 20) + 1, ' '), "8 MiB"},
                      {config_for({}, R"({"Env":"A=1"})"), "Env must be a list"},
                      {config_for({}, R"({"Env":["A=\u0000"]})"), "Env must be text"},
                      {config_for({}, R"({"User":0})"), "User must be text"},
                      {config_for({""}), "number of layers"},
                      {config_for(std::vector<std::string>(257)), "256 layers"}};
  for (const auto& [config, words] : configs)
    EXPECT_TRUE(refuses(layout.finish({{"a", layout.add_image(config, {})}}), Fault::invalid, words));

  const std::string layer = tar({file("a")});
  const fs::path image = layout_of({layer});
  write(image / "blobs/sha256" / sha256_hex(layer), tar({file("b")}));
  EXPECT_TRUE(refuses(image, Fault::invalid, "is damaged"));
  EXPECT_FALSE(fs::exists(cached_blob(layer)));
  write(home_ / "root.tar", layer);
  EXPECT_TRUE(refuses(home_ / "root.tar", Fault::invalid, "neither an OCI layout nor"));
  write(home_ / "text.tar", "hello");
  EXPECT_TRUE(refuses(home_ / "text.tar", Fault::invalid, "not a tar file"));
  checked(mkfifo((home_ / "pipe").c_str(), 0600), "make a pipe");
  EXPECT_TRUE(refuses(home_ / "pipe", Fault::invalid, "neither a file nor a folder"));
}

TEST_F(LocalImage, WorkspacesAreExclusiveAndLeaveNothing) {
  write(home_ / "work/abandoned/file", "");
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int number = 0; number < 8; ++number)
      threads.emplace_back([&, number] {
        for (int round = 0; round < 50; ++round) {
          const Workspace work(home_, std::to_string(number % 2), {});
          EXPECT_TRUE(fs::is_empty(work.folder()));
          write(work.folder() / "owner", std::to_string(number));
          std::this_thread::yield();
          EXPECT_EQ(read_file(work.folder() / "owner"), std::to_string(number));
        }
      });
  }
  EXPECT_TRUE(fs::is_empty(home_ / "work"));
}

}  // namespace
}  // namespace tercet::sandbox::image_test
