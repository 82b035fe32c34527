#include "image/image_store.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/error.h"
#include "image/documents.h"
#include "image/erofs_writer.h"
#include "image/layer.h"
#include "image/sources.h"
#include "image/text.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t kMaxReferenceBytes = 4096;

ImageConfig load_config(const BlobStore& blobs, const Manifest& manifest) {
  blobs.verify(manifest.config);
  ImageConfig config = parse_config(read_document(blobs.path(manifest.config), "the configuration"));
  if (config.tar_digests.size() != manifest.layers.size())
    throw Error(Fault::invalid, "its manifest and its configuration disagree on the number of layers");
  config.image.digest = manifest.config;
  return config;
}

// One call of ImageStore::fetch.
class Fetch {
 public:
  Fetch(const fs::path& cache, const std::string& reference, const Progress& progress, const RegistryLogin& login)
      : cache_(cache), reference_(reference), progress_(progress), login_(login), blobs_(cache) {}

  Image run() const {
    const Manifest manifest = find();
    Image image = load_config(blobs_, manifest).image;
    blobs_.remember(image.digest, manifest);
    return image;
  }

 private:
  using Source = std::function<Manifest(const fs::path& scratch)>;

  Manifest find() const {
    if (is_local_image(reference_)) return from_host(LocalReference::resolve(reference_));
    if (reference_ == "scratch") return once(reference_, [&](const fs::path& scratch) { return empty_image(scratch); });
    if (reference_ != kBaseImageName) return from_registry(RegistryReference::parse(reference_));
    return once("base " + base_image_recipe(),
                [&](const fs::path& scratch) { return build_base_image(blobs_, scratch, progress_); });
  }

  Manifest empty_image(const fs::path& scratch) const {
    replace_file(scratch / "config.json", write_config({}));
    return {.config = blobs_.add(scratch / "config.json")};
  }

  // For a name that always means the same image.
  Manifest once(const std::string& name, const Source& source) const {
    if (auto known = blobs_.recall(name)) return *known;
    const Workspace work(cache_, reference_, progress_);
    if (auto known = blobs_.recall(name)) return *known;
    Manifest manifest = source(work.folder());
    blobs_.remember(name, manifest);
    return manifest;
  }

  Manifest from_host(const LocalReference& local) const {
    const Source source = [&](const fs::path& scratch) {
      report(progress_, "Reading " + local.path.string());
      try {
        return import_image(local, blobs_, scratch);
      } catch (const Error& error) {
        if (error.fault() != Fault::not_found) throw;
        throw Error(Fault::not_found, "there is no image " + in_quotes(reference_) + ": " + error.what());
      }
    };
    if (fs::is_directory(local.path)) return source(Workspace(cache_, reference_, progress_).folder());
    return once("archive " + file_stamp(local.path) + " " + local.tag, source);
  }

  Manifest from_registry(const RegistryReference& remote) const {
    const std::string name = "registry " + remote.text();
    const Source source = [&](const fs::path& scratch) {
      return pull_image(remote, login_, blobs_, scratch, progress_);
    };
    if (remote.is_pinned()) return once(name, source);
    try {
      Manifest manifest = source(Workspace(cache_, reference_, progress_).folder());
      blobs_.remember(name, manifest);
      return manifest;
    } catch (const Error& error) {
      if (error.fault() != Fault::unavailable) throw;
      if (const auto known = blobs_.recall(name)) {
        report(progress_, "Using the cached " + remote.text() + ": " + error.what());
        return *known;
      }
      if (!remote.is_lone_word()) throw;
      // Most often it is a mistyped template, and a host may well be offline on purpose.
      throw Error(Fault::not_found,
                  in_quotes(reference_) + " is neither a template nor an image in the cache, and " + error.what());
    }
  }

  const fs::path& cache_;
  const std::string& reference_;
  const Progress& progress_;
  const RegistryLogin& login_;
  BlobStore blobs_;
};

}  // namespace

ImageStore::ImageStore(fs::path cache) : cache_(std::move(cache)) {}

Image ImageStore::fetch(const std::string& reference, const Progress& progress, const RegistryLogin& login) const try {
  if (reference.size() > kMaxReferenceBytes) throw Error(Fault::invalid, "its name is over the limit of 4096 bytes");
  return Fetch(cache_, reference, progress, login).run();
} catch (const Error& error) {
  if (error.fault() != Fault::invalid) throw;
  throw Error(Fault::invalid, "cannot use the image " + in_quotes(reference) + ": " + error.what());
} catch (const fs::filesystem_error& error) {
  throw as_error(error);
}

void ImageStore::build_disk(const Image& image, const fs::path& disk, const fs::path& scratch,
                            const Progress& progress) const try {
  const BlobStore blobs(cache_);
  const auto manifest = blobs.recall(image.digest);
  if (!manifest) throw Error(Fault::not_found, "the image " + image.digest + " is not in the cache; fetch it again");
  const ImageConfig config = load_config(blobs, *manifest);

  Spool spool(open_file(scratch / "spool", O_RDWR | O_CREAT | O_TRUNC));
  fs::remove(scratch / "spool");
  FileTree tree;
  for (std::size_t index = 0; index < manifest->layers.size(); ++index) {
    const std::string& blob = manifest->layers[index];
    const std::string label = "layer " + std::to_string(index + 1) + " of " + std::to_string(manifest->layers.size());
    report(progress, "Unpacking " + label);
    try {
      if ("sha256:" + apply_layer(blobs.path(blob), tree, spool) != config.tar_digests[index])
        throw Error(Fault::invalid, "its contents do not match the digest in the image's configuration");
    } catch (const Error& error) {
      if (error.fault() != Fault::invalid) throw;
      blobs.verify(blob);  // the fault may be the cache's, not the image's
      throw Error(Fault::invalid, "cannot unpack the image's " + label + ": " + error.what());
    }
  }
  report(progress, "Writing the image's disk");
  write_erofs(tree.root(), spool, open_file(disk, O_WRONLY | O_CREAT | O_TRUNC, 0644).get());
} catch (const fs::filesystem_error& error) {
  throw as_error(error);
}

}  // namespace tercet::sandbox
