#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <thread>

#include "common/sha256.h"
#include "common/spawn.h"
#include "image/documents.h"
#include "tests/image_support.h"

namespace tercet::sandbox::image_test {
namespace {

constexpr const char* kRegistry = "127.0.0.1:5000/";
constexpr const char* kLogin = R"({"auths":{"127.0.0.1:5000":{"auth":"dGVzdGVyOnNlY3JldA=="}}})";  // tester:secret

// A network of the test's own, with no way out.
bool enter_private_network() {
  const std::string user = std::to_string(geteuid());
  const std::string group = std::to_string(getegid());
  if (unshare(CLONE_NEWNET) < 0) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) < 0) return false;
    write_all(open_file("/proc/self/setgroups", O_WRONLY).get(), "deny");
    write_all(open_file("/proc/self/uid_map", O_WRONLY).get(), "0 " + user + " 1");
    write_all(open_file("/proc/self/gid_map", O_WRONLY).get(), "0 " + group + " 1");
  }
  run_tool({.arguments = {"ip", "-batch", "-"}, .input = "link set lo up\naddress add 192.0.2.1/32 dev lo\n"});
  return true;
}

// A real registry that wants a password. It stands in for the default registry too.
class RegistryImage : public ImageTest {
 protected:
  void SetUp() override {
    if (!enter_private_network()) GTEST_SKIP() << "this host allows no network namespace for the registry";
    for (const char* name : {"HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"}) set_variable(name, home_);
    set_variable("DOCKER_CONFIG", "");
    set_variable("no_proxy", "*");
    set_variable("NO_PROXY", "*");
    write(home_ / ".docker/config.json", kLogin);
    write(home_ / ".config/containers/registries.conf",
          "[[registry]]\nprefix = '*.io'\nlocation = '127.0.0.1:5000'\ninsecure = true\n");
    write(home_ / "passwords", "tester:$2b$04$4MjiACpGKF7Xx3MFTiO8Nur.iMtuXO3XrTo/qM/XgcYwjTDgc6836\n");
    write(home_ / "registry.yml",
          "version: 0.1\nhttp: {addr: ':5000'}\nauth: {htpasswd: {realm: test, path: passwords}}\n"
          "storage: {filesystem: {rootdirectory: storage}}\n");
    const Fd log = open_file(home_ / "log", O_RDWR | O_CREAT);
    registry_ = spawn({.program = require_program("docker-registry", "docker-registry"),
                       .arguments = {"docker-registry", "serve", "registry.yml"},
                       .descriptors = {log.get(), log.get(), log.get()},
                       .folder = home_});
    while (read_file(home_ / "log").find("listening on") == std::string::npos)
      ASSERT_FALSE(registry_.wait(Clock::now() + std::chrono::milliseconds(10))) << read_file(home_ / "log");
  }

  std::string push(const std::string& name, const std::string& image, const char* option = "--preserve-digests") {
    run_tool({.arguments = {"skopeo", "--insecure-policy", "copy", "--all", option, "--dest-tls-verify=false",
                            "oci:" + layout_.finish({{"a", image}}), "docker://" + (kRegistry + name)}});
    return kRegistry + name;
  }

  fs::path stored_blob(const std::string& bytes) const {
    const std::string hex = sha256_hex(bytes);
    return home_ / "storage/docker/registry/v2/blobs/sha256" / hex.substr(0, 2) / hex / "data";
  }

  Layout layout_{home_ / "layout"};
  Process registry_;
};

TEST_F(RegistryImage, ComesInEachCompressionAndManifestFormat) {
  for (const std::string kind : {"gzip", "zstd", ""}) {
    const std::vector<std::string> layers{tar({file("kind", kind)})};
    const std::string name = push("app:v" + kind, layout_.add_image(config_for(layers), layers, kind));
    EXPECT_EQ(files_of(name), (Files{{"kind", kind}}));
    EXPECT_EQ(fetch(name).digest, digest(config_for(layers)));
  }
  const std::string arm = layout_.add_image(config_for({tar({})}, "{}", "arm64"), {tar({})});
  const std::string both = layout_.add_index({{"386", arm}, {"amd64", layout_.add_image({tar({file("f", "x86")})})}});
  EXPECT_EQ(files_of(push("app:oci", both)).at("f"), "x86");
  EXPECT_EQ(files_of(push("app:docker", both, "--format=v2s2")).at("f"), "x86");
  EXPECT_TRUE(
      refuses(push("app:arms", layout_.add_index({{"arm64", arm}})), Fault::invalid, "no version for linux/amd64"));
  EXPECT_TRUE(refuses(push("app:arm", arm), Fault::invalid, "linux/arm64"));
}

