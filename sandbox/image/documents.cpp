#include "image/documents.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/text.h"
#include "image/reference.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDocumentDepth = 64;

// A value in a document, which knows where it is. A missing or null one reads as empty.
class Field {
 public:
  Field(const Json* value, std::string place) : value_(value), place_(std::move(place)) {}

  bool present() const { return !value_->is_null(); }

  Field operator[](const std::string& key) const {
    if (present() && !value_->is_object()) reject("an object");
    static const Json missing;
    return {value_->contains(key) ? &value_->at(key) : &missing, place_ + " > " + key};
  }

  std::vector<std::string> keys() const {
    if (!present()) return {};
    if (!value_->is_object()) reject("an object");
    std::vector<std::string> names;
    for (auto member = value_->begin(); member != value_->end(); ++member) names.push_back(member.key());
    return names;
  }

  std::vector<Field> items() const {
    if (!present()) return {};
    if (!value_->is_array()) reject("a list");
    std::vector<Field> fields;
    for (const Json& item : *value_) fields.emplace_back(&item, place_);
    return fields;
  }

  std::string text() const {
    if (!present()) return {};
    const auto* text = value_->get_ptr<const std::string*>();
    if (text == nullptr || text->find('\0') != std::string::npos) reject("text");
    return *text;
  }

  std::vector<std::string> texts() const {
    std::vector<std::string> all;
    for (const Field& item : items()) all.push_back(item.text());
    return all;
  }

  std::string digest() const {
    if (!is_digest(text())) reject("a SHA-256 digest");
    return text();
  }

  std::vector<Field> layers() const {
    if (present() && value_->size() > kMaxImageLayers)
      throw Error(Fault::invalid, "over the limit of " + std::to_string(kMaxImageLayers) + " layers");
    return items();
  }

 private:
  [[noreturn]] void reject(const char* expected) const { throw Error(Fault::invalid, place_ + " must be " + expected); }

  const Json* value_;
  std::string place_;
};

// Stops the parser at too deep a level, before anything is built. (Its simpler callback takes quadratic time.)
struct DepthGuard : nlohmann::detail::json_sax_acceptor<Json> {
  int depth = 0;

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the parser is a template over this type
  bool start_object(std::size_t /*size*/) { return ++depth <= kMaxDocumentDepth; }
  bool start_array(std::size_t /*size*/) { return ++depth <= kMaxDocumentDepth; }
  bool end_object() { return --depth >= 0; }
  bool end_array() { return --depth >= 0; }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

Json parse_document(std::string_view text, const std::string& what) {
  DepthGuard guard;
  if (Json::sax_parse(text, &guard)) return Json::parse(text);
  if (guard.depth <= kMaxDocumentDepth) throw Error(Fault::invalid, what + " is not valid JSON");
  throw Error(Fault::invalid, what + " is nested over " + std::to_string(kMaxDocumentDepth) + " levels deep");
}

// Docker files a login under HOST or a URL. Only its default registry's ends in /v1/.
bool is_login_for(std::string_view server, const std::string& host) {
  const bool is_default = server.ends_with("/v1/");
  if (const std::size_t scheme = server.find("://"); scheme != std::string_view::npos) server.remove_prefix(scheme + 3);
  server = server.substr(0, server.find('/'));
  return server == host || (is_default && server.starts_with("index.") && (host.empty() || server == "index." + host));
}

}  // namespace

std::string read_document(const std::filesystem::path& path, const std::string& what) {
  if (std::filesystem::file_size(path) > kMaxDocumentBytes)
    throw Error(Fault::invalid, what + " is over the limit of " + std::to_string(kMaxDocumentBytes >> 20) + " MiB");
  return read_file(path);
}

