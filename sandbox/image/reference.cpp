#include "image/reference.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include "common/error.h"
#include "image/image_store.h"
#include "image/text.h"

namespace tercet::sandbox {
namespace {

constexpr std::array<std::string_view, 3> kLocalTransports{"oci:", "oci-archive:", "docker-archive:"};
constexpr std::array kArchiveEndings{".tar", ".tgz", ".tar.gz", ".tar.zst", ".tar.xz", ".tar.bz2"};
constexpr std::string_view kDecimalDigits = "0123456789";
constexpr std::string_view kNameLetters = "0123456789abcdefghijklmnopqrstuvwxyz";
constexpr std::string_view kAnyCaseLetters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

bool made_of(std::string_view text, std::string_view letters, std::string_view punctuation = {}) {
  return !text.empty() && text.find_first_not_of(std::string(letters).append(punctuation)) == std::string_view::npos;
}

// Runs of letters, with one of `joints` or some hyphens between each two.
bool is_joined_words(std::string_view text, std::string_view letters, std::initializer_list<std::string_view> joints) {
  for (;;) {
    const std::size_t word_end = text.find_first_not_of(letters);
    if (text.empty() || word_end == 0) return false;
    if (word_end == std::string_view::npos) return true;
    text.remove_prefix(word_end);
    const std::string_view joint = text.substr(0, text.find_first_of(letters));
    if (!made_of(joint, "-") && std::ranges::find(joints, joint) == joints.end()) return false;
    text.remove_prefix(joint.size());
  }
}

bool is_registry_host(std::string_view host) {
  const std::size_t colon = host.find(':');
  return is_joined_words(host.substr(0, colon), kAnyCaseLetters, {"."}) &&
         (colon == std::string_view::npos || made_of(host.substr(colon + 1), kDecimalDigits));
}

// Removes and returns what follows the first `separator`, with it.
std::string_view cut_from(std::string_view& text, char separator) {
  const std::string_view rest = text.substr(std::min(text.find(separator), text.size()));
  text.remove_suffix(rest.size());
  return rest;
}

}  // namespace

bool is_digest(std::string_view text) {
  return text.size() == 71 && text.starts_with("sha256:") && made_of(text.substr(7), kDecimalDigits, "abcdef");
}

// By its spelling alone: what exists on the host must not change the answer, nor be learnt from it.
bool is_local_image(const std::string& reference) {
  const std::string_view path = std::string_view(reference).substr(0, reference.find(':'));
  return path.starts_with('/') || path.starts_with('.') ||
         std::ranges::any_of(kLocalTransports,
                             [&](std::string_view prefix) { return reference.starts_with(prefix); }) ||
         std::ranges::any_of(kArchiveEndings, [&](const char* ending) { return path.ends_with(ending); });
}

RegistryReference RegistryReference::parse(std::string_view text) {
  const auto require = [whole = text](bool holds, const char* rule) {
    if (!holds) throw Error(Fault::not_found, in_quotes(whole) + " is neither a template nor an image: " + rule);
  };
  constexpr std::string_view kTransport = "docker://";
  if (text.starts_with(kTransport)) text.remove_prefix(kTransport.size());
  require(text.find("://") == std::string_view::npos, "an image's name is HOST/NAME:TAG, not a URL");

  RegistryReference reference;
  const std::string_view digest = cut_from(text, '@');
  const std::string_view first = text.substr(0, text.find('/'));
  if (first.size() < text.size() && (first == "localhost" || first.find_first_of(".:") != std::string_view::npos)) {
    require(is_registry_host(first), "a registry is a host name or an IPv4 address, with an optional port");
    reference.host = first;
    text.remove_prefix(first.size() + 1);
  }
  const std::string_view tag = cut_from(text, ':');
  require(is_joined_words(text, kNameLetters, {".", "_", "__", "/"}),
          "an image's name has lower-case letters and digits, joined by . _ - or /");
  require(reference.host.size() + text.size() < 255, "an image's name has at most 255 characters");
  require(tag.empty() || (tag.size() <= 129 && made_of(tag.substr(1, 1), kAnyCaseLetters, "_") &&
                          made_of(tag.substr(1), kAnyCaseLetters, "_.-")),
          "a tag has at most 128 letters, digits and . _ -");
  require(digest.empty() || is_digest(digest.substr(1)), "a digest is sha256: and 64 hexadecimal digits");
  reference.name = text;
  reference.version = digest.empty() ? tag : digest;
  if (reference.version.empty()) reference.version = ":latest";
  return reference;
}

bool RegistryReference::is_on_loopback() const {
  const std::string machine = host.substr(0, host.find(':'));
  in_addr address{};
  return machine == "localhost" || (inet_pton(AF_INET, machine.c_str(), &address) == 1 && machine.starts_with("127."));
}

LocalReference LocalReference::resolve(std::string_view text) {
  for (const std::string_view prefix : kLocalTransports) {
    if (!text.starts_with(prefix)) continue;
    text.remove_prefix(prefix.size());
    break;
  }
  for (std::size_t end = text.size(); end > 0 && end != std::string_view::npos; end = text.rfind(':', end - 1)) {
    std::error_code unreadable;
    if (text.find('\0') == std::string_view::npos && std::filesystem::exists(text.substr(0, end), unreadable))
      return {std::filesystem::absolute(text.substr(0, end)), std::string(text.substr(std::min(end + 1, text.size())))};
  }
  throw Error(Fault::not_found, "there is no image file or folder " + in_quotes(text));
}

}  // namespace tercet::sandbox
