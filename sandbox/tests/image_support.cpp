#include "tests/image_support.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include <cstdlib>

#include "common/sha256.h"
#include "image/archive.h"

namespace tercet::sandbox::image_test {
namespace {

std::string json_list(const std::vector<std::string>& items, const std::string& ending) {
  std::string text;
  for (const std::string& item : items) text.append(text.empty() ? "" : ",").append(item).append(ending);
  return "[" + text + "]";
}

}  // namespace

std::string tar(const std::vector<Entry>& entries) {
  std::string bytes;
  const ArchiveHandle writer(archive_write_new(), archive_write_free);
  archive_write_set_format_pax_restricted(writer.get());
  archive_write_set_options(writer.get(), "xattrheader=SCHILY");  // as Docker writes them
  archive_write_set_bytes_in_last_block(writer.get(), 1);
  const auto append = [](archive*, void* into, const void* block, std::size_t size) {
    static_cast<std::string*>(into)->append(static_cast<const char*>(block), size);
    return static_cast<la_ssize_t>(size);
  };
  archive_write_open(writer.get(), &bytes, nullptr, append, nullptr);
  for (const Entry& entry : entries) {
    archive_entry* header = archive_entry_new();
    archive_entry_set_pathname(header, entry.path.c_str());
    archive_entry_set_mode(header, entry.mode);
    archive_entry_set_uid(header, entry.owner);
    archive_entry_set_gid(header, entry.owner + 1);
    archive_entry_set_rdev(header, entry.device);
    archive_entry_set_size(header, S_ISREG(entry.mode) ? static_cast<la_int64_t>(entry.data.size()) : 0);
    if (S_ISLNK(entry.mode)) archive_entry_set_symlink(header, entry.data.c_str());
    if (!entry.hard_link.empty()) archive_entry_set_hardlink(header, entry.hard_link.c_str());
    for (const auto& [name, value] : entry.xattrs)
      archive_entry_xattr_add_entry(header, name.c_str(), value.data(), value.size());
    EXPECT_GE(archive_write_header(writer.get(), header), ARCHIVE_WARN) << entry.path;
    if (S_ISREG(entry.mode)) archive_write_data(writer.get(), entry.data.data(), entry.data.size());
    archive_entry_free(header);
  }
  archive_write_close(writer.get());
  return bytes;
}

std::string compress(const std::string& program, const std::string& bytes) {
  if (program == "gzip") return run_tool({.arguments = {program, "--no-name"}, .input = bytes});
  return program.empty() ? bytes : run_tool({.arguments = {program}, .input = bytes});
}

std::string digest(const std::string& bytes) { return "sha256:" + sha256_hex(bytes); }

std::string config_for(const std::vector<std::string>& tars, const std::string& settings,
                       const std::string& architecture) {
  std::vector<std::string> digests;
  digests.reserve(tars.size());
  for (const std::string& layer : tars) digests.push_back('"' + digest(layer));
  return R"({"os":"linux","architecture":")" + architecture + R"(","config":)" + settings +
         R"(,"rootfs":{"type":"layers","diff_ids":)" + json_list(digests, "\"") + "}}";
}

void write(const fs::path& path, const std::string& contents) {
  fs::create_directories(path.parent_path());
  write_all(open_file(path, O_WRONLY | O_CREAT | O_TRUNC, 0755).get(), contents);
}

std::string Layout::add_blob(const std::string& type, const std::string& bytes) const {
  write(path_ / "blobs/sha256" / sha256_hex(bytes), bytes);
  return R"({"mediaType":"application/vnd.oci.image.)" + type + R"(","digest":")" + digest(bytes) + R"(","size":)" +
         std::to_string(bytes.size());
}

std::string Layout::add_image(const std::string& config, const std::vector<std::string>& tars,
                              const std::string& compressor) const {
  std::vector<std::string> layers;
  layers.reserve(tars.size());
  for (const std::string& layer : tars)
    layers.push_back(
        add_blob(compressor.empty() ? "layer.v1.tar" : "layer.v1.tar+" + compressor, compress(compressor, layer)));
  return add_blob("manifest.v1+json", R"({"schemaVersion":2,"config":)" + add_blob("config.v1+json", config) +
                                          R"(},"layers":)" + json_list(layers, "}") + "}");
}

std::string Layout::add_index(const std::map<std::string, std::string>& by_architecture) const {
  std::vector<std::string> items;
  items.reserve(by_architecture.size());
  for (const auto& [architecture, item] : by_architecture)
    items.push_back(std::string(item).append(R"(,"platform":{"os":"linux","architecture":")").append(architecture));
  return add_blob("index.v1+json", R"({"schemaVersion":2,"manifests":)" + json_list(items, "\"}}") + "}");
}

std::string Layout::finish(const std::map<std::string, std::string>& by_tag) const {
  std::vector<std::string> items;
  items.reserve(by_tag.size());
  for (const auto& [tag, item] : by_tag)
    items.push_back(std::string(item).append(R"(,"annotations":{"org.opencontainers.image.ref.name":")").append(tag));
  write(path_ / "index.json", R"({"schemaVersion":2,"manifests":)" + json_list(items, "\"}}") + "}");
  write(path_ / "oci-layout", R"({"imageLayoutVersion":"1.0.0"})");
  return path_;
}

testing::AssertionResult fails_with(Fault fault, const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.fault() == fault && std::string(error.what()).find(words) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "fault " << static_cast<int>(error.fault()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it succeeded, and should have said: " << words;
}

ImageTest::ImageTest() : home_(fs::temp_directory_path() / ("tercet-image-" + to_hex(random_bytes(6)))) {
  fs::create_directories(home_);
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread is running
ImageTest::~ImageTest() {
  for (const auto& [name, value] : variables_before_)
    if (value)
      setenv(name.c_str(), value->c_str(), 1);
    else
      unsetenv(name.c_str());
  std::error_code ignored;
  fs::remove_all(home_, ignored);
}

void ImageTest::set_variable(const std::string& name, const std::string& value) {
  const char* before = getenv(name.c_str());
  variables_before_.try_emplace(name, before != nullptr ? std::optional<std::string>(before) : std::nullopt);
  setenv(name.c_str(), value.c_str(), 1);
}
// NOLINTEND(concurrency-mt-unsafe)

Image ImageTest::fetch(const std::string& reference) {
  return ImageStore(home_ / "cache").fetch(reference, [&](std::string_view line) { progress_.append(line) += '\n'; });
}

fs::path ImageTest::build(const std::string& reference) {
  fs::path disk = home_ / ("disk" + std::to_string(++serial_));
  ImageStore(home_ / "cache").build_disk(fetch(reference), disk, home_, {});
  EXPECT_EQ(fs::file_size(disk) % 4096, 0);
  return disk;
}

Files ImageTest::files_of(const std::string& reference) {
  const fs::path disk = build(reference);
  const fs::path root = disk.string() + ".files";
  run_tool({.arguments = {"fsck.erofs", "--extract=" + root.string(), disk}});
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    std::string& found = files[entry.path().lexically_relative(root)];
    if (entry.is_symlink())
      found = "-> " + fs::read_symlink(entry).string();
    else
      found = entry.is_directory() ? "/" : read_file(entry);
  }
  return files;
}

testing::AssertionResult ImageTest::refuses(const std::string& reference, Fault fault, const std::string& words) {
  return fails_with(fault, words, [&] { build(reference); });
}

std::string ImageTest::layout_of(const std::vector<std::string>& tars) {
  const Layout layout(home_ / ("layout" + std::to_string(++serial_)));
  return layout.finish({{"latest", layout.add_image(config_for(tars), tars, "")}});
}

fs::path ImageTest::cached_blob(const std::string& bytes) const {
  return home_ / "cache/images-v1/blobs/sha256" / sha256_hex(bytes);
}

}  // namespace tercet::sandbox::image_test
