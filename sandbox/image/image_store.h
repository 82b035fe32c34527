#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "common/tool.h"

namespace tercet::sandbox {

struct Image {
  std::string digest;  // of its configuration, which covers its layers' contents
  std::map<std::string, std::string> environment;
  std::string user;
  std::string folder;
};

// For one pull, instead of the stored logins.
struct RegistryLogin {
  std::string user;  // empty: none
  std::string password;
};

// Whether a reference names a file or folder on the host, as opposed to a registry's image or "base".
bool is_local_image(const std::string& reference);

// Downloads in a cache folder, stored once by digest. Threads and processes may share one.
class ImageStore {
 public:
  explicit ImageStore(std::filesystem::path cache);

  // Takes "base", "scratch", a registry reference, an OCI layout or a `docker save` archive. Unknown: not_found.
  Image fetch(const std::string& reference, const Progress& progress, const RegistryLogin& login = {}) const;
  // Writes a fetched image's files as one EROFS file system with 4 KiB blocks. `scratch` is an empty folder.
  void build_disk(const Image& image, const std::filesystem::path& disk, const std::filesystem::path& scratch,
                  const Progress& progress) const;

 private:
  std::filesystem::path cache_;
};

}  // namespace tercet::sandbox
