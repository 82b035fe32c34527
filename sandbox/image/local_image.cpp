#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include <climits>
#include <map>

#include "common/error.h"
#include "image/archive.h"
#include "image/documents.h"
#include "image/image_choice.h"
#include "image/sources.h"
#include "image/spool.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t kMaxArchiveMembers = 100'000;
constexpr int kMaxIndirections = 8;  // of links in an archive, and of indexes within indexes

// The files of an OCI layout or a saved image, from a folder or an archive. An archive's members are unpacked under
// numbers, so their names and links never reach the host's file system.
class ImageFiles {
 public:
  ImageFiles(const fs::path& path, const BlobStore& blobs, fs::path scratch)
      : blobs_(blobs), scratch_(std::move(scratch)) {
    if (fs::is_directory(path))
      folder_ = path;
    else if (fs::is_regular_file(path))
      unpack(path);
    else
      throw Error(Fault::invalid, "it is neither a file nor a folder");
  }

  bool has(const std::string& name) const { return !locate(name).empty(); }
  std::string document(const std::string& name) const { return read_document(require(name), name); }

  std::string store(const std::string& name, const std::string& expected_digest = {}) {
    fs::path file = require(name);
    if (!folder_.empty()) {
      const fs::path copy = new_file();
      fs::copy_file(file, copy);
      file = copy;
    }
    return blobs_.add(file, expected_digest);
  }

  void store_blob(const std::string& digest) {
    if (!blobs_.has(digest)) store("blobs/sha256/" + blobs_.path(digest).filename().string(), digest);
  }

 private:
  fs::path new_file() { return scratch_ / std::to_string(files_made_++); }

  void unpack(const fs::path& archive) {
    Decompressor source(archive);
    TarReader tar([&] { return source.next(); });
    std::uint64_t room = Spool::kMaxBytes;
    std::size_t count = 0;
    while (archive_entry* entry = tar.next_entry()) {
      ++count;
      const fs::path name = fs::path(archive_entry_pathname(entry)).lexically_normal();
      const auto size = static_cast<std::uint64_t>(archive_entry_size(entry));
      if (count > kMaxArchiveMembers || size > room || name.native().size() > PATH_MAX)
        throw Error(Fault::invalid, "over the limit of 100000 files, 512 GiB or 4096 bytes a path in an archive");
      room -= size;
      if (const char* twin = archive_entry_hardlink(entry)) {
        links_[name] = fs::path(twin).lexically_normal();
      } else if (const char* target = archive_entry_symlink(entry)) {  // `docker save` links a repeated layer
        links_[name] = (name.parent_path() / target).lexically_normal();
      } else if (archive_entry_filetype(entry) == S_IFREG) {
        const Fd file = open_file(members_[name] = new_file(), O_WRONLY | O_CREAT | O_EXCL);
        for (auto piece = tar.next_piece(); !piece.bytes.empty(); piece = tar.next_piece())
          write_at(file.get(), piece.bytes, piece.offset);
        checked(ftruncate(file.get(), static_cast<off_t>(size)), "unpack an archive");
      }
    }
  }

  fs::path locate(const std::string& name) const {
    fs::path path = fs::path(name).lexically_normal();
    if (path.empty() || path.is_absolute() || *path.begin() == ".." || name.size() > PATH_MAX) return {};
    if (!folder_.empty()) return fs::is_regular_file(folder_ / path) ? folder_ / path : "";
    for (int hop = 0; hop < kMaxIndirections && links_.contains(path); ++hop) path = links_.at(path);
    return members_.contains(path) ? members_.at(path) : "";
  }

  fs::path require(const std::string& name) const {
    fs::path file = locate(name);
    if (file.empty()) throw Error(Fault::invalid, "it lacks the file " + in_quotes(name));
    return file;
  }

  const BlobStore& blobs_;
  fs::path scratch_;
  fs::path folder_;
  std::map<fs::path, fs::path> members_;
  std::map<fs::path, fs::path> links_;
  std::size_t files_made_ = 0;
};

Manifest import_saved(ImageFiles& files, const std::string& tag) {
  const IndexEntry saved = choose_image(parse_saved_manifest(files.document("manifest.json")), tag);
  parse_config(files.document(saved.target));  // refuses before the layers are copied
  Manifest manifest{.config = files.store(saved.target)};
  for (const std::string& layer : saved.saved_layers) manifest.layers.push_back(files.store(layer));
  return manifest;
}

Manifest import_layout(ImageFiles& files, const BlobStore& blobs, const std::string& tag) {
  const auto document = [&](const std::string& digest, const char* what) {
    files.store_blob(digest);
    return read_document(blobs.path(digest), what);
  };
  IndexEntry entry = choose_image(parse_index(files.document("index.json")), tag);
  for (int level = 0; level < kMaxIndirections; ++level) {
    const std::string text = document(entry.target, "the manifest");
    if (const auto manifest = parse_manifest(text)) {
      parse_config(document(manifest->config, "the configuration"));  // refuses before the layers are copied
      for (const std::string& layer : manifest->layers) files.store_blob(layer);
      return *manifest;
    }
    entry = choose_image(parse_index(text), "");
  }
  throw Error(Fault::invalid, "its indexes are nested over " + std::to_string(kMaxIndirections) + " levels deep");
}

}  // namespace

Manifest import_image(const LocalReference& reference, const BlobStore& blobs, const fs::path& scratch) {
  ImageFiles files(reference.path, blobs, scratch);
  // Since Docker 25 a saved image has both files. Its index may leave out an image without a tag, and its
  // manifest.json describes only one platform.
  try {
    if (files.has("manifest.json")) return import_saved(files, reference.tag);
  } catch (const Error&) {
    if (!files.has("index.json")) throw;
  }
  if (files.has("index.json")) return import_layout(files, blobs, reference.tag);
  throw Error(Fault::invalid,
              "it is neither an OCI layout nor from `docker save`: it has no index.json or manifest.json");
}

}  // namespace tercet::sandbox
