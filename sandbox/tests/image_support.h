#pragma once

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "image/image_store.h"

namespace tercet::sandbox::image_test {

namespace fs = std::filesystem;

struct Entry {
  std::string path;
  unsigned mode = S_IFREG | 0644;
  std::string data{};  // contents, or a symbolic link's target
  std::string hard_link{};
  std::int64_t owner = 0;
  std::uint64_t device = 0;
  std::map<std::string, std::string> xattrs{};
};
inline Entry file(const std::string& path, const std::string& data = "") { return {.path = path, .data = data}; }
inline Entry folder(const std::string& path) { return {path, S_IFDIR | 0755}; }
inline Entry symlink(const std::string& path, const std::string& target) { return {path, S_IFLNK | 0777, target}; }
inline Entry hard_link(const std::string& path, const std::string& to) { return {.path = path, .hard_link = to}; }

std::string tar(const std::vector<Entry>& entries);
std::string compress(const std::string& program, const std::string& bytes);
std::string digest(const std::string& bytes);
std::string config_for(const std::vector<std::string>& tars, const std::string& settings = "{}",
                       const std::string& architecture = "amd64");
void write(const fs::path& path, const std::string& contents);

// An OCI layout under construction. Each addition returns a descriptor without its closing brace.
class Layout {
 public:
  explicit Layout(fs::path path) : path_(std::move(path)) {}

  std::string add_blob(const std::string& type, const std::string& bytes) const;
  // `compressor` is gzip, zstd or empty.
  std::string add_image(const std::string& config, const std::vector<std::string>& tars,
                        const std::string& compressor = "gzip") const;
  std::string add_image(const std::vector<std::string>& tars) const { return add_image(config_for(tars), tars); }
  std::string add_index(const std::map<std::string, std::string>& by_architecture) const;
  std::string finish(const std::map<std::string, std::string>& by_tag) const;  // returns the path

 private:
  fs::path path_;
};

using Files = std::map<std::string, std::string>;  // a path to its contents, "-> TARGET" or "/"

testing::AssertionResult fails_with(Fault fault, const std::string& words, const std::function<void()>& action);

class ImageTest : public testing::Test {
 protected:
  ImageTest();
  ~ImageTest() override;

  void set_variable(const std::string& name, const std::string& value);  // until the test ends
  Image fetch(const std::string& reference);
  fs::path build(const std::string& reference);
  // What erofs-utils finds in the image's disk.
  Files files_of(const std::string& reference);
  testing::AssertionResult refuses(const std::string& reference, Fault fault, const std::string& words);
  std::string layout_of(const std::vector<std::string>& tars);
  fs::path cached_blob(const std::string& bytes) const;

  fs::path home_;
  std::string progress_;

 private:
  std::map<std::string, std::optional<std::string>> variables_before_;
  int serial_ = 0;
};

}  // namespace tercet::sandbox::image_test