ImageConfig parse_config(std::string_view text) {
  const Json document = parse_document(text, "the configuration");
  const Field root(&document, "the configuration");
  if (!root["rootfs"].present())
    throw Error(Fault::invalid, "it is no container image: its configuration has no rootfs");
  const std::string system = root["os"].text();
  const std::string processor = root["architecture"].text();
  const bool runs = processor.empty() || processor == "amd64" || processor == "x86_64" || processor == "386";
  if (!runs || (!system.empty() && system != "linux"))
    throw Error(Fault::invalid, "it is built for " + in_quotes(system + "/" + processor) + ", not linux/amd64");

  ImageConfig config;
  for (const Field& layer : root["rootfs"]["diff_ids"].layers()) config.tar_digests.push_back(layer.digest());
  for (const std::string& setting : root["config"]["Env"].texts())
    if (const std::size_t equals = setting.find('='); equals != std::string::npos && equals > 0)
      config.image.environment[setting.substr(0, equals)] = setting.substr(equals + 1);
  config.image.user = root["config"]["User"].text();
  config.image.folder = root["config"]["WorkingDir"].text();
  if (!config.image.folder.empty() && !config.image.folder.starts_with('/')) config.image.folder.insert(0, "/");
  return config;
}

std::string write_config(const ImageConfig& config) {
  Json document{{"architecture", "amd64"}, {"os", "linux"}};
  document["rootfs"] = {{"type", "layers"}, {"diff_ids", config.tar_digests}};
  document["config"] = {{"User", config.image.user}, {"WorkingDir", config.image.folder}};
  for (const auto& [name, value] : config.image.environment)
    document["config"]["Env"].push_back(std::string(name).append("=").append(value));
  return document.dump();
}

std::vector<IndexEntry> parse_index(std::string_view text) {
  const Json document = parse_document(text, "the index");
  std::vector<IndexEntry> entries;
  for (const Field& item : Field(&document, "the index")["manifests"].items()) {
    IndexEntry entry{.target = item["digest"].digest()};
    for (const char* annotation : {"io.containerd.image.name", "org.opencontainers.image.ref.name"})
      if (const Field name = item["annotations"][annotation]; name.present()) entry.names.push_back(name.text());
    for (const char* key : {"os", "architecture", "variant"})
      if (const std::string part = item["platform"][key].text(); !part.empty())
        entry.platform += (entry.platform.empty() ? "" : "/") + part;
    entries.push_back(std::move(entry));
  }
  return entries;
}

std::vector<IndexEntry> parse_saved_manifest(std::string_view text) {
  const Json document = parse_document(text, "manifest.json");
  std::vector<IndexEntry> entries;
  for (const Field& item : Field(&document, "manifest.json").items()) {
    entries.push_back({.names = item["RepoTags"].texts(), .target = item["Config"].text()});
    for (const Field& layer : item["Layers"].layers()) entries.back().saved_layers.push_back(layer.text());
  }
  return entries;
}

std::optional<Manifest> parse_manifest(std::string_view text) {
  const Json document = parse_document(text, "the manifest");
  const Field root(&document, "the manifest");
  if (root["manifests"].present()) return std::nullopt;
  if (root["fsLayers"].present())
    throw Error(Fault::invalid, "its manifest has Docker's retired schema 1; convert it with skopeo copy --format oci");
  Manifest manifest{.config = root["config"]["digest"].digest()};
  for (const Field& layer : root["layers"].layers()) manifest.layers.push_back(layer["digest"].digest());
  return manifest;
}

std::optional<CredentialHelper> find_credential_helper(std::string_view docker_config, const std::string& host) {
  const Json document = parse_document(docker_config, "Docker's config.json");
  const Field root(&document, "Docker's config.json");
  for (const std::string& server : root["credHelpers"].keys())
    if (is_login_for(server, host)) return CredentialHelper{root["credHelpers"][server].text(), server};
  CredentialHelper helper{root["credsStore"].text(), host};
  for (const std::string& server : root["auths"].keys())
    if (is_login_for(server, host)) helper.server = server;
  if (helper.name.empty() || helper.server.empty()) return std::nullopt;
  return helper;
}

std::string write_login(const std::string& server, std::string_view helper_answer) {
  const Json answer = parse_document(helper_answer, "the credential helper's answer");
  const Field root(&answer, "the credential helper's answer");
  return write_login(server, root["Username"].text(), root["Secret"].text());
}

std::string write_login(const std::string& server, const std::string& user, const std::string& secret) {
  Json document;
  Json& login = document["auths"][server];
  const bool is_token = user == "<token>";
  login["auth"] = base64_encode(user + ":" + (is_token ? "" : secret));
  if (is_token) login["identitytoken"] = secret;
  return document.dump();
}

}  // namespace tercet::sandbox
