#include <algorithm>
#include <cstdlib>

#include "common/error.h"
#include "image/documents.h"
#include "image/sources.h"
#include "image/text.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

fs::path docker_config_path() {
  if (const char* folder = secure_getenv("DOCKER_CONFIG"); folder != nullptr && *folder != '\0')
    return fs::path(folder) / "config.json";
  const char* home = secure_getenv("HOME");
  return home != nullptr ? fs::path(home) / ".docker/config.json" : "";
}

// skopeo reads the logins in Docker's config.json, but knows nothing of its credsStore. Empty if no helper has one.
std::string login_from_helper(const std::string& host, const Progress& progress) {
  const fs::path config = docker_config_path();
  std::error_code unreadable;
  if (!fs::is_regular_file(config, unreadable) || fs::is_empty(config)) return {};
  const auto helper = find_credential_helper(read_document(config, config.string()), host);
  if (!helper || helper->name.empty()) return {};
  const std::string program = "docker-credential-" + helper->name;
  if (!find_program(program)) {
    report(progress, "Docker's configuration names " + program + ", which is not installed; going on without it");
    return {};
  }
  const ToolResult answer =
      try_tool({.arguments = {program, "get"}, .input = helper->server, .limit = std::chrono::seconds(120)});
  if (answer.status == 0) return write_login(helper->server, answer.output);
  if (answer.output.find("credentials not found") == std::string::npos)
    report(progress, program + " failed with " + in_quotes(answer.output + answer.errors) + "; going on without it");
  return {};
}

std::string given_login(const std::string& host, const RegistryLogin& login) {
  return write_login(host.empty() ? "docker.io" : host, login.user, login.password);
}

// skopeo's exit status is the same for every failure, so its last words must tell them apart.
Error pull_failure(const RegistryReference& reference, const std::string& errors) {
  const std::size_t last_words = errors.rfind("msg=\"");
  std::string cause = last_words == std::string::npos ? errors : errors.substr(last_words + 5);
  cause.erase(cause.find_last_not_of("\"\n") + 1);
  std::erase(cause, '\\');
  std::string evidence = cause;  // without the image's name, which may hold any word
  for (const std::string& own : {reference.name + reference.version, "/" + reference.name + "/",
                                 "manifest " + reference.version.substr(1) + " in ", "/" + reference.name + ":"})
    for (std::size_t at = 0; (at = evidence.find(own, at)) != std::string::npos;) evidence.erase(at, own.size());
  const auto says = [&](std::initializer_list<const char*> phrases) {
    return std::ranges::any_of(phrases, [&](const char* phrase) { return evidence.find(phrase) != std::string::npos; });
  };

  const std::string image = in_quotes(reference.text());
  const std::string unknown = reference.is_lone_word()
                                  ? in_quotes(reference.name) + " is neither a template nor an image"
                                  : "there is no image " + image;
  const std::string detail = " (" + cause + ")";
  if (says({"no space left on device", "disk quota exceeded"}))
    return {Fault::no_space, "the cache's disk is too full for " + image};
  if (says({"no image found in manifest list", "no image found in image index"}))
    return {Fault::invalid, "it has no version for linux/amd64"};
  if (says({"getting credentials", "getting username and password"}))
    return {Fault::unavailable, "cannot read the stored login for " + image + detail};
  if (says({"dial tcp", "proxyconnect", "i/o timeout", "handshake timeout"}))
    return {Fault::unavailable, "the registry of " + image + " cannot be reached" + detail};
  if (says({"manifest unknown", "name unknown", "not found", "StatusCode: 404"})) return {Fault::not_found, unknown};
  if (says({"unauthorized", "denied", "authentication required", "invalid username/password", "403 (Forbidden)"}))
    return {Fault::not_found, unknown + ", or it needs a `docker login`" + detail};
  return {Fault::unavailable, "cannot pull " + image + detail};
}

}  // namespace

Manifest pull_image(const RegistryReference& reference, const RegistryLogin& login, const BlobStore& blobs,
                    const fs::path& scratch, const Progress& progress) {
  // skopeo checks each blob's digest before it moves the blob into the shared folder, and skips those already there.
  Tool copy{
      .arguments = {require_program("skopeo", "skopeo"), "--override-os=linux", "--override-arch=amd64", "copy",
                    "--preserve-digests", "--remove-signatures",
                    "--dest-shared-blob-dir=" + blobs.blobs_folder().string()},
      .input = login.user.empty() ? login_from_helper(reference.host, progress) : given_login(reference.host, login),
      .folder = scratch,
      .limit = std::chrono::hours(6)};
  if (!copy.input.empty()) copy.arguments.emplace_back("--src-authfile=/dev/stdin");
  if (reference.is_on_loopback()) copy.arguments.emplace_back("--src-tls-verify=false");
  copy.arguments.insert(copy.arguments.end(), {"--", "docker://" + reference.text(), "oci:layout"});

  report(progress, "Pulling " + reference.text());
  ToolResult result = try_tool(copy);
  // skopeo's own retries would also make a refused connection take seconds.
  for (int retry = 0; retry < 2 && result.status != 0 && result.output.find("Copying blob") != std::string::npos &&
                      pull_failure(reference, result.errors).fault() == Fault::unavailable;
       ++retry) {
    report(progress, "The download broke off; trying again");
    result = try_tool(copy);
  }
  if (result.status != 0) throw pull_failure(reference, result.errors);

  const std::vector<IndexEntry> index = parse_index(read_document(scratch / "layout/index.json", "the index"));
  const auto manifest =
      index.size() == 1 ? parse_manifest(read_document(blobs.path(index[0].target), "the manifest")) : std::nullopt;
  if (!manifest) throw Error(Fault::invalid, "the registry gave an index of indexes");
  for (const std::string& layer : manifest->layers)
    if (!blobs.has(layer)) throw Error(Fault::invalid, "its layer " + layer + " is kept outside the registry");
  return *manifest;
}

}  // namespace tercet::sandbox
