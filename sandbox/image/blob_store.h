#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tercet::sandbox {

// The digests of an image's blobs.
struct Manifest {
  std::string config;
  std::vector<std::string> layers;
};

std::string digest_of_file(const std::filesystem::path& path);  // "sha256:" and hex digits

// Immutable files named by their SHA-256, and the manifests that were last seen under a name.
class BlobStore {
 public:
  explicit BlobStore(const std::filesystem::path& cache);

  std::filesystem::path blobs_folder() const { return folder_ / "blobs"; }  // laid out as in an OCI layout
  std::filesystem::path path(const std::string& digest) const;
  bool has(const std::string& digest) const { return std::filesystem::exists(path(digest)); }

  // Takes in a file that lies in the cache and will not change. Returns its digest, which must be `expected` if given.
  std::string add(const std::filesystem::path& file, const std::string& expected = {}) const;
  // Throws Fault::corrupt if the blob has changed, after removing it so that the next fetch replaces it.
  void verify(const std::string& digest) const;

  void remember(const std::string& name, const Manifest& manifest) const;
  std::optional<Manifest> recall(const std::string& name) const;  // only if all its blobs are here

 private:
  std::filesystem::path record_path(const std::string& name) const;

  std::filesystem::path folder_;
};

}  // namespace tercet::sandbox
