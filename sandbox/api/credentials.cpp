#include "api/credentials.h"

#include "common/encoding.h"
#include "common/error.h"
#include "common/fd.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

std::string upload_signature(const std::string& path, std::int64_t expires, std::string_view key) {
  return sha256_hex(path + ":upload:" + std::to_string(expires) + ':' + std::string(key));
}

}  // namespace

std::string make_api_key() { return "e2b_" + to_hex(random_bytes(20)); }

std::string parse_api_key(std::string_view text) {
  std::string ascii(text);
  if (text.starts_with("\xEF\xBB\xBF")) {
    ascii.erase(0, 3);
  } else if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {  // UTF-16, as PowerShell writes
    ascii.erase(0, 2);
    std::erase(ascii, '\0');
  }
  const std::string key(trim_space(ascii));
  if (key.find_first_of("\r\n") != std::string::npos)
    throw Error(Fault::invalid, "it has several lines; keep only the key");
  if (!key.starts_with("e2b_") || key.size() < 4 + 16 ||
      key.find_first_not_of("0123456789abcdef", 4) != std::string::npos)
    throw Error(Fault::invalid, "a key is e2b_ and at least 16 hex digits, all in lower case, with nothing around it");
  return key;
}

std::string load_api_key(const std::filesystem::path& file) {
  if (!std::filesystem::exists(file)) replace_file(file, make_api_key() + '\n');
  const std::string text = read_file(file);
  try {
    return parse_api_key(text);
  } catch (const Error& error) {
    throw Error(Fault::invalid, "cannot use " + file.string() + ": " + error.what() + " (delete it to get a new one)");
  }
}

bool carries_api_key(const HttpHeaders& headers, std::string_view key) {
  const std::string authorization = headers.get("Authorization");
  return same_secret(headers.get("X-API-Key"), key) ||
         (equal_in_any_case(authorization.substr(0, 7), "Bearer ") && same_secret(authorization.substr(7), key));
}

std::string signed_upload_target(const std::string& hash, std::string_view key, WallTime now) {
  const std::string path = "/tercet/uploads/" + hash;
  const std::int64_t expires = std::chrono::system_clock::to_time_t(now + std::chrono::hours(1));
  return path + "?expires=" + std::to_string(expires) + "&signature=" + upload_signature(path, expires, key);
}

bool is_signed_upload(const HttpRequest& request, std::string_view key, WallTime now) {
  const auto expires = parse_integer<std::int64_t>(request.parameter("expires").value_or("")).value_or(0);
  return request.method == "PUT" && expires >= std::chrono::system_clock::to_time_t(now) &&
         same_secret(request.parameter("signature").value_or(""), upload_signature(request.path, expires, key));
}

bool is_signed_file_request(const HttpRequest& request) {
  return request.path == "/files" && request.parameter("signature").has_value();
}

bool is_signed_by(const HttpRequest& request, std::string_view access_token) {
  const bool reads = request.method == "GET" || request.method == "HEAD";
  std::string signed_text = request.parameter("path").value_or("") + (reads ? ":read:" : ":write:") +
                            request.parameter("username").value_or("") + ':' + std::string(access_token);
  if (const auto expiration = request.parameter("signature_expiration")) signed_text += ':' + *expiration;
  std::string signature = "v1_" + base64_encode(sha256(signed_text));
  std::erase(signature, '=');
  return !access_token.empty() && same_secret(request.parameter("signature").value_or(""), signature);
}

void check_envd_access(const HttpRequest& request, const SandboxInfo& sandbox, WallTime now) {
  if (same_secret(request.headers.get("X-Access-Token"), sandbox.access_token)) return;
  if (!is_signed_file_request(request)) {
    if (sandbox.options.secure) throw HttpError(401, "the sandbox's access token is missing or wrong (X-Access-Token)");
    return;
  }
  // The signature covers the user in the query, so no header may name another.
  if (!is_signed_by(request, sandbox.access_token) || request.headers.find("Authorization"))
    throw HttpError(401, "invalid signature");
  const auto expiration = request.parameter("signature_expiration");
  if (expiration && parse_integer<std::int64_t>(*expiration).value_or(0) < std::chrono::system_clock::to_time_t(now))
    throw HttpError(401, "signature is already expired");
}

}  // namespace tercet::sandbox
