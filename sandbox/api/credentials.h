#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "common/http.h"
#include "manager/sandbox_info.h"

namespace tercet::sandbox {

std::string make_api_key();
// The key in a file's text, as any editor saves it. Fault::invalid unless there is exactly one.
std::string parse_api_key(std::string_view text);
// Reads the file, or makes it.
std::string load_api_key(const std::filesystem::path& file);

// In X-API-Key, or as a bearer token.
bool carries_api_key(const HttpHeaders& headers, std::string_view key);

// The SDK sends a COPY step's archive without the key, to a URL that it is given. This is its path and query.
std::string signed_upload_target(const std::string& hash, std::string_view key, WallTime now);
bool is_signed_upload(const HttpRequest& request, std::string_view key, WallTime now);

// What the SDK's download_url and upload_url sign.
bool is_signed_file_request(const HttpRequest& request);
bool is_signed_by(const HttpRequest& request, std::string_view access_token);
// HttpError 401 unless the request may use the sandbox's commands and files.
void check_envd_access(const HttpRequest& request, const SandboxInfo& sandbox, WallTime now);

}  // namespace tercet::sandbox
