#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tercet::sandbox {

inline constexpr std::string_view kBaseImageName = "base";

// Docker's [HOST[:PORT]/]NAME[:TAG][@DIGEST].
struct RegistryReference {
  std::string host;  // empty for Docker's default registry
  std::string name;
  std::string version;  // ":TAG" or "@DIGEST"

  // Anything else throws Fault::not_found, for it can name no image.
  static RegistryReference parse(std::string_view text);

  std::string text() const { return (host.empty() ? "" : host + "/") + name + version; }
  bool is_pinned() const { return version.starts_with('@'); }
  // Such as a template's name.
  bool is_lone_word() const { return host.empty() && name.find('/') == std::string::npos && version == ":latest"; }
  bool is_on_loopback() const;
};

// [oci: | oci-archive: | docker-archive:]PATH[:TAG]. A path may hold colons, so this looks at which one exists.
struct LocalReference {
  std::filesystem::path path;
  std::string tag;

  static LocalReference resolve(std::string_view text);
};

// "sha256:" and 64 hexadecimal digits. Only such a digest becomes part of a path.
bool is_digest(std::string_view text);

}  // namespace tercet::sandbox
