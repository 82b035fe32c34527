#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "image/blob_store.h"
#include "image/image_store.h"

// The JSON that describes images and logins. Anything malformed throws Fault::invalid.
namespace tercet::sandbox {

inline constexpr std::size_t kMaxImageLayers = 256;
inline constexpr std::size_t kMaxDocumentBytes = std::size_t{8} << 20;

std::string read_document(const std::filesystem::path& path, const std::string& what);

struct ImageConfig {
  Image image;                           // without its digest
  std::vector<std::string> tar_digests;  // of the uncompressed layers
};
ImageConfig parse_config(std::string_view text);
std::string write_config(const ImageConfig& config);

// One choice in an OCI index, or in the manifest.json of `docker save`.
struct IndexEntry {
  std::vector<std::string> names;
  std::string platform;  // OS/ARCHITECTURE[/VARIANT], or empty
  std::string target;    // a manifest's digest, or the path of a saved configuration
  std::vector<std::string> saved_layers;
};
std::vector<IndexEntry> parse_index(std::string_view text);
std::vector<IndexEntry> parse_saved_manifest(std::string_view text);
// Nothing, if the text is another index.
std::optional<Manifest> parse_manifest(std::string_view text);

// Where Docker's config.json says that a registry's login is kept, if that is not in the file itself.
struct CredentialHelper {
  std::string name;
  std::string server;
};
std::optional<CredentialHelper> find_credential_helper(std::string_view docker_config, const std::string& host);
// Turns a helper's answer into a config.json that holds the login.
std::string write_login(const std::string& server, std::string_view helper_answer);
std::string write_login(const std::string& server, const std::string& user, const std::string& secret);

}  // namespace tercet::sandbox