TEST_F(RegistryImage, DownloadsALayerOnceAndChecksIt) {
  const std::string shared = tar({file("shared", "1")});
  const std::string own = tar({file("own", "2")});
  const std::string first = push("first", layout_.add_image({shared}));
  const std::string second = push("second", layout_.add_image({shared, own}));
  std::jthread rival([&] { ImageStore(home_ / "cache").fetch(first, {}); });
  fetch(first);
  rival.join();
  ASSERT_TRUE(fs::remove(stored_blob(compress("gzip", shared))));

  std::string packed = compress("gzip", own);
  const fs::path stored = stored_blob(packed);
  packed[4] ^= 1;
  write(stored, packed);
  EXPECT_TRUE(refuses(second, Fault::unavailable, "did not match"));
  packed[4] ^= 1;
  EXPECT_FALSE(fs::exists(cached_blob(packed)));
  write(stored, packed);
  EXPECT_EQ(files_of(second), (Files{{"own", "2"}, {"shared", "1"}}));
}

TEST_F(RegistryImage, FollowsATagAndOutlivesItsRegistry) {
  const std::string old_image = layout_.add_image({tar({file("f", "old")})});
  const std::string tagged = push("library/app", old_image);
  const std::string pinned = tagged + "@" + old_image.substr(old_image.find("sha256:"), 71);
  EXPECT_EQ(files_of("app").at("f"), "old");
  EXPECT_EQ(files_of(tagged).at("f"), "old");
  push("library/app", layout_.add_image({tar({file("f", "new")})}));
  EXPECT_EQ(files_of(tagged).at("f"), "new");
  EXPECT_EQ(files_of(pinned).at("f"), "old");

  EXPECT_TRUE(refuses(tagged + ":v9", Fault::not_found, "there is no image \"" + tagged + ":v9\""));
  EXPECT_TRUE(refuses("bsae", Fault::not_found, "\"bsae\" is neither a template nor an image"));
  EXPECT_TRUE(refuses("192.0.2.1:5000/library/app", Fault::unavailable, "HTTP response to HTTPS client"));

  registry_.kill();
  progress_.clear();
  EXPECT_EQ(files_of(pinned).at("f"), "old");
  EXPECT_EQ(progress_, "");
  EXPECT_EQ(files_of(tagged).at("f"), "new");
  EXPECT_NE(progress_.find("Using the cached"), std::string::npos);
  EXPECT_TRUE(refuses(tagged + ":denied", Fault::unavailable, "cannot be reached"));
  EXPECT_TRUE(refuses("bsae", Fault::not_found, "neither a template nor an image in the cache"));
}

TEST_F(RegistryImage, UsesDockersLoginsWhereverTheyAreKept) {
  const std::string name = push("private", layout_.add_image({tar({file("f", "1")})}));
  fs::remove(home_ / ".docker/config.json");
  EXPECT_TRUE(refuses(name, Fault::not_found, "docker login"));

  write(home_ / "bin/docker-credential-safe", R"sh(#!/bin/sh
test "$1 $(cat)" = "get 127.0.0.1:5000" && echo '{"Username":"tester","Secret":"secret"}')sh");
  set_variable("PATH", (home_ / "bin:").string() + secure_getenv("PATH"));
  set_variable("DOCKER_CONFIG", home_ / "elsewhere");
  for (const char* config : {kLogin, R"({"credsStore":"safe","auths":{"127.0.0.1:5000":{}}})",
                             R"({"credsStore":"absent","credHelpers":{"127.0.0.1:5000":"safe"}})"}) {
    fs::remove_all(home_ / "cache");
    write(home_ / "elsewhere/config.json", config);
    EXPECT_EQ(files_of(name).at("f"), "1") << config;
  }
  write(home_ / "elsewhere/config.json", R"({"credsStore":"absent"})");
  EXPECT_TRUE(refuses(name, Fault::not_found, "docker login"));
  EXPECT_NE(progress_.find("docker-credential-absent, which is not installed"), std::string::npos);
  write(home_ / "elsewhere/config.json", R"({"credHelpers":{"127.0.0.1:5000":"absent"}})");
  EXPECT_TRUE(refuses(kRegistry + std::string("other"), Fault::unavailable, "cannot read the stored login"));
}

TEST_F(RegistryImage, TakesALoginForOnePull) {
  const std::string name = push("given", layout_.add_image({tar({file("f", "1")})}));
  const auto pull = [&](const char* password) { ImageStore(home_ / "cache").fetch(name, {}, {"tester", password}); };
  EXPECT_THROW(pull("wrong"), Error);  // though the stored login is right
  fs::remove(home_ / ".docker/config.json");
  EXPECT_NO_THROW(pull("secret"));
  EXPECT_TRUE(refuses(name, Fault::not_found, "docker login"));
}

TEST(DockerLogin, IsAskedForUnderTheNameThatDockerGaveIt) {
  const auto server_for = [](const std::string& host) {
    const char* config = R"({"credsStore":"s","auths":{"https://index.hub.test/v1/":{},"https://own.test":{}}})";
    return find_credential_helper(config, host).value_or(CredentialHelper()).server;
  };
  EXPECT_EQ(server_for(""), "https://index.hub.test/v1/");
  EXPECT_EQ(server_for("hub.test"), "https://index.hub.test/v1/");
  EXPECT_EQ(server_for("own.test"), "https://own.test");
  EXPECT_EQ(server_for("own.test:5000"), "own.test:5000");
}

}  // namespace
}  // namespace tercet::sandbox::image_test
